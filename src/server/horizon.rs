//! Where a replay starts.

use super::admission::Admission;
use super::socket::End;
use super::subscriber::log_ended;
use super::subscription::falls_into;
use crate::access::{Selection, View};
use crate::catalog::Catalog;
use crate::protocol::{Lsn, Resume, SubsetRequest};
use std::sync::Arc;

/// With the catalog at that position.
pub async fn start(
    admission: &Admission<'_>,
    asked: &[SubsetRequest],
    from: &Resume,
) -> Result<(Lsn, Arc<Catalog>), End> {
    admission.require_replay_role("replay from a bare LSN")?;
    let mut lsn = from.lsn;
    if from.or_later == Some(true) {
        let selection =
            |(_, subset): &SubsetRequest| Selection::of(subset.as_ref().ok()?, false).ok();
        lsn = oldest(admission, &Vec::from_iter(asked.iter().filter_map(selection)), lsn).await?;
    }
    Ok((lsn, admission.catalog_of_replay(lsn, from)?))
}

/// The first position, from `lsn` on, after which the log has every change of these selections.
async fn oldest(admission: &Admission<'_>, selections: &[Selection], lsn: Lsn) -> Result<Lsn, End> {
    let Admission { source, identity, reading, .. } = admission;
    let today =
        |selection| Some((selection, View::new(&reading.catalog, selection, &identity.role).ok()?));
    let wanted = Vec::from_iter(selections.iter().filter_map(today));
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
            judged = Some((block.catalog.clone(), holds(&block.catalog)));
        }
        for part in block.parts.iter().filter(|_| block.has_gaps) {
            if part
                .gaps
                .iter()
                .any(|gap| wanted.iter().any(|(_, view)| falls_into(view, false, gap)))
            {
                start = start.max(part.commit.lsn);
            }
        }
    }
    // The log may have passed the reading, which a replay cannot.
    Ok(start.min(reading.lsn).max(lsn))
}
