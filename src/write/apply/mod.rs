//! Runs a write's steps inside its transaction, and judges each.
//!
//! Every row that the write names is probed and locked before anything changes. So versions are
//! checked as they stood before the write, whatever its own triggers and cascades then do.

mod measure;
mod observe;

use super::failure::Failure;
use super::guesses::{Earlier, Tracker};
use super::judge::{self, Effect, Judge, Past};
use super::layout::Layouts;
use super::plan::Plan;
use super::probed::{Guesses, Probed};
use super::size::{self, Sizes};
use super::statement::Statement;
use super::step::{Key, PlannedChange};
use super::tactics::Tactic;
use crate::catalog::{self, Column};
use crate::postgres::{Session, Text};
use crate::protocol::{ChangeKind, Code, TxnId, Write};
use futures::{StreamExt, stream};
use serde_json::value::RawValue;
use std::collections::HashSet;
use tokio_postgres::Row;

/// Steps sent ahead of their answers.
const PIPELINE_DEPTH: usize = 128;

pub struct Run<'a> {
    session: &'a Session,
    role: &'a str,
    id: TxnId,
    sent_bytes: usize,
    steps: &'a [PlannedChange],
    pasts: Vec<Past>,
    sizes: Sizes,
    measures: bool,
    observes: bool,
}

#[derive(Default)]
pub struct Applied {
    /// One for each change.
    pub keys: Vec<Box<RawValue>>,
    /// The rows that are yet to be measured, each with its step.
    rows: Vec<(usize, Key)>,
    /// Of those that were.
    bytes: usize,
}

