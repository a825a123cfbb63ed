//! What a subset shows of a table, and the frames that carry it. No I/O.

use super::catalog::Catalog;
use super::entry::{Change, Entry};
use super::table::{Row, Table, public_name};
use pgwake_protocol::{
    Code, MAX_FRAME_BYTES, ProtocolError, Reset, ResetReason, Subset, SubsetId, TableName, TxnId,
    Xid,
};
use pgwake_serving::digest::short_digest_of;
use serde_json::json;
use std::collections::BTreeSet;
use std::rc::Rc;

/// A subset as the client has asked for it.
#[derive(Clone, PartialEq)]
pub struct Asked {
    table: TableName,
    columns: Option<BTreeSet<String>>,
    pub with_rows: bool,
}

pub struct View {
    pub table: Rc<Table>,
    pub places: Vec<usize>,
    /// For each of the table's columns, its name as JSON and a colon.
    labels: Vec<String>,
    pub definition: u64,
}

/// The items of a list in a message, cut into frames.
pub struct Frames {
    head: String,
    /// What follows the list in every frame but the last, and in the last.
    tails: [&'static str; 2],
    frame: Vec<u8>,
}

impl Asked {
    pub fn of(subset: &Subset, with_rows: bool) -> Result<Asked, ProtocolError> {
        let fields = [
            ("where", subset.condition.is_some()),
            ("params", subset.params.as_ref().is_some_and(|params| !params.is_empty())),
            ("function", subset.function.is_some()),
            ("args", subset.args.is_some()),
            ("orderBy", subset.order_by.is_some()),
            ("limit", subset.limit.is_some()),
            ("offset", subset.offset.is_some()),
            ("parent", subset.parent.is_some()),
            ("on", subset.on.is_some()),
            ("groupBy", subset.group_by.is_some()),
            ("aggregates", subset.aggregates.is_some()),
        ];
        match fields.iter().find(|(_, is_given)| *is_given) {
            Some((field, _)) => Err(Code::Unsupported.because(format!(
                "a MySQL master has no `{field}`; it serves whole tables, or some of their `columns`"
            ))),
            None => Ok(Asked { table: subset.table.clone(), columns: subset.columns.clone().map(BTreeSet::from_iter), with_rows }),
        }
    }
}

impl View {
    pub fn of(catalog: &Catalog, asked: &Asked) -> Result<View, ProtocolError> {
        let table = catalog.served(&asked.table)?;
        let mut places = match &asked.columns {
            Some(names) => {
                names.iter().map(|name| table.require(name)).collect::<Result<_, _>>()?
            }
            None => Vec::from_iter(0..table.columns.len()),
        };
        places.extend(&table.key);
        places.sort_unstable();
        places.dedup();
        let labels =
            table.columns.iter().map(|column| format!("{}:", json!(column.name))).collect();
        Ok(View {
            definition: short_digest_of(&(table.fingerprint, &places)),
            table,
            places,
            labels,
        })
    }

    pub fn reset(&self, subset: SubsetId, reason: ResetReason) -> Reset {
        let Table { name, columns, key, foreign_keys, is_writable, .. } = &*self.table;
        let is_shown = |name: &String| {
            self.table.place(name).is_some_and(|place| self.places.contains(&place))
        };
        Reset {
            subset,
            table: public_name(name),
            key: key.iter().map(|place| columns[*place].name.clone()).collect(),
            columns: self.places.iter().map(|place| columns[*place].describe()).collect(),
            reason,
            writable: *is_writable,
            foreign_keys: foreign_keys
                .iter()
                .filter(|key| key.columns.iter().all(is_shown))
                .cloned()
                .collect(),
            follow: Default::default(),
            order: Vec::new(),
            on: Default::default(),
            single: false,
        }
    }

    /// What comes before a value in a row's JSON.
    pub fn label(&self, place: usize, is_first: bool, out: &mut Vec<u8>) {
        out.push(if is_first { b'{' } else { b',' });
        out.extend(self.labels[place].as_bytes());
    }

    /// `places` is not empty.
    pub fn object(&self, row: &Row, places: &[usize]) -> Vec<u8> {
        let mut json = Vec::new();
        for (number, place) in places.iter().enumerate() {
            self.label(*place, number == 0, &mut json);
            json.extend(row[*place].as_bytes());
        }
        json.push(b'}');
        json
    }

