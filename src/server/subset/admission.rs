//! How each subset of a `SUBSCRIBE` starts: resumed, amended, replayed or loaded. No I/O.

use super::kind::{self, Resumption, Start};
use super::member::Held;
use super::subscription::{Need, Phase, Subscription};
use crate::access::{Identity, Receipt, Selection, View};
use crate::catalog::{Catalog, CatalogSnapshot, Table};
use crate::filter::too_much_memory;
use crate::limits::Limits;
use crate::log::Cut;
use crate::protocol::{
    Cached, Code, Handle, Lsn, MAX_FILTER_BYTES_PER_CONNECTION, ProtocolError, ResetReason, Resume,
    Subset, SubsetId, SubsetRequest,
};
use crate::replication::LogSource;
use std::sync::Arc;

pub struct Admission<'a> {
    pub source: &'a LogSource,
    pub identity: &'a Identity,
    /// Taken after the request arrived.
    pub reading: &'a CatalogSnapshot,
    pub from: Option<&'a Resume>,
    /// The client saw transactions that a restore has undone.
    pub is_undone: bool,
    pub may_alter: bool,
}

/// A subset of the request, in the form in which it is kept.
pub struct Asked {
    pub id: SubsetId,
    pub selection: Result<Selection, ProtocolError>,
    pub cached: Option<Cached>,
}

impl Asked {
    pub fn new((id, subset): SubsetRequest, with_rows: bool, limits: &Limits) -> Asked {
        match subset {
            Ok(subset) => Asked {
                id,
                selection: Selection::of(&subset, with_rows)
                    .and_then(|selection| selection.within(limits)),
                cached: subset.from,
            },
            Err(refusal) => Asked { id, selection: Err(refusal), cached: None },
        }
    }

    pub fn text_bytes(&self) -> usize {
        self.selection.as_ref().map_or(1, Selection::text_bytes)
    }
}

/// Adds the view's rule to what a request's have `taken`, unless that is more than a connection may have.
pub fn take_memory(view: &View, taken: &mut usize) -> Result<(), ProtocolError> {
    let total = *taken + view.memory_bytes();
    if total > MAX_FILTER_BYTES_PER_CONNECTION {
        return Err(too_much_memory());
    }
    *taken = total;
    Ok(())
}

/// For the view of a handle. Each costs binding the subset again.
const MAX_CATALOGS_TRIED: usize = 8;

/// A subscription, and the position from which it needs the log.
pub type Admitted = (Subscription, Option<Lsn>);

