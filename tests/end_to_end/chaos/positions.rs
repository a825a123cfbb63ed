//! The check that every position is a state that the database had, at that very LSN.

use super::Figures;
use super::cache::Sighting;
use super::model::{Row, Subset};
use super::oracle::Oracle;

pub fn check(sighting: &Sighting, oracle: &Oracle, figures: &mut Figures) {
    let Sighting { user, kind, lsn, .. } = sighting;
    assert!(*lsn <= oracle.horizon, "{}'s {kind} at {lsn} is ahead of the WAL", user.name);
    if let Some(xid) = sighting.xid {
        let committed = oracle.commit_at(*lsn).map(|commit| commit.xid);
        assert_eq!(committed, Some(xid), "{}'s TXN at {lsn} is not the commit there", user.name);
    }
    for subset in user.subsets {
        let Some(held) = sighting.live.get(subset.id) else { continue };
        let (held, expected) =
            (Vec::from_iter(held.values().cloned()), oracle.visible(user, subset, &|_| *lsn));
        if held == expected {
            figures.add("subsets compared", "exact", 1);
        } else if awaits_notice_of_ddl(sighting, subset, &held, oracle) {
            figures.add("subsets compared", "exact up to DDL that no change has followed", 1);
        } else {
            panic!(
                "{}'s {} is wrong at the {kind} at {lsn}\nit lacks {:#?}\nit should not have {:#?}",
                user.name,
                subset.id,
                Vec::from_iter(expected.iter().filter(|row| !held.contains(row))),
                Vec::from_iter(held.iter().filter(|row| !expected.contains(row))),
            );
        }
    }
    figures.add("positions", kind, 1);
}

/// The protocol gives DDL 3 s. No clock is read here: the time is up at the table's next change, or
/// once a later `SUBSCRIBE` has been answered.
fn awaits_notice_of_ddl(
    sighting: &Sighting,
    subset: &Subset,
    held: &[Row],
    oracle: &Oracle,
) -> bool {
    oracle.migrations.iter().any(|migration| {
        let before = migration.lsn - 1;
        let at = |table: &str| if table == migration.table { before } else { sighting.lsn };
        (sighting.barrier + 1..=sighting.lsn).contains(&migration.lsn)
            && !oracle.was_written(&migration.table, before, sighting.lsn)
            && held == oracle.visible(sighting.user, subset, &at)
    })
}
