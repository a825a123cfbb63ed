//! The rows that wait to be sent, and the transactions before and after a send.

use super::ledger::{Ledger, Link, Local};
use super::record::{DELETED_AT, EXTERNAL_ID, Record, UPDATED_AT};
use super::resource::GONE;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use pgwake_postgres::{Text, explain};
use std::time::Duration;

const ROUND: usize = 100;
/// In case the news of its parent has passed it by.
const PARENT_RECHECK: Duration = Duration::from_secs(10);

pub struct Entry {
    pub local_id: String,
    pub tries: u32,
}

pub struct Job {
    pub remote_id: Option<String>,
    pub document: Record,
    /// `None` if more must follow.
    version: Option<String>,
}

impl Ledger<'_> {
    /// Oldest first, and how long it is until the next if there is none.
    pub async fn due(&self) -> Result<(Vec<Entry>, Option<Duration>)> {
        let sql = format!(
            "select local_id, tries, extract(epoch from due_at - now())::float8 from pgwake_bridge.outbox where resource = {} and due_at is not null order by due_at limit {ROUND}",
            self.name()
        );
        let mut entries = Vec::new();
        for row in self.session.rows(&sql, &[]).await.map_err(explain)? {
            match row.try_get(2)? {
                ..=0.0 => entries.push(Entry {
                    local_id: row.try_get(0)?,
                    tries: row.try_get::<_, i32>(1)?.cast_unsigned(),
                }),
                seconds => return Ok((entries, Duration::try_from_secs_f64(seconds).ok())),
            }
        }
        Ok((entries, None))
    }

    async fn change_entry(&self, id: &str, assignments: &str, more: &[Text]) -> Result<()> {
        let sql = format!(
            "update pgwake_bridge.outbox set {assignments} where resource = {} and local_id = $1",
            self.name()
        );
        self.session.optional_row(&sql, &[&[Text::of(id)], more].concat()).await.map(drop)
    }

    /// Says what is to be sent, or else deals with the entry. With a `lease`, the send counts as begun, and
    /// after a crash the next waits that long.
    pub async fn examine(&self, id: &str, lease: Option<Duration>) -> Result<Option<Job>> {
        self.begin().await?;
        self.end(self.job(id, lease).await).await
    }

    async fn job(&self, id: &str, lease: Option<Duration>) -> Result<Option<Job>> {
        let entry =
            format!("pgwake_bridge.outbox where resource = {} and local_id = $1", self.name());
        // Before the row, so that an edit which comes after this look is not forgotten with the entry.
        let Some(marks) = self
            .session
            .optional_row(&format!("select marks from {entry}"), &[Text::of(id)])
            .await?
        else {
            return Ok(None);
        };
        self.adopt(Some(id)).await?;
        let (link, local) = (self.link("local_id", id).await?, self.local(id).await?);
        let is_owed = link.as_ref().map_or(local.is_some(), |link| link.is_unsent(local.as_ref()));
        if !is_owed {
            if let Some(mut link) = link {
                self.settle(&mut link, local.as_ref(), &Record::default()).await?;
            }
            self.session
                .optional_row(
                    &format!("delete from {entry} and marks = $2"),
                    &[Text::of(id), Text::of(marks.try_get::<_, i64>(0)?)],
                )
                .await?;
            return Ok(None);
        }
        let mut link = link.unwrap_or(Link { local_id: id.into(), ..Link::default() });
        let job = match local {
            Some(Local { version, document, remote_id, missing_parents }) => {
                if let Some((own, linked)) = remote_id.as_ref().zip(link.remote_id.as_ref()) {
                    ensure!(
                        own == linked,
                        "its remote_id_column has {own}, but it is linked to record {linked}; mend the column, or pgwake_bridge.links"
                    );
                }
                for parent in &missing_parents {
                    if link.remote_id.is_some() || !self.is_awaited_by(id, parent).await? {
                        let wait = "awaits = $2, due_at = now() + make_interval(secs => $3), error = 'it waits for ' || array_to_string($2::text[], ' ')";
                        return self
                            .change_entry(
                                id,
                                wait,
                                &[Text::array(parent), Text::of(PARENT_RECHECK.as_secs())],
                            )
                            .await
                            .map(|()| None);
                    }
                }
                Job {
                    remote_id: link.remote_id.clone(),
                    document,
                    version: missing_parents.is_empty().then_some(version),
                }
            }
            None => {
                let mut document = link.sent.clone().unwrap_or_default();
                document.set(EXTERNAL_ID, id)?;
                if document.id(DELETED_AT).is_none() {
                    document
                        .set(DELETED_AT, Timestamp::now().round(jiff::Unit::Second)?.to_string())?;
                }
                Job { remote_id: link.remote_id.clone(), document, version: Some(GONE.into()) }
            }
        };
        if let Some(lease) = lease {
            if job.remote_id.is_none() && job.version.as_deref() == Some(GONE) {
                // It went before the remote had it.
                let sql = format!(
                    "delete from pgwake_bridge.links where resource = {} and local_id = $1",
                    self.name()
                );
                return self.session.optional_row(&sql, &[Text::of(id)]).await.map(|_| None);
            }
            (link.version, link.sent) = (None, Some(job.document.clone()));
            self.save(&link).await?;
            self.change_entry(
                id,
                "awaits = null, must_wait = true, due_at = now() + make_interval(secs => $2)",
                &[Text::of(lease.as_secs_f64())],
            )
            .await?;
        }
        Ok(Some(job))
    }

    /// New rows that refer to each other in a circle cannot all wait. The one that would close it goes first, without its reference.
    async fn is_awaited_by(&self, id: &str, parent: &[String; 2]) -> Result<bool> {
        // Or the workers of two resources could close a circle at once, and neither see it.
        self.session
            .run("select pg_advisory_xact_lock(hashtextextended('pgwake bridge circles', 0))")
            .await?;
        let sql = format!(
            "with recursive waiting (name) as (
                 select array[{0}, $1::text]
                 union select array[resource, local_id] from waiting, lateral (select * from pgwake_bridge.outbox where awaits = name offset 0) it
                 where exists (select from pgwake_bridge.outbox where (resource, local_id) = (($2::text[])[1], ($2::text[])[2]) and awaits is not null)
                   and not exists (select from pgwake_bridge.outbox where (resource, local_id) = ({0}, $1::text) and awaits = $2::text[]))
             select from waiting where name = $2::text[] limit 1",
            self.name()
        );
        Ok(self.session.optional_row(&sql, &[Text::of(id), Text::array(parent)]).await?.is_some())
    }

    pub async fn note_success(&self, id: &str, job: Job, reply: &Record) -> Result<()> {
        self.begin().await?;
        let work = async {
            let mut link = self.link("local_id", id).await?.context("its link was deleted")?;
            if let Some(remote_id) =
                reply.id(&self.resource.id_field).filter(|_| link.remote_id.is_none())
            {
                // A child that goes at once needs it as the remote wrote it, a number or a string.
                link.remote.set(&self.resource.id_field, &reply.0[&self.resource.id_field])?;
                self.set_remote_id(&mut link, remote_id).await?;
            }
            // Unless an inbound request has told of it already, and perhaps of more.
            if link.version.is_none() {
                let mut known = job.document.clone();
                // What the remote made of it must not pass for its edit of a row that is still unsent.
                for (field, value) in known.0.iter_mut().filter(|_| job.version.is_none()) {
                    *value = reply.0.get(field).unwrap_or(value).clone();
                }
                // That is by the remote's clock.
                known.0.remove(UPDATED_AT);
                link.remote.take_in(&known);
                (link.version, link.sent) = (job.version, Some(job.document));
            }
            self.save(&link).await?;
            self.change_entry(id, "due_at = now(), tries = 0, error = null, must_wait = false", &[])
                .await
        };
        self.end(work.await).await
    }

    /// Without a pause, it has run out of tries.
    pub async fn note_failure(
        &self,
        id: &str,
        error: &str,
        pause: Option<Duration>,
        must_wait: bool,
    ) -> Result<()> {
        let values = [
            Text::of(error.replace('\0', "")),
            Text(pause.map(|pause| pause.as_secs_f64().to_string())),
            Text::of(must_wait),
        ];
        self.change_entry(id, "tries = tries + 1, error = $2, due_at = now() + make_interval(secs => $3), must_wait = $4", &values).await
    }

    /// Returns how many had run out of tries.
    pub async fn resend(&self) -> Result<u64> {
        let sql = format!(
            "update pgwake_bridge.outbox set due_at = now(), tries = 0 where resource = {} and due_at is null",
            self.name()
        );
        self.session.execute(&sql, &[]).await.map_err(explain)
    }
}
