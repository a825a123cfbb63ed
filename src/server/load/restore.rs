//! Whether a client that resumes has seen what the database no longer has.

use crate::catalog::CatalogSnapshot;
use crate::log::Expired;
use crate::protocol::{LastTxn, Lsn, Resume};
use crate::replication::LogSource;
use crate::server::close::CloseReason;
use crate::server::close::log_ended;

pub async fn is_undone(
    source: &LogSource,
    from: &Resume,
    reading: &CatalogSnapshot,
) -> Result<bool, CloseReason> {
    if from.lsn > reading.lsn {
        return Ok(true);
    }
    let mut confirmed = Lsn(0);
    if let Some(last) = from.last.as_ref().filter(|last| last.lsn <= from.lsn) {
        match is_logged(source, last).await? {
            Some(false) => return Ok(true),
            Some(true) => confirmed = last.lsn,
            None => {}
        }
    }
    let mut handles = from.handles.iter().flat_map(|handles| handles.values());
    Ok(handles.any(|handle| source.signer.is_undone(handle, from.lsn, confirmed)))
}

/// `None` if the log does not reach back that far.
async fn is_logged(source: &LogSource, last: &LastTxn) -> Result<Option<bool>, CloseReason> {
    let head = source.fanout.reach(last.lsn).await.ok_or_else(log_ended)?;
    let search = async {
        let start = source.log.seek(Lsn(last.lsn.0.saturating_sub(1))).await?;
        let mut blocks = source.log.blocks(start, head.offset);
        while let Some(block) = blocks.next().await? {
            if let Some(part) = block.parts.iter().find(|part| part.commit.lsn >= last.lsn) {
                let has_its_time = last.time.parse().ok() == Some(part.commit.time);
                return Ok(part.commit.lsn == last.lsn && has_its_time);
            }
        }
        anyhow::Ok(false)
    };
    match search.await {
        Err(error) if error.is::<Expired>() => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}
