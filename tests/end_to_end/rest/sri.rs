//! A list of things, as sri4node serves it.

use crate::support::*;
use jiff::Timestamp;
use std::collections::BTreeMap;

pub const TABLE: &str = "create table thing (href varchar primary key, key varchar not null, modified timestamptz, resourcetype varchar, jsondata jsonb)";
const PARAMETERS: [&str; 8] = [
    "limit",
    "offset",
    "keyOffset",
    "expand",
    "modifiedSince",
    "$$meta.deleted",
    "hrefs",
    "colour",
];

pub struct Thing {
    /// A filter that depends on other resources, so the thing does not show it.
    pub colour: &'static str,
    pub name: String,
    pub modified: Timestamp,
    pub is_deleted: bool,
}

#[derive(Default)]
pub struct Sri {
    pub things: BTreeMap<u32, Thing>,
    /// The last page that has a link to the next.
    pub stops_after: Option<u32>,
}

impl Sri {
    /// Each a minute older than the next.
    pub async fn start(count: u32, skew_hours: i64) -> MockApi<Sri> {
        let api = MockApi::start(Sri::default(), skew_hours).await;
        for key in 1..=count {
            api.state().put(
                key,
                "old",
                api.now() - jiff::SignedDuration::from_mins((1 + count - key).into()),
            );
        }
        api
    }

    pub fn put(&mut self, key: u32, name: &str, modified: Timestamp) {
        let colour = self.things.get(&key).map_or("red", |it| it.colour);
        self.things.insert(key, Thing { colour, name: name.into(), modified, is_deleted: false });
    }

    pub fn delete(&mut self, key: u32, modified: Timestamp) {
        self.things.entry(key).and_modify(|it| (it.is_deleted, it.modified) = (true, modified));
    }

    fn resource(key: u32, thing: &Thing) -> Value {
        json!({"$$meta": {"permalink": format!("/things/{key}"), "modified": thing.modified.to_string(), "type": "THING"}, "key": key.to_string(), "name": thing.name})
    }

    /// As `select jsondata` has those of this colour.
    pub fn live(&self, colour: &str) -> Value {
        self.things
            .iter()
            .filter(|it| !it.1.is_deleted && it.1.colour == colour)
            .map(|(key, it)| Sri::resource(*key, it))
            .collect()
    }
}

pub async fn mirrored(db: &Postgres, rows: &str) -> Value {
    db.value(&format!("select coalesce(json_agg(jsondata order by key::int), '[]') from {rows}"))
        .await
}

impl Service for Sri {
    fn answer(&mut self, Asked { path, query, raw_query, .. }: &Asked) -> Answer {
        let (get, number) = (
            |name: &str| query.get(name).map(String::as_str),
            |name: &str| query.get(name).map(|it| it.parse::<u32>().unwrap()),
        );
        let limit = number("limit").unwrap_or(30) as usize;
        if path != "/things" || query.keys().any(|name| !PARAMETERS.contains(&name.as_str())) {
            return Answer::new(404, json!({"errors": [{"code": "invalid.query.parameter"}]}));
        } else if limit > 500
            || (get("offset").is_some() && get("keyOffset").is_some())
            || raw_query.len() > 2048
        {
            return Answer::new(409, json!({"errors": [{"code": "invalid.limit.parameter"}]}));
        }
        // Encoded twice.
        let after =
            get("keyOffset").map_or(0, |it| it.strip_prefix("a%3A").unwrap().parse().unwrap());
        let matching = Vec::from_iter(self.things.iter().filter(|(key, it)| {
            it.is_deleted == (get("$$meta.deleted") == Some("true"))
                && get("colour").is_none_or(|colour| colour == it.colour)
                && get("modifiedSince").is_none_or(|time| it.modified >= time.parse().unwrap())
                && get("hrefs")
                    .is_none_or(|all| all.split(',').any(|href| href == format!("/things/{key}")))
        }));
        let page = Vec::from_iter(
            matching
                .iter()
                .filter(|it| *it.0 > after)
                .skip(number("offset").unwrap_or(0) as usize)
                .take(limit),
        );
        let mut meta = json!({"count": matching.len()});
        if let Some((last, _)) =
            page.get(limit - 1).filter(|it| self.stops_after.is_none_or(|key| *it.0 <= key))
        {
            let kept =
                Vec::from_iter(raw_query.split('&').filter(|it| !it.starts_with("keyOffset=")))
                    .join("&");
            meta["next"] = format!("/things?{kept}&keyOffset=a%253A{last}").into();
        }
        let result = |(key, thing): &&(&u32, &Thing)| match get("expand") {
            Some("NONE") => json!({"href": format!("/things/{key}")}),
            _ => {
                json!({"href": format!("/things/{key}"), "$$expanded": Sri::resource(**key, thing)})
            }
        };
        Answer::new(
            200,
            json!({"$$meta": meta, "results": Value::from_iter(page.iter().map(result))}),
        )
    }
}

/// `more` comes before any table of the file.
pub fn puller(db: &Postgres, api: &MockApi<Sri>, more: &str) -> Configured {
    Configured::new(
        "pull",
        db.url(),
        &format!(
            "table = 'thing'\npath = '/things?colour=red'\nlimit = 10\n{more}\n[http]\nurl = '{}'\n{}",
            api.url,
            super::IMPATIENT
        ),
    )
}
