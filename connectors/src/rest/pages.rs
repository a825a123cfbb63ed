//! A JSON list, page by page.

use super::config::FieldPath;
use super::http::{Api, Reply, Request};
use crate::fields::Fields;
use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use regex::Regex;
use reqwest::Url;
use reqwest::header::LINK;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::LazyLock;

static NEXT_LINK: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"(?i)<([^>]*)>[^<]*;\s*rel\s*=\s*"?(?:[\w-]+ +)*next(?:[ ";,]|$)"#).ok()
});

/// Where a page has what.
#[derive(Clone, Default)]
pub struct Layout {
    /// A reply that is an array is always the list itself.
    pub items: FieldPath,
    pub next: FieldPath,
    pub count: FieldPath,
    /// The parameter, if it pages by offset.
    pub offset: Option<String>,
    /// Links are paths after the API's URL, and with offsets too the last page has none.
    pub is_sri: bool,
}

pub struct Pages<'a> {
    api: &'a Api,
    layout: &'a Layout,
    first: Url,
    due: Option<Request>,
    /// Hashes of the pages that had items, and of their URLs.
    seen: HashSet<u64>,
    pages: usize,
    pub items: u64,
    /// The lowest number of items that a page gave for the whole list.
    pub promised: Option<u64>,
    /// Each link goes on after a key, so a list that changes meanwhile skips nothing.
    is_by_key: bool,
    pub first_date: Option<Timestamp>,
}

struct Page<T> {
    items: Vec<T>,
    next: Option<Url>,
    count: Option<u64>,
    date: Option<Timestamp>,
    hash: u64,
}

/// The JSON of a field, unless it is absent or null.
pub fn field<'a>(fields: &Fields<'a>, path: &FieldPath) -> Option<&'a str> {
    let (first, rest) = path.0.split_first()?;
    let inner =
        |json: &'a str, key: &String| serde_json::from_str::<Fields<'a>>(json).ok()?.get(key, 0);
    rest.iter().try_fold(fields.get(first, 0)?, inner).filter(|json| *json != "null")
}

/// A string without its quotes, and anything else as it is.
pub fn text(json: &str) -> Cow<'_, str> {
    serde_json::from_str::<&str>(json)
        .map(Cow::from)
        .or_else(|_| serde_json::from_str::<String>(json).map(Cow::from))
        .unwrap_or(json.into())
}

/// RFC 3339, in UTC if it has no offset, or Unix seconds, or milliseconds where seconds would be too many.
pub fn time(json: &str) -> Result<Timestamp> {
    let text = text(json);
    let unix = || {
        let number = text.parse::<f64>().ok()?;
        Timestamp::from_microsecond(
            (number * if number.abs() < 1e11 { 1e6 } else { 1e3 }).round() as i64
        )
        .ok()
    };
    let civil = || format!("{}Z", text.parse::<jiff::civil::DateTime>().ok()?).parse().ok();
    // Rails writes the zone's name in forms.
    let parsed = text.replace(" UTC", "Z").parse().ok().or_else(unix).or_else(civil);
    parsed.with_context(|| format!("{json:.60} is not a time"))
}

impl<'a> Pages<'a> {
    pub fn new(api: &'a Api, layout: &'a Layout, request: Request) -> Pages<'a> {
        let (first, due) = (request.url.clone(), Some(request));
        Pages {
            api,
            layout,
            first,
            due,
            seen: HashSet::new(),
            pages: 0,
            items: 0,
            promised: None,
            is_by_key: true,
            first_date: None,
        }
    }

    /// Pages by position skip an item when one before it goes, or moves to the end.
    pub fn may_have_skipped(&self) -> bool {
        self.pages > 1 && !self.is_by_key
    }

    /// `read` gets each item's JSON.
    pub async fn next<T>(&mut self, read: impl Fn(&str) -> Result<T>) -> Result<Option<Vec<T>>> {
        let Some(request) = self.due.take() else { return Ok(None) };
        let Page { items, mut next, count, date, hash } =
            self.api.fetch(&request, |reply| self.parse(reply, &read)).await?;
        let is_new = self.seen.insert(self.seen.hasher().hash_one(&request.url))
            && (items.is_empty() || self.seen.insert(hash));
        ensure!(is_new, "{} gives the same page again; check how it pages", request.url.path());
        (self.pages, self.items) = (self.pages + 1, self.items + items.len() as u64);
        self.first_date = self.first_date.or(date);
        self.promised = self.promised.into_iter().chain(count).min();
        let is_uncounted =
            self.promised.is_none() && !self.layout.count.0.is_empty() && !self.layout.is_sri;
        ensure!(
            !is_uncounted,
            "the reply has no number at \"{}\", which `count` names",
            self.layout.count.0.join(".")
        );
        if let Some(parameter) = &self.layout.offset {
            // Not at a short page, since a server may have a lower limit than it was asked for.
            let goes_on = !items.is_empty() && (next.is_some() || !self.layout.is_sri);
            next = goes_on.then(|| self.first.clone());
            next.iter_mut().for_each(|url| {
                url.query_pairs_mut().append_pair(parameter, &self.items.to_string());
            });
        }
        self.is_by_key &=
            next.as_ref().is_none_or(|url| url.query_pairs().any(|(name, _)| name == "keyOffset"));
        self.due = next.map(Request::get);
        Ok(Some(items))
    }

    fn parse<T>(&self, reply: &Reply, read: impl Fn(&str) -> Result<T>) -> Result<Page<T>> {
        let Layout { items, next, count, .. } = self.layout;
        let body = reply
            .body
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&reply.body)
            .trim_ascii_start();
        let fields = body
            .starts_with(b"{")
            .then(|| serde_json::from_slice::<Fields<'_>>(body))
            .transpose()
            .context("the reply is not JSON")?;
        let found = |path| field(fields.as_ref()?, path);
        let list = match (&fields, found(items).filter(|json| json.starts_with('['))) {
            (None, _) => serde_json::from_slice::<Vec<&RawValue>>(body)
                .context("the reply is no list in JSON")?,
            (_, Some(list)) => serde_json::from_str(list)?,
            (Some(fields), None) => bail!(
                "the reply has no list where `items` says; its fields are {:.200}",
                Vec::from_iter(fields.iter().map(|field| field.0)).join(", ")
            ),
        };
        let link = found(next).filter(|json| !["false", "\"\""].contains(json));
        ensure!(
            link.is_none_or(|json| json.starts_with('"')),
            "\"{}\" is not a link",
            next.0.join(".")
        );
        let in_header = || {
            reply
                .headers
                .get_all(LINK)
                .iter()
                .find_map(|header| NEXT_LINK.as_ref()?.captures(header.to_str().ok()?)?.get(1))
        };
        let link = link.map(text).or_else(|| Some(in_header()?.as_str().into()));
        Ok(Page {
            next: link.map(|link| self.resolve(&reply.url, &link)).transpose()?,
            count: found(count).and_then(|json| text(json).parse().ok()),
            date: reply.date(),
            hash: self.seen.hasher().hash_one((
                list.len(),
                list.first().map(|item| item.get()),
                list.last().map(|item| item.get()),
            )),
            items: list.iter().map(|item| read(item.get())).collect::<Result<_>>()?,
        })
    }

    fn resolve(&self, page: &Url, link: &str) -> Result<Url> {
        let url = page.join(link).context("the link to the next page is not a URL")?;
        match self.layout.is_sri
            && link.starts_with('/')
            && !link.starts_with("//")
            && !url.as_str().starts_with(&self.api.base)
        {
            true => self.api.url(link),
            false => Ok(url),
        }
    }
}