impl Admission<'_> {
    pub fn every_readable_table(&self, with_rows: bool) -> Vec<SubsetRequest> {
        let catalog = &self.reading.catalog;
        // One that could not be streamed when it was enabled is not expected to have changes.
        let has_changes =
            |table: &&Arc<Table>| table.querying.as_ref().is_none_or(|it| !it.is_chosen);
        let mut names = Vec::from_iter(
            catalog.tables().filter(|it| with_rows || has_changes(it)).map(|it| it.name()),
        );
        names.retain(|name| {
            let view =
                View::of_columns(catalog, &Selection::whole(name.clone()), &self.identity.role);
            !view.is_err_and(|refusal| refusal.code == Code::Forbidden)
        });
        names.sort();
        names.into_iter().map(|name| (SubsetId(name.0.clone()), Ok(Subset::whole(name)))).collect()
    }

    pub fn require_replay_role(&self, to: &str) -> Result<(), ProtocolError> {
        let Identity { role, may_replay, .. } = self.identity;
        may_replay.then_some(()).ok_or_else(|| {
            Code::Forbidden.because(format!(
                "role \"{role}\" may not {to}; start the server with --replay-role {role}"
            ))
        })
    }

    /// The checks of a replay from a bare LSN, which concern the whole request.
    pub fn catalog_of_replay(
        &self,
        lsn: Lsn,
        from: &Resume,
    ) -> Result<Arc<Catalog>, ProtocolError> {
        let history = from.history;
        if lsn > self.reading.lsn {
            return Err(unavailable(format!(
                "LSN {lsn} lies ahead of the database, which is at {}",
                self.reading.lsn
            )));
        }
        if self.is_undone || history.is_some_and(|history| history != self.source.signer.history) {
            return Err(unavailable(format!(
                "LSN {lsn} belongs to another history of the database"
            )));
        }
        self.catalog_at(lsn)
    }

    pub fn replayed(
        &self,
        id: SubsetId,
        selection: Selection,
        lsn: Lsn,
        catalog: &Arc<Catalog>,
    ) -> Result<Admitted, ProtocolError> {
        let view = self.view_then(&selection, catalog)?;
        Ok((Subscription::new(id, selection, view, Phase::Live { loaded_at: lsn }, None), None))
    }

    pub fn admit(
        &self,
        id: SubsetId,
        selection: Selection,
        cached: Option<&Cached>,
    ) -> Result<Admitted, ProtocolError> {
        let (catalog, role) = (&self.reading.catalog, &self.identity.role);
        let mut today = View::any(catalog, &selection, role)?;
        let resumed = self.from.and_then(|from| Some((from.lsn, from.handles.as_ref()?.get(&id)?)));
        let Some((lsn, handle)) = cached.map(|cached| (cached.lsn, &cached.handle)).or(resumed)
        else {
            let reason = if self.is_undone { ResetReason::History } else { ResetReason::New };
            let phase = Phase::waiting_for(Need::Rows(reason), self.is_undone);
            return Ok((Subscription::new(id, selection, today, phase, None), None));
        };

        let is_cached = cached.is_some();
        let receipt = if is_cached && self.source.signer.is_undone(handle, lsn, Lsn(0)) {
            Err(ResetReason::History)
        } else {
            self.redeem(&selection, lsn, handle)
        };
        // That it cannot be streamed may have shown only when it was compiled.
        if let Some(held) = receipt
            .ok()
            .map(|it| it.fingerprint)
            .filter(|held| selection.with_rows && *held != today.fingerprint)
        {
            today = View::queried(catalog, &selection, role)
                .ok()
                .filter(|it| it.fingerprint == held)
                .unwrap_or(today);
        }
        let is_in_reach = today.is_queried() || self.catalog_at(lsn).is_ok();
        let receipt =
            receipt.and_then(|receipt| is_in_reach.then_some(receipt).ok_or(ResetReason::Expired));
        let kind = if today.is_queried() { kind::QUERIED } else { kind::of(&selection) };
        let view_at = |lsn| self.view_then(&selection, &self.catalog_at(lsn)?);
        let view_for = |fingerprint, lsn| {
            let catalogs = self.source.log.catalogs_at(lsn).into_iter().take(MAX_CATALOGS_TRIED);
            let mut views =
                catalogs.filter_map(|catalog| self.view_then(&selection, &catalog).ok());
            views.find(|then| then.fingerprint == fingerprint)
        };
        let resumption = Resumption {
            lsn,
            is_cached,
            receipt,
            today,
            may_alter: self.may_alter,
            view_at: &view_at,
            view_for: &view_for,
        };
        Ok(match kind.resume(resumption)? {
            Start::Load(view, reason) => {
                let phase = Phase::waiting_for(Need::Rows(reason), true);
                (Subscription::new(id, selection, view, phase, None), None)
            }
            Start::Amend(view, receipt) => {
                let need = Need::Difference { from: Cut::at(lsn), to: None };
                let mut subscription =
                    Subscription::new(id, selection, view, Phase::waiting_for(need, true), None);
                subscription.hold(Held::AsOf(lsn, receipt.constants));
                (subscription, None)
            }
            Start::Resume(view, Receipt { loaded_at, fingerprint, constants, .. }) => {
                let phase = if is_cached {
                    Phase::Loading(Cut::at(lsn))
                } else {
                    Phase::Live { loaded_at }
                };
                let mut subscription =
                    Subscription::new(id, selection, view, phase, Some(constants));
                subscription.fingerprint = fingerprint;
                (subscription, Some(lsn))
            }
        })
    }

    fn catalog_at(&self, lsn: Lsn) -> Result<Arc<Catalog>, ProtocolError> {
        let log = &self.source.log;
        log.catalog_at(lsn).map_err(|_| {
            unavailable(format!("the log starts at LSN {}, after {lsn}", log.start_lsn()))
        })
    }

    fn redeem(
        &self,
        selection: &Selection,
        lsn: Lsn,
        handle: &Handle,
    ) -> Result<Receipt, ResetReason> {
        if self.is_undone || lsn > self.reading.lsn {
            return Err(ResetReason::History);
        }
        self.source.signer.verify(handle, selection, lsn)
    }

    /// The view at an earlier position, provided that it shows nothing which is hidden today.
    pub fn view_then(
        &self,
        selection: &Selection,
        catalog: &Arc<Catalog>,
    ) -> Result<View, ProtocolError> {
        let (role, table) = (&self.identity.role, &selection.table);
        let today = View::new(&self.reading.catalog, selection, role)?;
        let (now, policy) = (&today.table, today.policy);
        let is_still_readable = |then: &View| {
            then.table.oid == now.oid
                && ((then.policy == policy && then.tables().count() == 1)
                    || then.has_the_rule_of(&today))
                && then.columns().all(|column| {
                    now.column(&column.name).is_none() || now.grants[role].may_read(&column.name)
                })
        };
        View::new(catalog, selection, role).ok().filter(is_still_readable).ok_or_else(|| {
            unavailable(format!(
                "at that LSN, table \"{table}\" was not enabled, \
                 or role \"{role}\" had other grants or policies on it"
            ))
        })
    }
}

fn unavailable(message: impl Into<String>) -> ProtocolError {
    Code::LsnUnavailable.because(message)
}
