//! One sync: what it lists, and when a listing can be trusted.

use super::config::Mirror;
use super::resource::{self, Purpose};
use super::store::{MEMBERS, STAGED, Store};
use super::{Method, Outcome, Run};
use crate::progress::Progress;
use crate::rest::config::without_query;
use crate::rest::cursor;
use crate::rest::http::Request;
use crate::rest::pages::Pages;
use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use reqwest::Url;
use std::time::Instant;
use tokio::sync::mpsc;

/// For one `COPY`. The next is downloaded meanwhile.
const CHUNK_BYTES: usize = 2 << 20;
const MAX_PASSES: usize = 3;
/// With the rest of the URL, about what any server takes.
const MAX_HREFS_BYTES: usize = 1_800;

struct Sync<'a> {
    mirror: &'a Mirror,
    store: &'a Store,
    method: Method,
    newest: Option<Timestamp>,
    date: Option<Timestamp>,
    progress: Progress,
}

impl Mirror {
    /// It changes the table in one transaction or not at all, and fails with [`super::Busy`] beside another run.
    pub async fn sync(&self, run: Run) -> Result<Outcome> {
        self.require(run.method)?;
        ensure!(
            run.since.is_none() || run.method != Method::Full,
            "a full sync takes no --since; give --method delta"
        );
        let store = Store::open(self).await?;
        let outcome = Sync {
            mirror: self,
            store: &store,
            method: run.method,
            newest: None,
            date: None,
            progress: Progress::default(),
        }
        .run(run)
        .await;
        store.close().await;
        outcome
    }
}

impl<'a> Sync<'a> {
    async fn run(mut self, Run { method, since, is_dry }: Run) -> Result<Outcome> {
        let (mirror, clock, began) = (self.mirror, Instant::now(), self.store.begin().await?);
        let cursor = self.store.cursor(method).await?;
        let changes = mirror
            .since_parameter
            .as_deref()
            .filter(|_| method != Method::Full)
            .map(|name| (name, since.unwrap_or(cursor.time()).to_string()));
        let changes = Vec::from_iter(changes.as_ref().map(|(name, time)| (*name, time.as_str())));
        if method == Method::Delta && mirror.lists_deleted {
            // Without filters, which a deleted resource may no longer meet.
            let url = self.url(
                without_query(&mirror.path),
                &[changes[0], ("$$meta.deleted", "true"), ("expand", "NONE")],
            )?;
            self.list(url, Purpose::Deletions, false).await?;
        }
        let (url, purpose) = self.resources(&changes)?;
        let listed = self.list(url, purpose, method == Method::Full).await?;
        let (took, newest) = (clock.elapsed(), self.newest);
        // Or every delta would list everything.
        let is_first_delta = method != Method::Full && cursor.since == cursor::Cursor::FIRST.since;
        ensure!(
            !(is_first_delta && mirror.plain.is_some() && listed > 0 && newest.is_none()),
            "no item has a time where `modified` says"
        );
        if method == Method::SafeDelta {
            self.list(self.url(&mirror.path, &[("expand", "NONE")])?, Purpose::Members, true)
                .await?;
            self.fetch_newcomers().await?;
        }
        let next =
            cursor.after(cursor::Run { began, took, newest, date: self.date }, mirror.overlap);
        self.store.apply(method, since.is_none().then_some(next), is_dry).await
    }

    /// The path's own query stays as it was written, but for the parameters given here.
    fn url(&self, path: &str, parameters: &[(&str, &str)]) -> Result<Url> {
        let mut url = self.mirror.api.url(path)?;
        let is_kept = |pair: &&str| {
            !pair.is_empty()
                && !parameters.iter().any(|parameter| pair.split('=').next() == Some(parameter.0))
        };
        let mut pairs = Vec::from_iter(
            url.query().unwrap_or_default().split('&').filter(is_kept).map(str::to_owned),
        );
        let limit = self
            .mirror
            .limit
            .iter()
            .filter(|(name, _)| !url.query_pairs().any(|pair| pair.0 == *name));
        pairs.extend(limit.map(|(name, limit)| format!("{name}={limit}")));
        pairs.extend(parameters.iter().map(|(name, value)| {
            format!(
                "{name}={}",
                String::from_iter(form_urlencoded::byte_serialize(value.as_bytes()))
            )
        }));
        url.set_query(Some(pairs.join("&")).filter(|query| !query.is_empty()).as_deref());
        Ok(url)
    }

