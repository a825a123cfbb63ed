//! Sends the local edits, in batches, and deals with each answer.

use super::changes::{Changes, Encoder};
use super::claims::{ClaimId, Claims};
use super::conflicts::{self, Reason};
use super::file::Applying;
use super::order::{Group, Planner, Step};
use super::outbox::{self, Outbox};
use super::session::Session;
use super::verdict::{Verdict, judge};
use crate::progress::Progress;
use anyhow::Result;
use pgwake::protocol::{
    Code, DEFAULT_MESSAGE_BYTES, Rejected, Request, Response, TableName, TxnId, Write,
};
use serde_json::value::to_raw_value;
use std::collections::{HashMap, HashSet, VecDeque};

const MAX_GROUPS: usize = 1_000;
const BATCH_BYTES: usize = 1 << 20;
const MAX_WRITE_BYTES: usize = DEFAULT_MESSAGE_BYTES - 1_000;
/// For a row that the server keeps changing.
const MAX_ATTEMPTS: usize = 5;
/// A program that keeps writing must not keep the server's changes out.
const MAX_CLEAN_PASSES: usize = 3;

/// One time through all edits that are due.
#[derive(Default)]
struct Pass {
    groups: Vec<Group>,
    queue: VecDeque<usize>,
    /// Halved at each rejection, so that many of those do not send the rest many times.
    batch_size: usize,
    attempts: HashMap<usize, usize>,
    /// Groups and steps that the server refused, and may take once other edits are in.
    failed: Vec<(usize, usize, Reason)>,
    /// Groups that wait for one of those, or were refused with one.
    blocked: HashSet<usize>,
    has_advanced: bool,
}

struct Batch {
    groups: Vec<usize>,
    /// For each change, its group and step.
    authors: Vec<(usize, usize)>,
    outbox: Outbox,
}

impl Pass {
    /// Returns those that were not blocked before, the group itself among them.
    fn block(&mut self, group: usize) -> Vec<usize> {
        let (mut due, mut blocked) = (vec![group], Vec::new());
        while let Some(group) = due.pop() {
            if self.blocked.insert(group) {
                blocked.push(group);
                due.extend(&self.groups[group].dependents);
            }
        }
        blocked
    }

    fn postpone(&mut self, group: usize, step: usize, reason: Reason) {
        self.failed.push((group, step, reason));
        self.block(group);
    }

    fn failures(&self) -> HashSet<(TableName, ClaimId)> {
        let steps = self.failed.iter().map(|(group, step, _)| &self.groups[*group].steps[*step]);
        steps.map(|step| (step.table.clone(), step.anchor)).collect()
    }
}

