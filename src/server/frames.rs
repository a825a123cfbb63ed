//! Assembles `TXN` and `SNAPSHOT` frames from rows that are already JSON.

use super::outbox::{BATCH_BYTES, Outbox};
use crate::access::View;
use crate::log::{Change, Row};
use crate::postgres::value::push_json_string;
use crate::protocol::{ChangeKind, MAX_FRAME_BYTES, SubsetId};
use std::collections::HashSet;
use std::io::Write;

const TXN_END: &[u8] = b"]}}";
const TXN_PART_END: &[u8] = br#"],"more":true}}"#;

/// Some of a row's columns, each by its `"name"` in JSON.
pub struct Columns(HashSet<Vec<u8>>);

impl Columns {
    fn new<'a>(names: impl IntoIterator<Item = &'a String>) -> Columns {
        Columns(names.into_iter().map(|name| json_string(name)).collect())
    }

    fn push_from(&self, row: Row<'_>, out: &mut Vec<u8>) {
        out.push(b'{');
        for (index, field) in
            row.fields().filter(|field| self.0.contains(name_of(field))).enumerate()
        {
            out.extend((index > 0).then_some(b','));
            out.extend_from_slice(field);
        }
        out.push(b'}');
    }
}

fn name_of(field: &[u8]) -> &[u8] {
    let mut end = 1;
    while let Some(byte) = field.get(end).filter(|byte| **byte != b'"') {
        end += if *byte == b'\\' { 2 } else { 1 };
    }
    field.get(..=end).unwrap_or_default()
}

fn json_string(text: &str) -> Vec<u8> {
    let mut json = Vec::new();
    push_json_string(text, &mut json);
    json
}

/// How one subset's rows and changes are written.
pub struct Shape {
    /// A change's `table` and `subset` fields.
    address: Vec<u8>,
    shown: Option<Columns>,
    key: Columns,
}

impl Shape {
    pub fn new(id: &SubsetId, view: &View) -> Shape {
        let table = view.table.name();
        let mut address = [&br#","table":"#[..], &json_string(&table.0)].concat();
        if id.0 != table.0 {
            address.extend([&br#","subset":"#[..], &json_string(&id.0)].concat());
        }
        let shown = (!view.has_whole_rows())
            .then(|| Columns::new(view.columns().map(|column| &column.name)));
        Shape { address, shown, key: Columns::new(&view.table.key) }
    }

    pub fn row(&self, row: Row<'_>) -> Vec<u8> {
        let mut json = Vec::new();
        self.push_row(row, &mut json);
        json
    }

    pub fn key(&self, row: Row<'_>) -> Vec<u8> {
        let mut json = Vec::new();
        self.key.push_from(row, &mut json);
        json
    }

    fn push_row(&self, row: Row<'_>, out: &mut Vec<u8>) {
        match &self.shown {
            Some(columns) => columns.push_from(row, out),
            None => out.extend_from_slice(row.json),
        }
    }

    fn push_change(&self, change: &Change<'_>, number: Option<u32>, out: &mut Vec<u8>) {
        out.extend_from_slice(match change.kind {
            ChangeKind::Insert => br#"{"type":"INSERT""#,
            ChangeKind::Update => br#"{"type":"UPDATE""#,
            ChangeKind::Delete => br#"{"type":"DELETE""#,
            ChangeKind::Truncate => br#"{"type":"TRUNCATE""#,
        });
        out.extend_from_slice(&self.address);
        if let Some(number) = number {
            let _ = write!(out, r#","number":{number}"#);
        }
        for (label, row) in [(&br#","prior":"#[..], change.prior), (br#","post":"#, change.post)] {
            if let Some(row) = row {
                out.extend_from_slice(label);
                self.push_row(row, out);
            }
        }
        out.push(b'}');
    }
}

/// The `TXN` being written. Empty until it has a change.
#[derive(Default)]
pub struct TxnFrame(Vec<u8>);

impl TxnFrame {
    pub fn push(
        &mut self,
        opening: &[u8],
        shape: &Shape,
        change: &Change<'_>,
        number: Option<u32>,
        out: &mut Outbox,
    ) {
        let (before, frame) = (self.0.len(), &mut self.0);
        let rows: usize =
            [change.prior, change.post].iter().flatten().map(|row| row.json.len()).sum();
        frame.reserve(opening.len() + shape.address.len() + rows + 64);
        frame.extend_from_slice(if before == 0 { opening } else { b"," });
        shape.push_change(change, number, frame);
        if before > 0 && frame.len() + TXN_PART_END.len() > MAX_FRAME_BYTES {
            out.push_text(&[&frame[..before], TXN_PART_END]);
            frame.drain(opening.len()..=before);
        }
    }

    pub fn finish(&mut self, out: &mut Outbox) {
        if !self.0.is_empty() {
            out.push_text(&[&self.0, TXN_END]);
            self.0.clear();
        }
    }

    /// Gives up its buffer, unless a transaction is under way.
    pub fn rest(&mut self) {
        if self.0.is_empty() {
            self.0 = Vec::new();
        }
    }
}

/// Writes `SNAPSHOT` frames that have the effect of the calls made, in their order.
pub struct SnapshotFrames {
    pub subset: SubsetId,
    gone: Vec<u8>,
    rows: Vec<u8>,
    /// A frame is due even if it is empty.
    is_owed: bool,
}

impl SnapshotFrames {
    pub fn new(subset: SubsetId) -> SnapshotFrames {
        SnapshotFrames { subset, gone: Vec::new(), rows: Vec::new(), is_owed: false }
    }

    /// Writes at least one frame, which tells the client that the subset is loading.
    pub fn announced(subset: SubsetId) -> SnapshotFrames {
        SnapshotFrames { is_owed: true, ..SnapshotFrames::new(subset) }
    }

    pub fn put(&mut self, row: &[u8], out: &mut Outbox) {
        if self.gone.len() + self.rows.len() + row.len() > BATCH_BYTES {
            self.flush(out);
        }
        push_item(&mut self.rows, row);
    }

    pub fn remove(&mut self, key: &[u8], out: &mut Outbox) {
        // A client applies `gone` before `rows`.
        if !self.rows.is_empty() || self.gone.len() + key.len() > BATCH_BYTES {
            self.flush(out);
        }
        push_item(&mut self.gone, key);
    }

    pub fn flush(&mut self, out: &mut Outbox) {
        if !std::mem::take(&mut self.is_owed) && self.gone.is_empty() && self.rows.is_empty() {
            return;
        }
        let (opening, subset) =
            (br#"{"type":"SNAPSHOT","payload":{"subset":"#, json_string(&self.subset.0));
        let gone: &[&[u8]] =
            if self.gone.is_empty() { &[] } else { &[br#","gone":["#, &self.gone, b"]"] };
        out.push_text(
            &[&[&opening[..], &subset], gone, &[br#","rows":["#, &self.rows, b"]}}"]].concat(),
        );
        self.gone.clear();
        self.rows.clear();
    }
}

fn push_item(list: &mut Vec<u8>, json: &[u8]) {
    if !list.is_empty() {
        list.push(b',');
    }
    list.extend_from_slice(json);
}
