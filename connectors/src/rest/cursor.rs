//! From when the next listing of changes may start. No I/O.
//!
//! It must not be after the moment at which this one began, by the API's clock. Our own clock only measures
//! spans of time, so the two need not agree, as long as their speeds are within 1%.

use jiff::Timestamp;
use std::time::Duration;

pub const DEFAULT_OVERLAP: Duration = Duration::from_secs(10);

/// In milliseconds since 1970.
#[derive(Clone, Copy)]
pub struct Cursor {
    /// By the API's clock.
    pub since: i64,
    /// When the run that found it began, by Postgres's.
    pub began: Option<i64>,
}

pub struct Run {
    pub began: i64,
    pub took: Duration,
    /// The latest time of change among what it listed.
    pub newest: Option<Timestamp>,
    /// The `Date` of its first reply.
    pub date: Option<Timestamp>,
}

impl Cursor {
    /// 1900.
    pub const FIRST: Cursor = Cursor { since: -2_208_988_800_000, began: None };

    /// `overlap` is for changes that show later than their time.
    pub fn after(self, Run { began, took, newest, date }: Run, overlap: Duration) -> Cursor {
        let [took, overlap] = [took.mul_f64(1.01), overlap]
            .map(|span| i64::try_from(span.as_millis()).unwrap_or(i64::MAX / 4) + 1);
        let mut since = self.since;
        if let Some(newest) = newest.map(Timestamp::as_millisecond) {
            // Without this, the changes of the last `took` before the newest would be listed for ever.
            let advanced =
                since + self.began.map_or(0, |earlier| (began - earlier).max(0) * 99 / 100);
            since = (newest - took - overlap).max(advanced.min(newest + 1)).max(since);
        }
        // One record with a time in the future must not hide all changes until then.
        let bound = date.map_or(i64::MAX, |date| date.as_millisecond() - took - overlap);
        Cursor { since: since.min(bound), began: Some(began) }
    }

    pub fn time(self) -> Timestamp {
        Timestamp::from_millisecond(self.since).unwrap_or(Timestamp::UNIX_EPOCH)
    }
}
