//! Takes in one of the remote's records, from a poll, an inbound request or the answer to a send.

use super::ledger::{Ledger, Link, Local};
use super::record::{DELETED_AT, EXTERNAL_ID, Record};
use super::resource::{Echo, Incoming};
use crate::rest::database::{is_outage, quoted};
use anyhow::{Context, Result, ensure};
use pgwake_postgres::{Text, sqlstate};

#[derive(Debug, thiserror::Error)]
#[error("it refers to {resource} {id}, which has not arrived")]
pub struct Orphan {
    resource: String,
    id: String,
}

#[derive(Debug, thiserror::Error)]
#[error("no row has this id or external_id")]
pub struct Unknown;

impl Ledger<'_> {
    /// Returns the row's id.
    pub async fn receive(&self, record: &Record, may_insert: bool) -> Result<String> {
        if let Some(link) = self
            .by_remote_id(record)
            .await?
            .filter(|link| link.version.is_some() && has_no_news(record, link))
        {
            return Ok(link.local_id);
        }
        self.begin().await?;
        self.end(self.take_in(record, may_insert).await).await
    }

    /// For a record that a poll will bring again. That poll says why, if it cannot be taken in.
    pub async fn try_to_receive(&self, record: &Record, may_insert: bool) -> Result<()> {
        match self.receive(record, may_insert).await {
            Err(error) if is_outage(&error) => Err(error),
            _ => Ok(()),
        }
    }

    async fn by_remote_id(&self, record: &Record) -> Result<Option<Link>> {
        let Some(id) = record.id(&self.resource.id_field) else { return Ok(None) };
        self.link("remote_id", &id).await
    }

    /// A row that is another record's already is not this one's, whatever its `external_id` says.
    async fn by_external_id(&self, record: &Record) -> Result<Option<Link>> {
        let Some(local_id) = record.id(EXTERNAL_ID) else { return Ok(None) };
        if let Some(link) = self.link("local_id", &local_id).await? {
            return Ok(Some(link).filter(|link| {
                link.remote_id.is_none() || record.id(&self.resource.id_field).is_none()
            }));
        }
        let sql = format!(
            "select from {} t where {} and t.{}::text = $1",
            self.resource.table.sql,
            self.resource.has_key("$1"),
            quoted(&self.resource.key.0)
        );
        self.session.run("savepoint id").await?;
        match self.session.optional_row(&sql, &[Text::of(&local_id)]).await {
            // It is not even of our key's type.
            Err(error) if sqlstate(&error).is_some_and(|state| state.code().starts_with("22")) => {
                self.session.run("rollback to id").await.map(|()| None)
            }
            row => Ok(row?.map(|_| Link { local_id, ..Link::default() })),
        }
    }

    async fn take_in(&self, record: &Record, may_insert: bool) -> Result<String> {
        let remote_id = record.id(&self.resource.id_field);
        let known = match self.by_remote_id(record).await? {
            None => self.by_external_id(record).await?,
            link => link,
        };
        let Some(mut link) = known else {
            ensure!(may_insert, Unknown);
            let remote_id = remote_id.with_context(|| {
                format!(
                    "it has no \"{}\"; `id_field` names the remote's id",
                    self.resource.id_field
                )
            })?;
            let mut link = Link {
                local_id: self.insert(record, None, &remote_id).await?,
                remote_id: Some(remote_id),
                remote: record.clone(),
                ..Link::default()
            };
            link.agree_on(self.local(&link.local_id).await?);
            return self.save(&link).await.map(|()| link.local_id);
        };
        if is_stale(record, &link) {
            return Ok(link.local_id);
        }
        if let Some(remote_id) = remote_id.filter(|_| link.remote_id.is_none()) {
            self.set_remote_id(&mut link, remote_id).await?;
        }
        let (mut local, mut news) = (self.local(&link.local_id).await?, record.clone());
        if link.is_unsent(local.as_ref()) && self.fill_blanks(record, &link, local.as_ref()).await?
        {
            local = self.local(&link.local_id).await?;
        }
        news.0.retain(|field, _| !record.agrees_on(field, &link.remote));
        if link.is_unsent(local.as_ref())
            && !local.as_ref().is_some_and(|local| has_arrived(record, &link, local))
        {
            if self.note_conflict(record, &link, local.as_ref()).await? {
                // It is sent even if it is undone meanwhile.
                link.version = None;
            }
            link.remote.take_in(&news);
            link.pending.extend(news.0.into_keys());
            self.save(&link).await?;
            self.mark(Some(std::slice::from_ref(&link.local_id))).await?;
        } else {
            link.remote.take_in(record);
            self.settle(&mut link, local.as_ref(), &news).await?;
        }
        Ok(link.local_id)
    }

    /// A NULL is no edit of a field that was never taken in, such as one that is new to the maps. Returns whether there was any.
    async fn fill_blanks(
        &self,
        record: &Record,
        link: &Link,
        local: Option<&Local>,
    ) -> Result<bool> {
        let Some((sent, local)) = link.sent.as_ref().zip(local) else { return Ok(false) };
        let is_blank = |incoming: &Incoming| {
            incoming.field.as_ref().is_some_and(|field| {
                link.remote.get(field).is_none()
                    && [sent, &local.document].map(|document| document.get(field))
                        == [Some("null"); 2]
                    && record.get(field).is_some_and(|json| json != "null")
            })
        };
        self.update(record, &link.local_id, is_blank).await?;
        Ok(self.resource.incoming.iter().any(is_blank))
    }

    /// For a row with nothing to send: it gets the fields that have changed on the remote, and the two then agree.
    pub async fn settle(
        &self,
        link: &mut Link,
        local: Option<&Local>,
        news: &Record,
    ) -> Result<()> {
        let pending = std::mem::take(&mut link.pending);
        match (local, &link.remote_id) {
            (Some(local), _) => {
                let is_due = |incoming: &Incoming| match &incoming.field {
                    None => !news.0.is_empty() || !pending.is_empty(),
                    Some(field) if incoming.echo == Echo::None && pending.contains(field) => true,
                    Some(_) if incoming.echo == Echo::OfAnother => true,
                    // What it would send anyway may not convert back to the same.
                    Some(field) => {
                        news.get(field).is_some() && !news.agrees_on(field, &local.document)
                    }
                };
                self.update(&link.remote, &link.local_id, is_due).await?
            }
            (None, Some(remote_id)) if link.remote.id(DELETED_AT).is_none() => {
                self.insert(&link.remote, Some(&link.local_id), remote_id).await?;
            }
            (None, _) => {}
        }
        link.agree_on(self.local(&link.local_id).await?);
        self.save(link).await
    }

    /// Returns whether the remote has changed any field that is sent.
    async fn note_conflict(
        &self,
        record: &Record,
        link: &Link,
        local: Option<&Local>,
    ) -> Result<bool> {
        let Some(ours) = local.map(|local| &local.document).or(link.sent.as_ref()) else {
            return Ok(false);
        };
        let mut changed = record.clone();
        changed.0.retain(|field, _| {
            field != EXTERNAL_ID
                && ours.get(field).is_some()
                && !record.agrees_on(field, &link.remote)
        });
        let has_changed = !changed.0.is_empty();
        // Not what we have now, nor what we sent without an answer.
        changed.0.retain(|field, _| {
            !record.agrees_on(field, ours)
                && !link
                    .sent
                    .as_ref()
                    .is_some_and(|sent| link.version.is_none() && record.agrees_on(field, sent))
        });
        if !changed.0.is_empty() {
            let sql = format!(
                "insert into pgwake_bridge.conflicts (resource, local_id, remote_id, replaced, record) values ({}, $1, $2, $3, $4)",
                self.name()
            );
            let values = [
                Some(link.local_id.clone()),
                link.remote_id.clone(),
                Some(changed.to_json()),
                Some(record.to_json()),
            ];
            self.session.optional_row(&sql, &values.map(Text)).await?;
        }
        Ok(has_changed)
    }

    /// Of the columns for the fields that it has.
    async fn incoming(
        &self,
        record: &Record,
        is_due: impl Fn(&Incoming) -> bool,
    ) -> Result<Vec<&Incoming>> {
        let is_there = |incoming: &&Incoming| {
            incoming.field.as_ref().is_none_or(|field| record.get(field).is_some())
        };
        let columns = Vec::from_iter(
            self.resource.incoming.iter().filter(is_there).filter(|incoming| is_due(incoming)),
        );
        for Incoming { field, references, .. } in &columns {
            if let Some((resource, id)) =
                references.clone().zip(field.as_ref().and_then(|field| record.id(field)))
            {
                let sql = "select from pgwake_bridge.links where (resource, remote_id) = ($1, $2)";
                ensure!(
                    self.session
                        .optional_row(sql, &[Text::of(&resource), Text::of(&id)])
                        .await?
                        .is_some(),
                    Orphan { resource, id }
                );
            }
        }
        Ok(columns)
    }

    async fn insert(
        &self,
        record: &Record,
        local_id: Option<&str>,
        remote_id: &str,
    ) -> Result<String> {
        let (resource, incoming) = (self.resource, self.incoming(record, |_| true).await?);
        let key = quoted(&resource.key.0);
        let ids = [
            local_id.map(|_| (key.clone(), format!("$2::text::{}", resource.key.1))),
            resource.remote_id_column.clone().map(|column| (column, "$3::text".into())),
        ];
        let (columns, values): (Vec<_>, Vec<_>) = incoming
            .iter()
            .map(|incoming| (quoted(&incoming.column), format!("({})", incoming.sql)))
            .chain(ids.into_iter().flatten())
            .unzip();
        let row = match columns.is_empty() {
            true => "default values".into(),
            false => format!(
                "({}) overriding system value values ({})",
                columns.join(", "),
                values.join(", ")
            ),
        };
        let sql = format!(
            "with parameters as (select $1::jsonb, $2::text, $3::text) insert into {} {row} returning {key}::text",
            resource.table.sql
        );
        let values =
            [Text::of(record.to_json()), Text(local_id.map(str::to_owned)), Text::of(remote_id)];
        Ok(self
            .session
            .optional_row(&sql, &values)
            .await?
            .context("a trigger has skipped its row")?
            .try_get(0)?)
    }

    /// A row that would be the same is not touched.
    async fn update(
        &self,
        record: &Record,
        local_id: &str,
        is_due: impl Fn(&Incoming) -> bool,
    ) -> Result<()> {
        let incoming = self.incoming(record, is_due).await?;
        let each = |part: fn(&Incoming) -> String| {
            Vec::from_iter(incoming.iter().map(|incoming| part(incoming)))
        };
        if !incoming.is_empty() {
            let sql = format!(
                "update {} t set {} where {} and ({})",
                self.resource.table.sql,
                each(|incoming| format!("{} = ({})", quoted(&incoming.column), incoming.sql))
                    .join(", "),
                self.resource.has_key("$2"),
                each(|incoming| format!(
                    "t.{}::text is distinct from ({})::{}::text",
                    quoted(&incoming.column),
                    incoming.sql,
                    incoming.type_name
                ))
                .join(" or "),
            );
            self.session
                .optional_row(&sql, &[Text::of(record.to_json()), Text::of(local_id)])
                .await?;
        }
        Ok(())
    }
}

fn is_stale(record: &Record, link: &Link) -> bool {
    record.updated_at().is_some_and(|time| Some(time) < link.remote.updated_at())
}

fn has_no_news(record: &Record, link: &Link) -> bool {
    is_stale(record, link) || record.0.keys().all(|field| record.agrees_on(field, &link.remote))
}

/// Whether a row that was never synced, or whose send had no answer, turns out to be on the remote as it is.
fn has_arrived(
    record: &Record,
    link: &Link,
    Local { document, missing_parents, .. }: &Local,
) -> bool {
    let is_there = |field: &String| {
        record.agrees_on(field, document)
            || (record.get(field).is_none() && document.get(field) == Some("null"))
    };
    let is_last =
        link.version.is_none() && link.sent.as_ref().is_none_or(|sent| sent.is_exactly(document));
    is_last
        && missing_parents.is_empty()
        && document.0.keys().all(|field| field == EXTERNAL_ID || is_there(field))
}
