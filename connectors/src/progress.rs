//! Says on standard error how far a long job has come. A short one says nothing.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

const QUIET: Duration = Duration::from_secs(1);

pub struct Progress {
    due: Instant,
    /// A line on the terminal is to be written over.
    is_shown: bool,
    last_news: String,
}

impl Default for Progress {
    fn default() -> Progress {
        Progress { due: Instant::now() + QUIET, is_shown: false, last_news: String::new() }
    }
}

impl Progress {
    /// For a job without end. A log gets a line only if `news` differs.
    pub fn show_news(&mut self, news: impl Display, rest: impl Display) {
        let news = news.to_string();
        if Instant::now() >= self.due && (self.is_shown || news != self.last_news) {
            self.show(format_args!("{news}{rest}"));
            self.last_news = news;
        }
    }

    pub fn show(&mut self, line: impl Display) {
        if Instant::now() < self.due {
            return;
        }
        let mut out = std::io::stderr();
        self.is_shown = out.is_terminal();
        let _ = if self.is_shown { write!(out, "\r\x1b[K{line}") } else { writeln!(out, "{line}") };
        self.due = Instant::now() + if self.is_shown { QUIET / 10 } else { 5 * QUIET };
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }
}

/// Unlike `println!`, it lets the job go on if its reader has gone.
pub fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
