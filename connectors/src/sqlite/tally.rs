//! Counts what syncs have done, for the line that reports it.

use std::fmt;

#[derive(Default, PartialEq)]
pub struct Tally {
    pub sent: usize,
    pub received: usize,
    pub conflicts: usize,
    pub overwritten: usize,
}

impl Tally {
    pub fn add(&mut self, other: Tally) {
        self.sent += other.sent;
        self.received += other.received;
        self.conflicts += other.conflicts;
        self.overwritten += other.overwritten;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tally { sent, received, conflicts, overwritten } = self;
        write!(
            out,
            "{sent} sent, {received} received, {conflicts} conflict{}",
            if *conflicts == 1 { "" } else { "s" }
        )?;
        if *conflicts > 0 {
            write!(out, " (see the table pgwake_conflicts)")?;
        }
        if *overwritten > 0 {
            write!(out, ", {overwritten} of the server's rows overwritten")
        } else {
            Ok(())
        }
    }
}
