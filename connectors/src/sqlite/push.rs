//! Sends the local edits, in batches, and deals with each answer.

use super::changes::{Changes, Encoder, Sent};
use super::conflicts::{self, Reason};
use super::dirty_rows::DirtyRows;
use super::file::Applying;
use super::keys::Keys;
use super::order::{Group, OrderedEdit, Planner};
use super::outbox::{self, Outbox};
use super::push_round::{Failures, MAX_GROUPS, PushRound};
use super::resolution::{Resolution, judge};
use super::syncer::Syncer;
use crate::progress::Progress;
use anyhow::Result;
use pgwake_protocol::{Code, DEFAULT_MESSAGE_BYTES, Rejected, Request, Response, TxnId, Write};
use serde_json::value::to_raw_value;

const BATCH_BYTES: usize = 1 << 20;
const MAX_WRITE_BYTES: usize = DEFAULT_MESSAGE_BYTES - 1_000;
/// For a row that the server keeps changing.
const MAX_ATTEMPTS: usize = 5;
/// A program that keeps writing must not keep the server's changes out.
const MAX_CLEAN_ROUNDS: usize = 3;
/// For edits that the server takes only in an order that cannot be guessed.
const MAX_ROUNDS: usize = 20;

struct Batch {
    groups: Vec<usize>,
    /// For each change, its group and step.
    authors: Vec<(usize, usize)>,
    outbox: Outbox,
}