    /// `None` if it changes nothing that is shown.
    pub fn change(
        &self,
        subset: &SubsetId,
        Change { table, prior, post }: &Change,
        as_patch: bool,
    ) -> Option<Vec<u8>> {
        let (all, key) = (&self.places[..], &self.table.key[..]);
        let before = |prior| if as_patch { ("key", prior, key) } else { ("prior", prior, all) };
        let differing: Vec<usize>;
        let (kind, parts) = match (prior, post) {
            _ if *table != self.table.name => return None,
            (Some(prior), Some(post)) => {
                differing =
                    all.iter().copied().filter(|place| prior[*place] != post[*place]).collect();
                differing.first()?;
                let after =
                    if as_patch { ("set", post, &differing[..]) } else { ("post", post, all) };
                ("UPDATE", vec![before(prior), after])
            }
            (Some(prior), None) => ("DELETE", vec![before(prior)]),
            (None, post) => ("INSERT", vec![("post", post.as_ref()?, all)]),
        };
        let name = public_name(table);
        let mut json = format!(r#"{{"type":"{kind}","table":{}"#, json!(name)).into_bytes();
        if subset.0 != name.0 {
            json.extend(format!(r#","subset":{}"#, json!(subset)).as_bytes());
        }
        for (field, row, places) in parts {
            json.extend([b",\"", field.as_bytes(), b"\":", &self.object(row, places)].concat());
        }
        json.push(b'}');
        Some(json)
    }
}

impl Frames {
    fn new(head: String, tails: [&'static str; 2]) -> Frames {
        Frames { head, tails, frame: Vec::new() }
    }

    pub fn of_rows(subset: &SubsetId) -> Frames {
        Frames::new(
            format!(r#"{{"type":"SNAPSHOT","payload":{{"subset":{},"rows":["#, json!(subset)),
            ["]}}"; 2],
        )
    }

    pub fn of_gone_keys(subset: &SubsetId) -> Frames {
        Frames::new(
            format!(
                r#"{{"type":"SNAPSHOT","payload":{{"subset":{},"rows":[],"gone":["#,
                json!(subset)
            ),
            ["]}}"; 2],
        )
    }

    pub fn of_changes(Entry { id, end, time, .. }: &Entry) -> Frames {
        let (lsn, id) = (end.lsn, id.unwrap_or(TxnId::derived_from(Xid(end.lsn.0))));
        let head = format!(
            r#"{{"type":"TXN","payload":{{"xid":0,"id":"{id}","lsn":{lsn},"time":"{}","changes":["#,
            time.display_with_offset(jiff::tz::Offset::UTC)
        );
        Frames::new(head, [r#"],"more":true}}"#, "]}}"])
    }

    /// Returns the frame before it, if the item begins another.
    pub fn push(&mut self, item: &[u8]) -> Option<Vec<u8>> {
        let is_full = self.frame.len() + item.len() > MAX_FRAME_BYTES / 4;
        let full = if is_full { self.take(self.tails[0]) } else { None };
        self.frame.extend(if self.frame.is_empty() { self.head.as_bytes() } else { b"," });
        self.frame.extend(item);
        full
    }

    /// `None` if it has had no item since.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        self.take(self.tails[1])
    }

    fn take(&mut self, tail: &str) -> Option<Vec<u8>> {
        let mut frame = Some(std::mem::take(&mut self.frame)).filter(|frame| !frame.is_empty())?;
        frame.extend(tail.as_bytes());
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pgwake_protocol::Response;

    #[test]
    fn only_a_single_item_makes_a_frame_too_large() {
        let sizes = [10, 200_000, 200_000, 3_000_000, 10, 10];
        let mut frames = Frames::of_rows(&SubsetId("a \"b\"".into()));
        let row = |size: usize| json!({"text": "x".repeat(size)}).to_string();
        let mut all =
            Vec::from_iter(sizes.into_iter().filter_map(|size| frames.push(row(size).as_bytes())));
        all.extend(frames.finish());
        let count = |frame: &Vec<u8>| match Response::parse(str::from_utf8(frame).unwrap()) {
            Ok(Some(Response::Snapshot(snapshot))) => snapshot.rows.len(),
            other => panic!("{other:?}"),
        };
        assert_eq!(Vec::from_iter(all.iter().map(count)), [2, 1, 1, 2]);
        assert_eq!(frames.finish(), None);
    }
}