    fn resources(&self, parameters: &[(&str, &str)]) -> Result<(Url, Purpose)> {
        let (mirror, own) = (self.mirror, self.mirror.api.url(&self.mirror.path)?);
        let expand = own
            .query_pairs()
            .find(|pair| pair.0 == "expand")
            .map(|pair| pair.1)
            .filter(|_| mirror.plain.is_none());
        let added = (expand.is_none() && mirror.plain.is_none()).then_some(("expand", "FULL"));
        let purpose = if expand.is_some_and(|expand| expand.eq_ignore_ascii_case("none")) {
            Purpose::BareLinks
        } else {
            Purpose::Resources
        };
        Ok((
            self.url(&mirror.path, &Vec::from_iter(parameters.iter().copied().chain(added)))?,
            purpose,
        ))
    }

    /// A list that may have skipped an item is read again. `is_whole` says that rows which it lacks will be deleted.
    /// Returns how many it has.
    async fn list(&mut self, url: Url, purpose: Purpose, is_whole: bool) -> Result<u64> {
        let into = if purpose == Purpose::Members { MEMBERS } else { STAGED };
        let mut pass = 0;
        loop {
            pass += 1;
            let pages = self.stage(url.clone(), purpose, into).await?;
            let (may_have_skipped, promised) =
                (pass == 1 && pages.may_have_skipped(), pages.promised.unwrap_or(0));
            let listed = if is_whole && (pass > 1 || may_have_skipped) {
                self.store.distinct(into).await?
            } else {
                pages.items
            };
            let is_in_doubt = may_have_skipped
                && (!is_whole
                    || listed < pages.items
                    || self.store.has_unlisted_rows(into).await?);
            if listed >= promised && !is_in_doubt {
                return Ok(listed);
            }
            if pass == MAX_PASSES {
                bail!("the list is cut off: it counts {promised} resources, and has {listed}");
            }
        }
    }

    async fn stage(&mut self, url: Url, purpose: Purpose, into: &str) -> Result<Pages<'a>> {
        let (mirror, store, method) = (self.mirror, self.store, self.method);
        let (mut pages, (sender, mut chunks)) =
            (Pages::new(&mirror.api, &mirror.layout, Request::get(url)), mpsc::channel(1));
        let download = async {
            let (sender, mut chunk) = (sender, Vec::new());
            while let Some(lines) =
                pages.next(|item| resource::line(mirror, method, purpose, item)).await?
            {
                for line in lines {
                    chunk.extend(line.text);
                    self.newest = self.newest.max(line.modified);
                }
                if chunk.len() > CHUNK_BYTES {
                    sender.send(std::mem::take(&mut chunk)).await?;
                }
                self.progress.show(format_args!("{}: {} listed", mirror.table, pages.items));
            }
            anyhow::Ok(sender.send(chunk).await?)
        };
        let copy = async {
            while let Some(chunk) = chunks.recv().await {
                store.copy(into, chunk).await?;
            }
            Ok(())
        };
        tokio::try_join!(download, copy)?;
        self.date = self.date.or(pages.first_date);
        Ok(pages)
    }

    /// Those that have joined the list without changing.
    async fn fetch_newcomers(&mut self) -> Result<()> {
        self.store.seek_newcomers().await?;
        loop {
            let hrefs = self.store.next_newcomers().await?;
            let longest = hrefs
                .iter()
                .map(|href| {
                    form_urlencoded::byte_serialize(href.as_bytes()).map(str::len).sum::<usize>()
                        + 3
                })
                .max();
            let Some(longest) = longest else { return Ok(()) };
            for hrefs in hrefs.chunks((MAX_HREFS_BYTES / longest).max(1)) {
                let (url, purpose) = self.resources(&[("hrefs", &hrefs.join(","))])?;
                self.stage(url, purpose, STAGED).await?;
            }
        }
    }
}