impl Syncer<'_> {
    /// A write that was rejected has done nothing, and its edits are simply due again.
    pub async fn finish_earlier_write(&mut self) -> Result<()> {
        let Some(outbox) = Outbox::read(&self.file.db)? else { return Ok(()) };
        self.is_resending = true;
        if self.exchange(outbox).await?.is_some() {
            Outbox::clear(&self.file.db)?;
        }
        Ok(())
    }

    /// `may_catch_up` is false where that would drop columns that have edits.
    pub async fn push(&mut self, may_catch_up: bool) -> Result<()> {
        let (mut failed_before, mut progress) = (Failures::new(), Progress::default());
        for number in 1.. {
            let mut round = PushRound::new(self.plan(&failed_before)?, number % 2 == 0);
            // What one write's cascades do to a later one's rows shows in a transaction, but not in a reload.
            if may_catch_up && self.stream.is_none() && round.needs_several_writes() {
                self.catch_up().await?;
                round = PushRound::new(self.plan(&failed_before)?, false);
            }
            while let Some(batch) = self.next_batch(&mut round)? {
                let (done, total) = (round.groups.len() - round.queue.len(), round.groups.len());
                progress.show(format_args!("sending edit {done} of {total}"));
                self.send(batch, &mut round).await?;
            }
            let failed = round.failures();
            let is_stuck = !round.has_advanced
                || number == MAX_ROUNDS
                || (!failed_before.is_empty() && failed_before.is_subset(&failed));
            if is_stuck && !failed.is_empty() {
                let applying = Applying::begin(&self.file.db)?;
                for (group, step, reason) in std::mem::take(&mut round.failed) {
                    self.tally.conflicts += self.refuse(&mut round, group, step, &reason)?;
                }
                applying.commit()?;
            }
            if is_stuck || (failed.is_empty() && number >= MAX_CLEAN_ROUNDS) {
                break;
            }
            failed_before = failed;
        }
        Ok(())
    }

    fn plan(&self, failed: &Failures) -> Result<Vec<Group>> {
        let (applying, mut planner) =
            (Applying::begin(&self.file.db)?, Planner::new(&self.file.tables));
        for table in self
            .file
            .tables
            .values()
            .filter(|table| self.selection.subsets.contains_key(&table.name))
        {
            let dirty_rows = DirtyRows::of(&self.file.db, table);
            dirty_rows.untangle()?;
            for edit in dirty_rows.edits()? {
                let edit = edit?;
                if edit.is_due(table) {
                    planner.add(table, &edit, failed.contains(&(table.name.clone(), edit.anchor)));
                }
            }
        }
        applying.commit()?;
        Ok(planner.finish())
    }

    /// Stores it in the outbox. A batch has one level, since later ones may need the keys that it gets.
    fn next_batch(&mut self, round: &mut PushRound) -> Result<Option<Batch>> {
        if round.queue.is_empty() {
            return Ok(None);
        }
        let (db, tables) = (&self.file.db, &self.file.tables);
        let (applying, encoder) = (Applying::begin(db)?, Encoder { keys: Keys { db, tables } });
        let (mut all, mut groups, mut authors, mut bytes) =
            (Changes::default(), Vec::<usize>::new(), Vec::new(), 0);
        while let Some(group) = round.queue.pop_front_if(|next| {
            let is_in_level = groups
                .first()
                .is_none_or(|first| round.groups[*first].level == round.groups[*next].level);
            is_in_level && groups.len() < round.batch_size && bytes < BATCH_BYTES
        }) {
            if round.is_blocked(group) {
                continue;
            }
            let mut changes = encoder.changes(&round.groups[group].steps)?;
            let size: usize = changes
                .iter()
                .flat_map(|change| &change.json)
                .map(|json| json.get().len() + 1)
                .sum();
            if size > MAX_WRITE_BYTES {
                changes = Err((0, Reason::new("too_large", "a write has at most 8 MiB")));
            } else if bytes + size > MAX_WRITE_BYTES {
                round.queue.push_front(group);
                break;
            }
            match changes {
                Err((step, reason)) => {
                    self.tally.conflicts += self.refuse(round, group, step, &reason)?
                }
                Ok(Changes { json, .. }) if json.is_empty() => {}
                Ok(Changes { json, steps, mut sent }) => {
                    sent.iter_mut().for_each(|sent| sent.change += all.json.len());
                    all.sent.extend(sent);
                    all.json.extend(json);
                    authors.extend(steps.into_iter().map(|step| (group, step)));
                    groups.push(group);
                    bytes += size;
                }
            }
        }
        if groups.is_empty() {
            return applying.commit().map(|()| None);
        }
        let write = Write {
            id: TxnId(uuid::Uuid::new_v4()),
            changes: to_raw_value(&all.json)?,
            since: Some(self.selection.lsn),
            refusal: None,
        };
        let outbox = Outbox { write, sent: all.sent };
        outbox.store(db)?;
        applying.commit()?;
        Ok(Some(Batch { groups, authors, outbox }))
    }

    async fn send(
        &mut self,
        Batch { mut groups, authors, outbox }: Batch,
        round: &mut PushRound,
    ) -> Result<()> {
        let Some(rejected) = self.exchange(outbox).await? else {
            (round.has_advanced, round.batch_size) = (true, MAX_GROUPS.min(2 * round.batch_size));
            let overwritten = groups.iter().filter_map(|group| round.overwriting.get(group));
            self.tally.overwritten += overwritten.flatten().count();
            return Ok(());
        };
        Outbox::clear(&self.file.db)?;
        round.batch_size = groups.len().div_ceil(2);
        let author = rejected
            .change
            .and_then(|change| authors.get(change))
            .or(authors.first().filter(|_| groups.len() == 1));
        if let Some(&(group, step)) = author {
            let is_settled = match rejected.code {
                // An earlier write's cascade or trigger may be the cause, which only the stream tells.
                Code::Conflict
                    if self.file.db.prepare("SELECT 1 FROM pgwake_accepted")?.exists([])? =>
                {
                    let schema = self.file.version("schema_version")?;
                    self.catch_up().await?;
                    round.has_advanced = true;
                    if self.file.version("schema_version")? != schema {
                        *round = PushRound::void();
                        return Ok(());
                    }
                    false
                }
                Code::Conflict => self.resolve(round, group, step, &rejected)?,
                _ => {
                    round.postpone(group, step, Reason::of(&rejected));
                    true
                }
            };
            groups.retain(|other| *other != group || !is_settled);
        }
        groups.into_iter().rev().for_each(|group| round.queue.push_front(group));
        Ok(())
    }

    /// Returns a rejection, and leaves the outbox to its caller then.
    async fn exchange(&mut self, outbox: Outbox) -> Result<Option<Rejected>> {
        let Outbox { write, sent } = outbox;
        let id = write.id;
        self.writer.send(&Request::Txn(write)).await?;
        // The server gives up on a table whose migration never ends only if another write waits.
        if self.is_resending && self.holds_up_other_tables(&sent)? {
            let (id, changes) = (TxnId(uuid::Uuid::new_v4()), to_raw_value(&[(); 0])?);
            self.writer
                .send(&Request::Txn(Write { id, changes, since: None, refusal: None }))
                .await?;
        }
        let accepted = loop {
            match self.writer.next().await? {
                Response::TxnAccepted(accepted) if accepted.id == id => break Some(accepted),
                Response::TxnUnknown { .. } => break None,
                Response::TxnRejected(rejected) if rejected.id == id => return Ok(Some(rejected)),
                _ => {}
            }
        };
        let (db, tables) = (&self.file.db, &self.file.tables);
        let applying = Applying::begin(db)?;
        let conflicts = match &accepted {
            Some(accepted) => outbox::accept(db, tables, &sent, accepted).map(|()| 0)?,
            None => outbox::give_up(db, tables, &sent)?,
        };
        Outbox::clear(db)?;
        applying.commit()?;
        self.tally.conflicts += conflicts;
        self.tally.sent += accepted.map_or(0, |_| sent.len());
        Ok(None)
    }

    /// Whether edits to more than one table wait, in this write or behind it.
    fn holds_up_other_tables(&self, sent: &[Sent]) -> Result<bool> {
        let Some(first) = sent.first() else { return Ok(false) };
        for table in self.file.tables.values().filter(|table| table.name != first.table) {
            // Until the server has been asked, any may be synced.
            let subsets = &self.selection.subsets;
            let is_synced = subsets.is_empty() || subsets.contains_key(&table.name);
            if is_synced && DirtyRows::of(&self.file.db, table).count_due()? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether the group is done with.
    fn resolve(
        &mut self,
        round: &mut PushRound,
        group: usize,
        step: usize,
        rejected: &Rejected,
    ) -> Result<bool> {
        let (db, OrderedEdit { table, anchor, .. }) =
            (&self.file.db, round.groups[group].steps[step].clone());
        let Some(table) = self.file.tables.get(&table) else { return Ok(true) };
        let (applying, dirty_rows) = (Applying::begin(db)?, DirtyRows::of(db, table));
        let current = rejected
            .current
            .as_ref()
            .map(|json| table.decode_row(&serde_json::from_str(json.get())?))
            .transpose()?;
        let attempts = *round.attempts.entry(group).and_modify(|count| *count += 1).or_insert(1);
        let resolution = match attempts > MAX_ATTEMPTS + round.groups[group].steps.len() {
            true => Resolution::Refused,
            false => judge(table, &dirty_rows.edit(anchor)?, current.as_ref(), self.winner),
        };
        match (&resolution, &current) {
            (Resolution::Agreed(Some(base)) | Resolution::Overwrite(Some(base)), Some(current)) => {
                dirty_rows.rebase(anchor, &table.key_of(current), base)?
            }
            (Resolution::Agreed(_) | Resolution::Overwrite(_), _) => {
                dirty_rows.set_base(anchor, None)?
            }
            (Resolution::Unchanged, _) => round.batch_size = 1,
            (Resolution::Refused, _) => {
                self.tally.conflicts += self.refuse(round, group, step, &Reason::of(rejected))?
            }
        }
        applying.commit()?;
        round.has_advanced |= !matches!(resolution, Resolution::Unchanged);
        if matches!(resolution, Resolution::Overwrite(_)) {
            round.overwriting.entry(group).or_default().insert(step);
        }
        Ok(matches!(resolution, Resolution::Refused))
    }

    /// With all that builds on it. Otherwise new rows would join a parent that someone else made under the
    /// same key, or a delete would cascade to a row that has won its conflict.
    fn refuse(
        &self,
        round: &mut PushRound,
        group: usize,
        step: usize,
        reason: &Reason,
    ) -> Result<usize> {
        let (db, tables, first) =
            (&self.file.db, &self.file.tables, round.groups[group].steps[step].clone());
        let Some(table) = tables.get(&first.table) else { return Ok(0) };
        let (mut count, following) =
            (conflicts::refuse(db, table, first.anchor, reason)?, Reason::following(table));
        for group in round.refuse(group) {
            for OrderedEdit { table, anchor, .. } in &round.groups[group].steps {
                count += tables
                    .get(table)
                    .map_or(Ok(0), |table| conflicts::refuse(db, table, *anchor, &following))?;
            }
        }
        Ok(count)
    }
}