impl<'a> Run<'a> {
    pub fn new(
        session: &'a Session,
        role: &'a str,
        write: &Write,
        Plan { steps, measures, observes, .. }: &'a Plan,
        sizes: Sizes,
    ) -> Run<'a> {
        let (id, sent_bytes, pasts) = (write.id, write.changes.get().len(), judge::pasts(steps));
        Run {
            session,
            role,
            id,
            sent_bytes,
            steps,
            pasts,
            sizes,
            measures: *measures,
            observes: *observes,
        }
    }

    pub async fn probe_all(&self) -> Result<Vec<Option<Probed>>, Failure> {
        let probes = stream::iter(0..self.steps.len()).map(|index| self.probe(index));
        let (mut probes, mut found) = (probes.buffered(PIPELINE_DEPTH), Vec::new());
        while let Some(probed) = probes.next().await {
            // A probe's second statement can come after a later probe's error.
            if !matches!(probed, Err(Failure::Aborted)) {
                found.push(probed?);
            }
        }
        if found.len() < self.steps.len() { Err(Failure::Aborted) } else { Ok(found) }
    }

    /// Notes in each probe what the client may have guessed of its row.
    pub async fn find_guesses(
        &self,
        probes: &mut [Option<Probed>],
        earlier: &Earlier,
    ) -> Result<(), Failure> {
        let mut relies_on_layouts = false;
        for (index, (step, probed)) in self.steps.iter().zip(probes).enumerate() {
            let Some(probed) = probed else { continue };
            probed.guesses = earlier.guesses(step.target.table.oid, probed);
            if !probed.differs(step) {
                continue;
            }
            relies_on_layouts |= probed.guesses.is_some();
            if let Some(xid) = earlier.xid_if_untrailed(step.target.table.oid, &probed.version)
                && let Some(row) = self.inspect(index, Statement::last_writer(step)).await?
                && row.try_get::<_, &str>(0)? == xid
            {
                probed.guesses = Some(Guesses::All);
            }
        }
        // They were read before the probes, which may have waited for a migration.
        if relies_on_layouts
            && self.as_server(Layouts::read(self.session, self.steps)).await? != earlier.layouts
        {
            return Err(Failure::Outdated);
        }
        Ok(())
    }

    pub async fn change_all(
        &self,
        probes: &[Option<Probed>],
        tracker: &mut Tracker,
    ) -> Result<Applied, Failure> {
        let Run { id, steps, .. } = *self;
        let effects = stream::iter(0..steps.len()).map(async |index| {
            let probed = probes[index].as_ref();
            if self.observes {
                let effect = self.observe(index, probed).await?;
                return Ok((effect, self.size_if_superseded(index).await?));
            }
            let (effect, size) =
                futures::join!(self.apply(index, probed), self.size_if_superseded(index));
            Ok::<_, Failure>((effect?, size?))
        });
        let depth = if self.observes { 1 } else { PIPELINE_DEPTH };
        let mut effects = std::pin::pin!(effects.buffered(depth));
        let (mut judge, mut applied, mut key_bytes) = (Judge::default(), Applied::default(), 0);
        let mut searched = HashSet::new();
        for (index, (step, probed)) in steps.iter().zip(probes).enumerate() {
            let at_fault = |refusal| Failure::refused(id, Some(index), refusal);
            if let Some(probed) = probed {
                judge.before(step, probed).map_err(at_fault)?;
            }
            let (effect, size) = effects.next().await.expect("each step has an effect")?;
            judge.after(step, probed.as_ref(), &effect).map_err(at_fault)?;
            let table = &step.target.table;
            let columns = table.key.iter().filter_map(|name| step.target.column(name).ok());
            let (key, json) = match effect {
                Effect::Changed(Some(key)) => {
                    let json = row_json(columns.map(|column| &**column), &key)?;
                    (key, json)
                }
                _ => (step.key_after(), step.sent_key.clone()),
            };
            tracker.note(step, probed.as_ref(), &key);
            key_bytes += json.get().len();
            size::check_key(json.get().len()).map_err(at_fault)?;
            size::check_keys(key_bytes, self.sent_bytes, steps.len()).map_err(at_fault)?;
            applied.keys.push(json);
            match size {
                Some(size) => self.count(size, &mut applied.bytes)?,
                None if step.kind == ChangeKind::Delete => {}
                // One search finds all of a table's rows with unknown keys.
                None if !size::is_unknown(&key) || searched.insert(table.oid) => {
                    applied.rows.push((index, key));
                }
                None => {}
            }
        }
        Ok(applied)
    }

    async fn probe(&self, index: usize) -> Result<Option<Probed>, Failure> {
        let step = &self.steps[index];
        if self.pasts[index].is_own || step.kind == ChangeKind::Insert {
            return Ok(None);
        }
        let find = async |locks| match self.row(index, Statement::probe(step, locks)).await {
            // As after a change of the column's type. If the key is at fault, it fails again.
            Err(Failure::Rejected(rejected))
                if step.has_extra_priors()
                    && matches!(rejected.code, Code::Invalid | Code::Constraint) =>
            {
                Err(Failure::Needs(Tactic::UnfitPrior(index)))
            }
            row => row,
        };
        let mut is_locked = step.target.touchable.is_some();
        let mut row = find(is_locked).await?;
        // Locking finds only the rows that policies let the user update.
        if row.is_none() && is_locked && step.target.has_policies {
            (row, is_locked) = (find(false).await?, false);
        }
        let Some(row) = row else { return Ok(None) };
        Ok(Some(Probed {
            is_locked,
            key: texts(&row)?.unwrap_or_default(),
            version: Text(row.try_get(1)?),
            has_version: row.try_get(2)?,
            holds: row.try_get(3)?,
            guesses: None,
        }))
    }

    /// Later steps are sent before the answer comes, so it is too late then to ask why a statement
    /// left its row alone. To ask ahead could fail a write that needs no answer.
    async fn apply(&self, index: usize, probed: Option<&Probed>) -> Result<Effect, Failure> {
        if let Some(effect) = self.change(index, probed).await? {
            return Ok(effect);
        }
        if index == 0 && probed.is_none() && self.steps[index].kind != ChangeKind::Insert {
            return Ok(Effect::Nothing { row_exists: false, may_be_hidden: false });
        }
        Err(Failure::Needs(Tactic::Observe))
    }

    /// `None` if the statement returned no row.
    async fn change(
        &self,
        index: usize,
        probed: Option<&Probed>,
    ) -> Result<Option<Effect>, Failure> {
        let (step, version) = (&self.steps[index], probed.map(|probed| &probed.version));
        let statement = match step.kind {
            ChangeKind::Insert => Statement::insert(step),
            _ => Statement::modify(step, self.id, version, self.pasts[index].is_checked),
        };
        let row =
            self.row(index, statement).await.map_err(|failure| failure.or_tactic(index, step))?;
        Ok(row.as_ref().map(texts).transpose()?.map(Effect::Changed))
    }

    /// Reads a row under the role that sees most of it.
    async fn inspect(&self, index: usize, statement: Statement) -> Result<Option<Row>, Failure> {
        let row = self.row(index, statement);
        if self.steps[index].target.user_sees_most { row.await } else { self.as_server(row).await }
    }

    /// Goes back to the user's role afterwards. `work` must send its statements at once.
    async fn as_server<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let (left, outcome, returned) =
            futures::join!(self.take_role(false), work, self.take_role(true));
        let ((), outcome, ()) = (left?, outcome?, returned?);
        Ok(outcome)
    }

    async fn take_role(&self, of_user: bool) -> Result<(), Failure> {
        if of_user {
            self.session
                .rows("select set_config('role', $1, true)", &[Text::of(self.role)])
                .await?;
            return Ok(());
        }
        Ok(self.session.batch_execute("set local role to default").await?)
    }

    async fn row(
        &self,
        index: usize,
        Statement { sql, parameters }: Statement,
    ) -> Result<Option<Row>, Failure> {
        let rows = self.session.rows(&sql, &parameters).await;
        Ok(rows.map_err(|error| Failure::in_step(self.id, index, &self.steps[index], error))?.pop())
    }
}

/// The array in a statement's first column.
pub fn texts(row: &Row) -> Result<Option<Key>, tokio_postgres::Error> {
    let texts: Option<Vec<Option<String>>> = row.try_get(0)?;
    Ok(texts.map(|texts| texts.into_iter().map(Text).collect()))
}

pub fn row_json<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    texts: &[Text],
) -> Result<Box<RawValue>, Failure> {
    let (encoder, mut json) = (catalog::row_encoder(columns), Vec::new());
    let encoded = (texts.iter().enumerate())
        .try_for_each(|(column, Text(text))| {
            encoder.push(column, text.as_deref().map(str::as_bytes), &mut json)
        })
        .and_then(|()| encoder.finish(texts.len(), &mut json));
    // Only a column that has just changed its type gives text that does not fit.
    encoded.ok().and_then(|()| serde_json::from_slice(&json).ok()).ok_or(Failure::Outdated)
}
