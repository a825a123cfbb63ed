//! What subsets need to know beyond the log, worked out once for all who need it.
//!
//! Everything here is about a position of the log, never about "now". So two connections that ask the
//! same get the same answer whenever they ask, and the second gets it from memory.
//!
//! Most questions end in memory, so what runs only otherwise is boxed, which keeps their futures small.
//!
//! | file | answers |
//! | --- | --- |
//! | `changes` | what the log has between two cuts |
//! | `scan` | which rows a table had at a position |
//! | `row_cache` | the same by key, kept current from the log |
//! | `parents` | the parents that some rows name |
//! | `sets` | a filter's sets at a position, and how they change between two |
//! | `amendment` | which rows a subset then gains and loses |
//! | `screen` | windows, related rows and totals at a position |
//! | `queried` | what only Postgres can answer, which alone is about "now" |
//! | `router` | whom a block concerns by its rows' parents |

mod amendment;
mod changes;
mod error;
mod memo;
mod parents;
mod queried;
mod read_ahead;
mod router;
mod row_cache;
mod scan;
mod screen;
mod sets;

pub use amendment::{Amendment, Membership};
pub use error::QueryError;
pub use memo::Asker;
pub use queried::{Answer, Freshness, Shown, Usage, Viewer};
pub use scan::MAX_LAG;
pub use screen::{Advanced, Member, MemberError, Reader};

use crate::catalog::Watcher;
use crate::filter::{Parents, Set};
use crate::limits::Limits;
use crate::pool::Pool;
use crate::replication::LogSource;
use crate::snapshot::Compiler;
use crate::turns::Turns;
use memo::{Memo, ROW_BYTES};
use std::sync::Arc;

/// For one log.
pub struct Queries {
    pub source: Arc<LogSource>,
    watcher: Watcher,
    limits: Limits,
    /// For scans of any size, and for lookups by key, which must not wait behind those.
    snapshots: Pool,
    lookups: Pool,
    /// For what screens read within the stream. Such a read may itself need a lookup.
    steps: Pool,
    /// One change can send everyone to a slow scan, which must leave room for loads.
    amendments: Turns,
    row_caches: row_cache::RowCaches,
    parents: Memo<Arc<Parents>>,
    sets: Memo<Option<Set>>,
    set_changes: Memo<sets::SetChange>,
    memberships: Memo<Arc<Vec<Membership>>>,
    screens: screen::Screens,
    queried: queried::Registry,
}

impl Queries {
    /// Its router runs until the log ends.
    pub fn start(
        source: Arc<LogSource>,
        watcher: Watcher,
        limits: Limits,
        [snapshots, lookups, steps, queried]: [Pool; 4],
        (compiler, usage): (Arc<Compiler>, Usage),
    ) -> Arc<Queries> {
        let queries = Arc::new(Queries {
            amendments: Turns::new(limits.max_snapshots.div_ceil(2)),
            source,
            watcher,
            limits,
            snapshots,
            lookups,
            steps,
            queried: queried::Registry::new(queried, compiler, usage),
            screens: screen::Screens::default(),
            row_caches: row_cache::RowCaches::default(),
            parents: Memo::new(|parents| parents.memory() / ROW_BYTES),
            sets: Memo::new(|set| set.as_ref().map_or(0, |set| set.size().weight())),
            set_changes: Memo::new(sets::SetChange::weight),
            memberships: Memo::new(|rows| {
                rows.iter().map(|change| change.row.memory()).sum::<usize>() / ROW_BYTES
            }),
        });
        tokio::spawn(queries.clone().route());
        queries
    }
}
