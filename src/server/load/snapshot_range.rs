//! A snapshot, and the stretch of the log in which it can differ from what a feed has passed on.

use crate::access::Identity;
use crate::catalog::{Reading, Table};
use crate::log::{Block, Offset, Part};
use crate::postgres::Visibility;
use crate::protocol::{Code, Xid};
use crate::replication::Source;
use crate::server::Shared;
use crate::server::close::CloseReason;
use crate::server::close::log_ended;
use crate::snapshot::Snapshot;
use std::sync::Arc;
use std::time::Duration;

/// A commit that waits for a standby is streamed long before queries see it.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(5);

/// What the loading of subsets draws on.
#[derive(Clone, Copy)]
pub struct LoadContext<'a> {
    pub shared: &'a Shared,
    pub source: &'a Source,
    pub identity: &'a Arc<Identity>,
}

pub struct SnapshotRange<'a> {
    context: LoadContext<'a>,
    pub visibility: Arc<Visibility>,
    /// Taken after the snapshot began.
    pub reading: Arc<Reading>,
    /// The snapshot sees every transaction before here.
    pub start: Offset,
}

impl LoadContext<'_> {
    pub async fn until_seen(self, xid: Xid) -> Result<(), CloseReason> {
        let seen = tokio::time::timeout(VISIBILITY_TIMEOUT, self.shared.watcher.seeing(xid)).await;
        let late =
            |_| Code::Unavailable.because("a commit is waiting for a standby; connect again");
        Ok(seen.map_err(late)??)
    }
}

impl<'a> SnapshotRange<'a> {
    pub async fn open(
        context: LoadContext<'a>,
        tables: Vec<&Arc<Table>>,
    ) -> Result<(Snapshot, SnapshotRange<'a>), CloseReason> {
        let LoadContext { shared, source, identity } = context;
        let start = source.log.seek(source.fanout.head().progress.settled).await?;
        let snapshot = Snapshot::begin(&shared.snapshots, &shared.limits, identity, tables).await?;
        let (visibility, reading) =
            (Arc::new(snapshot.visibility.clone()), shared.watcher.fresh().await?);
        if !source.describes(&reading) {
            return Err(log_ended().into());
        }
        Ok((snapshot, SnapshotRange { context, visibility, reading, start }))
    }

    /// Waits until the log has all that the snapshot sees, and returns where that ends.
    pub async fn end(&self) -> Result<Offset, CloseReason> {
        let head = self.context.source.fanout.reach(self.reading.lsn).await;
        Ok(head.ok_or_else(log_ended)?.offset)
    }

    /// `unread` is where the feed goes on.
    pub async fn each_part(
        &self,
        unread: Offset,
        end: Offset,
        mut visit: impl FnMut(&Block, &Part),
    ) -> Result<(), CloseReason> {
        self.each_block(unread, end, |block| block.parts.iter().for_each(|part| visit(block, part)))
            .await
    }

    pub async fn each_block(
        &self,
        unread: Offset,
        end: Offset,
        mut visit: impl FnMut(&Block),
    ) -> Result<(), CloseReason> {
        let mut blocks = self.context.source.log.blocks(self.start.min(unread), end);
        while let Some(block) = blocks.next().await? {
            visit(&block);
        }
        Ok(())
    }
}
