//! Runs a write's steps inside its transaction, and judges each.
//!
//! Every row that the write names is probed and locked before anything changes. So versions are
//! checked as they stood before the write, whatever its own triggers and cascades then do.

mod measure;

use super::failure::Failure;
use super::judge::{self, Effect, Judge, Past, Probed};
use super::plan::{Expected, Key, Plan, Step};
use super::size::{self, Sizes};
use super::statement::Statement;
use super::tactics::Tactic;
use crate::catalog::{self, Column};
use crate::postgres::{Session, Text};
use crate::protocol::{ChangeKind, Code, TxnId, Write};
use futures::future::OptionFuture;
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
    steps: &'a [Step],
    pasts: Vec<Past>,
    sizes: Sizes,
    measures: bool,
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
        Plan { steps, measures }: &'a Plan,
        sizes: Sizes,
    ) -> Run<'a> {
        let (id, sent_bytes, pasts) = (write.id, write.changes.get().len(), judge::pasts(steps));
        Run { session, role, id, sent_bytes, steps, pasts, sizes, measures: *measures }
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

    pub async fn change_all(&self, probes: &[Option<Probed>]) -> Result<Applied, Failure> {
        let Run { id, steps, .. } = *self;
        let effects = stream::iter(0..steps.len()).map(async |index| {
            let (effect, size) = futures::join!(
                self.change(index, probes[index].as_ref()),
                self.size_if_superseded(index)
            );
            Ok::<_, Failure>((effect?, size?))
        });
        let mut effects = std::pin::pin!(effects.buffered(PIPELINE_DEPTH));
        let (mut judge, mut applied, mut key_bytes) = (Judge::default(), Applied::default(), 0);
        let mut searched = HashSet::new();
        for (index, (step, probed)) in steps.iter().zip(probes).enumerate() {
            let at_fault = |refusal| Failure::refused(id, Some(index), refusal);
            if let Some(probed) = probed {
                judge.before(step, probed).map_err(at_fault)?;
            }
            let (effect, size) = effects.next().await.expect("each step has an effect")?;
            if let Err(refusal) = judge.after(step, probed.as_ref(), &effect) {
                let had_no_row = step.kind != ChangeKind::Insert
                    && probed.is_none()
                    && matches!(effect, Effect::Nothing { row_exists: false, .. });
                let is_final = step.is_observed || had_no_row;
                return Err(if is_final {
                    at_fault(refusal)
                } else {
                    Failure::Needs(Tactic::Observe)
                });
            }
            let table = &step.target.table;
            let columns = table.key.iter().filter_map(|name| step.target.column(name).ok());
            let (key, json) = match effect {
                Effect::Changed(Some(key)) => {
                    let json = row_json(columns.map(|column| &**column), &key)?;
                    (key, json)
                }
                _ => (step.key_after(), step.sent_key.clone()),
            };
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
        let mut probed = Probed {
            is_locked,
            key: texts(&row)?.unwrap_or_default(),
            version: Text(row.try_get(1)?),
            has_version: row.try_get(2)?,
            holds: row.try_get(3)?,
            is_as_written: false,
        };
        let differs = step.has_unfit_prior || probed.holds.contains(&false);
        if differs && probed.has_version && matches!(step.expected, Expected::Version(_)) {
            probed.is_as_written = self.is_as_written(index, &probed.version).await?;
        }
        Ok(Some(probed))
    }

    /// Whether the version is a client's write, and nothing has rewritten the row without a stamp.
    async fn is_as_written(&self, index: usize, version: &Text) -> Result<bool, Failure> {
        let Some(Ok(id)) = version.0.as_deref().map(uuid::Uuid::parse_str) else {
            return Ok(false);
        };
        let (sql, id) = ("select xid::xid::text from pgwake.writes where id = $1", [Text::of(id)]);
        let (row, written) = futures::join!(
            self.inspect(index, Statement::last_writer(&self.steps[index])),
            self.as_server(async { Ok(self.session.optional_row(sql, &id).await?) })
        );
        let (Some(row), Some(written)) = (row?, written?) else { return Ok(false) };
        Ok(row.try_get::<_, &str>(0)? == written.try_get::<_, &str>(0)?)
    }

    async fn change(&self, index: usize, probed: Option<&Probed>) -> Result<Effect, Failure> {
        let step = &self.steps[index];
        let version = probed.map(|probed| &probed.version);
        let is_checked = self.pasts[index].is_checked;
        let statement = match step.kind {
            ChangeKind::Insert => Statement::insert(step),
            _ => Statement::modify(step, self.id, version, is_checked),
        };
        let exists = async || -> Result<Option<bool>, Failure> {
            let row =
                self.row(index, Statement::exists(step, self.id, version, is_checked)).await?;
            Ok(row.map(|row| row.try_get(0)).transpose()?)
        };
        let was_due = async {
            Ok::<_, Failure>(
                step.is_observed
                    && (step.kind == ChangeKind::Insert || exists().await? == Some(true)),
            )
        };
        // Asked now, since later steps will have run by the time that the answer is needed.
        let remains = async {
            if step.kind == ChangeKind::Insert || (index == 0 && !step.target.has_policies) {
                return Ok(probed.map(|_| false));
            }
            exists().await
        };
        let (was_due, before, changed, after, remains, may_be_hidden) = futures::join!(
            was_due,
            self.rows_written(index),
            self.row(index, statement),
            self.rows_written(index),
            remains,
            self.may_be_hidden(index, probed.is_some())
        );
        let (was_due, before) = (was_due?, before?);
        if let Some(row) = changed.map_err(|failure| failure.or_tactic(index, step))? {
            return Ok(Effect::Changed(texts(&row)?));
        } else if after? > before && was_due {
            return Ok(Effect::Diverted);
        }
        Ok(match remains? {
            Some(true) if step.target.has_policies => Effect::Withheld,
            remains => {
                Effect::Nothing { row_exists: remains.is_some(), may_be_hidden: may_be_hidden? }
            }
        })
    }

    /// `None` unless the step is observed.
    async fn rows_written(&self, index: usize) -> Result<Option<i64>, Failure> {
        let step = &self.steps[index];
        let counting = step.is_observed.then(|| self.row(index, Statement::rows_written(step)));
        let row = OptionFuture::from(counting).await.transpose()?.flatten();
        Ok(row.map(|row| row.try_get(0)).transpose()?)
    }

    /// A row that the user no longer finds was removed by a cascade, or hidden by the write's own
    /// earlier changes. The server's role can tell which, unless policies apply to it as well.
    async fn may_be_hidden(&self, index: usize, was_probed: bool) -> Result<bool, Failure> {
        let step = &self.steps[index];
        if index == 0 || !was_probed || step.kind != ChangeKind::Delete || !step.target.has_policies
        {
            return Ok(false);
        } else if step.target.table.restricts_server {
            return Ok(true);
        }
        let row = self.row(index, Statement::exists(step, self.id, None, true));
        Ok(self.as_server(row).await?.is_some())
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
