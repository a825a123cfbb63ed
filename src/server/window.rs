//! A snapshot, and the stretch of the log in which it can differ from what a feed has passed on.

use super::Shared;
use super::socket::End;
use super::subscriber::log_ended;
use crate::access::Identity;
use crate::catalog::{Reading, Table};
use crate::log::{Block, Offset, Part};
use crate::postgres::Visibility;
use crate::protocol::{Code, Xid};
use crate::replication::Source;
use crate::snapshot::Snapshot;
use std::sync::Arc;
use std::time::Duration;

/// A commit that waits for a standby is streamed long before queries see it.
const VISIBILITY_PATIENCE: Duration = Duration::from_secs(5);

/// What the loading of subsets draws on.
#[derive(Clone, Copy)]
pub struct Means<'a> {
    pub shared: &'a Shared,
    pub source: &'a Source,
    pub identity: &'a Arc<Identity>,
}

pub struct Window<'a> {
    means: Means<'a>,
    pub visibility: Arc<Visibility>,
    /// Taken after the snapshot began.
    pub reading: Arc<Reading>,
    /// The snapshot sees every transaction before here.
    pub start: Offset,
}

impl Means<'_> {
    pub async fn until_seen(self, xid: Xid) -> Result<(), End> {
        let seen = tokio::time::timeout(VISIBILITY_PATIENCE, self.shared.watcher.seeing(xid)).await;
        let late =
            |_| Code::Unavailable.because("a commit is waiting for a standby; connect again");
        Ok(seen.map_err(late)??)
    }
}

impl<'a> Window<'a> {
    pub async fn open(
        means: Means<'a>,
        tables: Vec<&Arc<Table>>,
    ) -> Result<(Snapshot, Window<'a>), End> {
        let Means { shared, source, identity } = means;
        let start = source.log.seek(source.fanout.head().progress.settled).await?;
        let snapshot = Snapshot::begin(&shared.snapshots, &shared.limits, identity, tables).await?;
        let (visibility, reading) =
            (Arc::new(snapshot.visibility.clone()), shared.watcher.fresh().await?);
        if !source.describes(&reading) {
            return Err(log_ended().into());
        }
        Ok((snapshot, Window { means, visibility, reading, start }))
    }

    /// Waits until the log has all that the snapshot sees, and returns where that ends.
    pub async fn end(&self) -> Result<Offset, End> {
        let head = self.means.source.fanout.reach(self.reading.lsn).await;
        Ok(head.ok_or_else(log_ended)?.offset)
    }

    /// `unread` is where the feed goes on.
    pub async fn each_part(
        &self,
        unread: Offset,
        end: Offset,
        mut visit: impl FnMut(&Block, &Part),
    ) -> Result<(), End> {
        self.each_block(unread, end, |block| block.parts.iter().for_each(|part| visit(block, part)))
            .await
    }

    pub async fn each_block(
        &self,
        unread: Offset,
        end: Offset,
        mut visit: impl FnMut(&Block),
    ) -> Result<(), End> {
        let mut blocks = self.means.source.log.blocks(self.start.min(unread), end);
        while let Some(block) = blocks.next().await? {
            visit(&block);
        }
        Ok(())
    }
}