impl Session<'_> {
    /// A write that was rejected has done nothing, and its edits are simply due again.
    pub async fn finish_earlier_write(&mut self) -> Result<()> {
        if let Some(outbox) = Outbox::read(&self.file.db)?
            && self.exchange(outbox).await?.is_some()
        {
            Outbox::clear(&self.file.db)?;
        }
        Ok(())
    }

    pub async fn push(&mut self) -> Result<()> {
        let (mut failed_before, mut progress) = (None::<HashSet<_>>, Progress::default());
        for number in 0.. {
            let mut pass = self.plan(number % 2 == 1)?;
            while let Some(batch) = self.next_batch(&mut pass)? {
                self.send(batch, &mut pass).await?;
                progress.show(format_args!("sending: {} edits to go", pass.queue.len()));
            }
            let failed = pass.failures();
            let is_stuck = !pass.has_advanced
                || failed_before.is_some_and(|it| !it.is_empty() && it.is_subset(&failed));
            if is_stuck && !failed.is_empty() {
                let applying = Applying::begin(&self.file.db)?;
                pass.blocked.clear();
                for (group, step, reason) in std::mem::take(&mut pass.failed) {
                    self.tally.conflicts += self.refuse(&mut pass, group, step, &reason)?;
                }
                applying.commit()?;
            }
            if is_stuck || (failed.is_empty() && number + 1 >= MAX_CLEAN_PASSES) {
                break;
            }
            failed_before = Some(failed);
        }
        Ok(())
    }

    /// Backwards, edits that a unique index refused in their own order may go through.
    fn plan(&self, is_backwards: bool) -> Result<Pass> {
        let (applying, mut planner) =
            (Applying::begin(&self.file.db)?, Planner::new(&self.file.tables));
        for table in self
            .file
            .tables
            .values()
            .filter(|table| self.selection.subsets.contains_key(&table.name))
        {
            let claims = Claims::of(&self.file.db, table);
            claims.untangle()?;
            for edit in claims.edits()? {
                Some(edit?)
                    .filter(|edit| edit.is_due(table))
                    .iter()
                    .for_each(|edit| planner.add(table, edit));
            }
        }
        applying.commit()?;
        let groups = planner.finish();
        let mut queue = Vec::from_iter(0..groups.len());
        queue.sort_by_key(|place| {
            let Group { level, steps, .. } = &groups[*place];
            (*level, &steps[0].table, if is_backwards { -steps[0].anchor } else { steps[0].anchor })
        });
        Ok(Pass { queue: queue.into(), groups, batch_size: MAX_GROUPS, ..Pass::default() })
    }

    /// Stores it in the outbox. A batch has one level, since later ones may need the keys that it gets.
    fn next_batch(&mut self, pass: &mut Pass) -> Result<Option<Batch>> {
        if pass.queue.is_empty() {
            return Ok(None);
        }
        let (db, tables) = (&self.file.db, &self.file.tables);
        let (applying, encoder) = (Applying::begin(db)?, Encoder { db, tables });
        let (mut all, mut groups, mut authors, mut bytes) =
            (Changes::default(), Vec::<usize>::new(), Vec::new(), 0);
        while let Some(group) = pass.queue.pop_front_if(|next| {
            let is_in_level = groups
                .first()
                .is_none_or(|first| pass.groups[*first].level == pass.groups[*next].level);
            is_in_level && groups.len() < pass.batch_size && bytes < BATCH_BYTES
        }) {
            if pass.blocked.contains(&group) {
                continue;
            }
            let mut changes = encoder.changes(&pass.groups[group].steps)?;
            let size: usize =
                changes.iter().flat_map(|it| &it.json).map(|json| json.get().len() + 1).sum();
            if size > MAX_WRITE_BYTES {
                changes = Err((0, Reason::new("too_large", "a write has at most 8 MiB")));
            } else if bytes + size > MAX_WRITE_BYTES {
                pass.queue.push_front(group);
                break;
            }
            match changes {
                Err((step, reason)) => {
                    self.tally.conflicts += self.refuse(pass, group, step, &reason)?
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
        pass: &mut Pass,
    ) -> Result<()> {
        let Some(rejected) = self.exchange(outbox).await? else {
            (pass.has_advanced, pass.batch_size) = (true, MAX_GROUPS.min(2 * pass.batch_size));
            return Ok(());
        };
        Outbox::clear(&self.file.db)?;
        pass.batch_size = groups.len().div_ceil(2);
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
                    pass.has_advanced = true;
                    if self.file.version("schema_version")? != schema {
                        *pass = Pass { has_advanced: true, ..Pass::default() };
                        return Ok(());
                    }
                    false
                }
                Code::Conflict => self.resolve(pass, group, step, &rejected)?,
                _ => {
                    pass.postpone(group, step, Reason::of(&rejected));
                    true
                }
            };
            groups.retain(|other| *other != group || !is_settled);
        }
        groups.into_iter().rev().for_each(|group| pass.queue.push_front(group));
        Ok(())
    }

    /// Returns a rejection, and leaves the outbox to its caller then.
    async fn exchange(&mut self, outbox: Outbox) -> Result<Option<Rejected>> {
        let Outbox { write, sent } = outbox;
        let request = Request::Txn(write);
        self.writer.send(&request).await?;
        let accepted = loop {
            match self.writer.next().await? {
                Response::TxnAccepted(accepted) => break Some(accepted),
                Response::TxnUnknown { .. } => break None,
                Response::TxnRejected(rejected) => return Ok(Some(rejected)),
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

    /// Returns whether the group is done with.
    fn resolve(
        &mut self,
        pass: &mut Pass,
        group: usize,
        step: usize,
        rejected: &Rejected,
    ) -> Result<bool> {
        let (db, Step { table, anchor, .. }) =
            (&self.file.db, pass.groups[group].steps[step].clone());
        let Some(table) = self.file.tables.get(&table) else { return Ok(true) };
        let (applying, claims) = (Applying::begin(db)?, Claims::of(db, table));
        let current = rejected
            .current
            .as_ref()
            .map(|json| table.decode_row(&serde_json::from_str(json.get())?))
            .transpose()?;
        let attempts = *pass.attempts.entry(group).and_modify(|count| *count += 1).or_insert(1);
        let verdict = match attempts > MAX_ATTEMPTS + pass.groups[group].steps.len() {
            true => Verdict::Refused,
            false => judge(table, &claims.edit(anchor)?, current.as_ref(), self.winner),
        };
        match (&verdict, &current) {
            (Verdict::Agreed(Some(base)) | Verdict::Overwrite(Some(base)), Some(current)) => {
                claims.rebase(anchor, &table.key_of(current), base)?
            }
            (Verdict::Agreed(_) | Verdict::Overwrite(_), _) => claims.set_base(anchor, None)?,
            (Verdict::Unchanged, _) => pass.batch_size = 1,
            (Verdict::Refused, _) => {
                self.tally.conflicts += self.refuse(pass, group, step, &Reason::of(rejected))?
            }
        }
        applying.commit()?;
        pass.has_advanced |= !matches!(verdict, Verdict::Unchanged);
        self.tally.overwritten +=
            usize::from(matches!(verdict, Verdict::Overwrite(_)) && attempts == 1);
        Ok(matches!(verdict, Verdict::Refused))
    }

    /// With all that builds on it. Otherwise new rows would join a parent that someone else made under the
    /// same key, or a delete would cascade to a row that has won its conflict.
    fn refuse(&self, pass: &mut Pass, group: usize, step: usize, reason: &Reason) -> Result<usize> {
        let (db, tables, first) =
            (&self.file.db, &self.file.tables, pass.groups[group].steps[step].clone());
        let Some(table) = tables.get(&first.table) else { return Ok(0) };
        let (mut count, following) =
            (conflicts::refuse(db, table, first.anchor, reason)?, Reason::following(table));
        for group in pass.block(group) {
            for Step { table, anchor, .. } in &pass.groups[group].steps {
                count += tables
                    .get(table)
                    .map_or(Ok(0), |table| conflicts::refuse(db, table, *anchor, &following))?;
            }
        }
        Ok(count)
    }
}
