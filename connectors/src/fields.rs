//! The server's messages that have rows, read without copying those.

use pgwake_protocol::{ChangeKind, Lsn, TableName};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::borrow::Cow;

pub struct Fields<'a>(Vec<(Name<'a>, &'a RawValue)>);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Fields<'a> {
    /// Each name with its JSON.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(name, json)| (&*name.0, json.get()))
    }

    /// `hint` is where the field usually is.
    pub fn get(&self, name: &str, hint: usize) -> Option<&'a str> {
        self.0
            .get(hint)
            .into_iter()
            .chain(&self.0)
            .find(|(key, _)| key.0 == name)
            .map(|(_, json)| json.get())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Fields<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder;

        impl<'de> Visitor<'de> for InOrder {
            type Value = Fields<'de>;

            fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str("a row")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Fields<'de>, A::Error> {
                let mut fields = Vec::with_capacity(16);
                while let Some(field) = map.next_entry()? {
                    fields.push(field);
                }
                Ok(Fields(fields))
            }
        }

        deserializer.deserialize_map(InOrder)
    }
}

#[derive(Deserialize)]
pub struct Message<T> {
    pub payload: T,
}

#[derive(Deserialize)]
pub struct Snapshot<'a> {
    #[serde(default, borrow)]
    pub gone: Vec<Fields<'a>>,
    pub rows: Vec<Fields<'a>>,
}

#[derive(Deserialize)]
pub struct Txn<'a> {
    pub xid: u64,
    pub id: &'a str,
    pub lsn: Lsn,
    pub time: &'a str,
    pub changes: Vec<Change<'a>>,
    #[serde(default)]
    pub more: bool,
}

#[derive(Deserialize)]
pub struct Change<'a> {
    #[serde(rename = "type")]
    pub kind: ChangeKind,
    pub table: TableName,
    pub number: Option<u32>,
    #[serde(borrow)]
    pub prior: Option<Fields<'a>>,
    pub post: Option<Fields<'a>>,
}

/// Without parsing it. The server writes the type first.
pub fn is_of_type(frame: &str, kind: &str) -> bool {
    frame
        .strip_prefix(r#"{"type":""#)
        .and_then(|rest| rest.strip_prefix(kind))
        .is_some_and(|rest| rest.starts_with('"'))
}
