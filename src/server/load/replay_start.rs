//! Where a replay starts.

use crate::access::{Selection, View};
use crate::catalog::Catalog;
use crate::offload::offload;
use crate::protocol::{Lsn, Resume};
use crate::server::close::CloseReason;
use crate::server::close::log_ended;
use crate::server::subset::admission::{Admission, Asked, take_memory};
use crate::server::subset::kind::{self, falls_into};
use std::sync::Arc;

/// With the catalog at that position.
pub async fn start(
    admission: &Admission<'_>,
    asked: &[Asked],
    from: &Resume,
) -> Result<(Lsn, Arc<Catalog>), CloseReason> {
    admission.require_replay_role("replay from a bare LSN")?;
    let mut lsn = from.lsn;
    if from.or_later == Some(true) {
        let selections = asked.iter().filter_map(|asked| asked.selection.as_ref().ok());
        lsn = oldest(admission, selections.collect(), lsn).await?;
    }
    Ok((lsn, admission.catalog_of_replay(lsn, from)?))
}

/// The first position, from `lsn` on, after which the log has every change of these selections.
async fn oldest(
    admission: &Admission<'_>,
    selections: Vec<&Selection>,
    lsn: Lsn,
) -> Result<Lsn, CloseReason> {
    let Admission { source, identity, reading, .. } = admission;
    let (mut wanted, mut memory_bytes, mut text_bytes) = (Vec::new(), 0, 0);
    for selection in selections {
        let bind = || View::new(&reading.catalog, selection, &identity.role);
        tokio::task::coop::consume_budget().await;
        // One that is refused here will be refused again, with its answer.
        if let Ok(today) = offload(identity.user(), selection.text_bytes(), bind).await
            && take_memory(&today, &mut memory_bytes).is_ok()
        {
            text_bytes += selection.text_bytes();
            wanted.push((selection, today));
        }
    }
    let holds = |catalog: &Arc<Catalog>| {
        wanted.iter().all(|(selection, today)| {
            let then = admission.view_then(selection, catalog);
            then.is_ok_and(|then| then.fingerprint.enrolment == today.fingerprint.enrolment)
        })
    };
    let head = source.fanout.reach(reading.lsn).await.ok_or_else(log_ended)?;
    let mut start = lsn.max(source.log.start_lsn());
    let mut blocks = source.log.blocks(source.log.seek(start).await?, head.offset);
    let mut judged = None::<(Arc<Catalog>, bool)>;
    while let Some(block) = blocks.next().await? {
        if judged.as_ref().is_none_or(|(catalog, _)| !Arc::ptr_eq(catalog, &block.catalog)) {
            if judged.is_some_and(|(_, held)| !held) {
                start = start.max(block.span.after);
            }
            let held = offload(identity.user(), text_bytes, || holds(&block.catalog)).await;
            judged = Some((block.catalog.clone(), held));
        }
        for part in block.parts.iter().filter(|_| block.has_gaps) {
            if part.gaps.iter().any(|gap| {
                wanted.iter().any(|(selection, view)| falls_into(kind::of(selection), view, gap))
            }) {
                start = start.max(part.commit.lsn);
            }
        }
    }
    // The log may have passed the reading, which a replay cannot.
    Ok(start.min(reading.lsn).max(lsn))
}
