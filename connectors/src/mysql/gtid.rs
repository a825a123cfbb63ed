//! Sets of MySQL's transaction ids. No I/O.

use anyhow::{Context, Result};
use mysql_async::binlog::events::GtidEvent;
use mysql_async::{GnoInterval, Sid};
use mysql_common::packets::Tag;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use uuid::Uuid;

/// For each server, as `UUID` or `UUID:TAG`, the first and last of each run of numbers, in order.
#[derive(Clone, Default)]
pub struct GtidSet(BTreeMap<String, Vec<(u64, u64)>>);

pub fn server_of(event: &GtidEvent) -> String {
    let uuid = Uuid::from_bytes(event.sid());
    event
        .tag()
        .filter(|tag| !tag.is_empty())
        .map_or_else(|| uuid.to_string(), |tag| format!("{uuid}:{tag}"))
}

impl GtidSet {
    pub fn add(&mut self, server: &str, first: u64, last: u64) {
        let Some(runs) = self.0.get_mut(server) else {
            return drop(self.0.insert(server.into(), vec![(first, last)]));
        };
        let start = runs.partition_point(|run| run.1.saturating_add(1) < first);
        let end = runs.partition_point(|run| run.0 <= last.saturating_add(1));
        let joined = runs[start..end]
            .iter()
            .fold((first, last), |all, run| (all.0.min(run.0), all.1.max(run.1)));
        runs.splice(start..end, [joined]);
    }

    pub fn has(&self, server: &str, first: u64, last: u64) -> bool {
        let runs = self.0.get(server).map_or(&[][..], Vec::as_slice);
        runs.get(runs.partition_point(|run| run.1 < last)).is_some_and(|run| run.0 <= first)
    }

    pub fn includes(&self, other: &GtidSet) -> bool {
        other.0.iter().all(|(server, runs)| runs.iter().all(|run| self.has(server, run.0, run.1)))
    }

    pub fn without(&self, server: &str, number: u64) -> GtidSet {
        let mut rest = self.clone();
        for (first, last) in rest.0.remove(server).unwrap_or_default() {
            let parts = [(first, last.min(number - 1)), (first.max(number + 1), last)];
            parts
                .into_iter()
                .filter(|range| range.0 <= range.1)
                .for_each(|(first, last)| rest.add(server, first, last));
        }
        rest
    }

    /// For a set that names only where to start: up to each last number, less `back`, and what is
    /// purged of other servers.
    pub fn as_a_start(&self, back: u64, purged: &GtidSet) -> GtidSet {
        let mut start = purged.clone();
        for (server, runs) in &self.0 {
            let last = runs.last().map_or(0, |run| run.1);
            let last = if purged.has(server, last, last) { last } else { last - back };
            start.0.remove(server);
            if last > 0 {
                start.add(server, 1, last);
            }
        }
        start
    }

    pub fn to_sids(&self) -> Result<Vec<Sid<'static>>> {
        let sid = |(server, runs): (&String, &Vec<(u64, u64)>)| {
            let (uuid, tag) = server.split_once(':').unwrap_or((server, ""));
            let intervals = runs.iter().map(|(first, last)| GnoInterval::new(*first, last + 1));
            let sid =
                Sid::new(uuid.parse::<Uuid>()?.into_bytes()).with_intervals(intervals.collect());
            Ok(if tag.is_empty() { sid } else { sid.with_tag(Tag::new(tag.to_owned())?) })
        };
        self.0.iter().map(sid).collect()
    }
}

impl FromStr for GtidSet {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<GtidSet> {
        const FORM: &str = "a GTID set is like 3e11fa47-71ca-11e1-9e33-c80aa9429562:1-23";
        let mut set = GtidSet::default();
        // The mysql client prints a line end as \n.
        for part in
            text.replace("\\n", "").split(',').map(str::trim).filter(|part| !part.is_empty())
        {
            let (uuid, rest) = part.split_once(':').context(FORM)?;
            let uuid = uuid.parse::<Uuid>().ok().context(FORM)?;
            let mut server = uuid.to_string();
            for word in rest.split(':').map(str::trim) {
                if word.starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '_') {
                    server = format!("{uuid}:{}", word.to_lowercase());
                    continue;
                }
                let (first, last) = word.split_once('-').unwrap_or((word, word));
                let run = first.parse::<i64>().ok().zip(last.parse::<i64>().ok());
                let (first, last) =
                    run.filter(|(first, last)| (1..=*last).contains(first)).context(FORM)?;
                set.add(&server, first.cast_unsigned(), last.cast_unsigned());
            }
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (place, (server, runs)) in self.0.iter().enumerate() {
            write!(out, "{}{server}", if place > 0 { "," } else { "" })?;
            runs.iter().try_for_each(|(first, last)| write!(out, ":{first}-{last}"))?;
        }
        Ok(())
    }
}
