//! Assembles a subset's `TXN`s and `SNAPSHOT`s from rows that are already JSON.

use super::batch::Batch;
use super::outbox::{BATCH_BYTES, Outbox};
use crate::access::View;
use crate::catalog::TableOid;
use crate::log::{Block, Change, Part, Row, name_of, visit_object};
use crate::postgres::value::push_json_string;
use crate::protocol::{ChangeKind, MAX_FRAME_BYTES, SubsetId};
use crate::screen::{Delta, Item, Put};
use std::io::Write;
use std::sync::Arc;

const TXN_END: &[u8] = b"]}}";
const TXN_PART_END: &[u8] = br#"],"more":true}}"#;
/// What a change has besides its rows and its address, at most.
const CHANGE_OVERHEAD: usize = 80;

/// Some of a row's columns, each by its `"name"` in JSON.
pub struct Columns(Vec<Vec<u8>>);

impl Columns {
    fn new<'a>(names: impl IntoIterator<Item = &'a String>) -> Columns {
        let mut names = Vec::from_iter(names.into_iter().map(|name| json_string(name)));
        names.sort_unstable();
        Columns(names)
    }

    fn has(&self, field: &[u8]) -> bool {
        let name = name_of(field);
        self.0.binary_search_by(|own| own.as_slice().cmp(name)).is_ok()
    }

    /// Visits the pieces of the JSON object that has these.
    fn pick<'r>(&self, row: Row<'r>, visit: impl FnMut(&'r [u8])) {
        visit_object(row.fields().filter(|field| self.has(field)), visit);
    }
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
    /// Its client is told which row each one follows.
    is_ordered: bool,
}

impl Shape {
    pub fn new(id: &SubsetId, view: &View) -> Shape {
        let table = view.table.name();
        let mut address = [&br#","table":"#[..], &json_string(&table.0)].concat();
        if id.0 != table.0 {
            address.extend([&br#","subset":"#[..], &json_string(&id.0)].concat());
        }
        let shown = (!view.has_whole_rows() && view.plan.is_none())
            .then(|| Columns::new(view.columns().map(|column| &column.name)));
        let is_ordered = view.plan.as_ref().is_some_and(|plan| !plan.order.is_empty());
        Shape { address, shown, key: Columns::new(&view.key()), is_ordered }
    }

    pub fn row(&self, row: Row<'_>) -> Vec<u8> {
        let mut json = Vec::new();
        self.pick(row, |piece| json.extend_from_slice(piece));
        json
    }

    pub fn key(&self, row: Row<'_>) -> Vec<u8> {
        let mut json = Vec::new();
        self.key.pick(row, |piece| json.extend_from_slice(piece));
        json
    }

    /// The JSON of its `after`.
    fn place_of<'p>(&self, put: &'p Put) -> Option<&'p [u8]> {
        self.is_ordered.then(|| put.after.as_ref().map_or(&b"null"[..], |item| &item.key))
    }

    #[inline]
    fn pick<'r>(&self, row: Row<'r>, visit: impl FnMut(&'r [u8])) {
        match &self.shown {
            Some(columns) => columns.pick(row, visit),
            None => row.visit_json(visit),
        }
    }

    /// Whether the change's JSON is sure to have no more bytes than this.
    fn fits(&self, change: &Change<'_>, room: usize) -> bool {
        let rows = [change.prior, change.post].into_iter().flatten();
        let mut bytes = self.address.len() + CHANGE_OVERHEAD;
        if bytes + rows.clone().map(Row::json_bytes).sum::<usize>() <= room {
            return true;
        }
        rows.for_each(|row| self.pick(row, |piece| bytes += piece.len()));
        bytes <= room
    }

    fn push_change(
        &self,
        block: &Arc<Block>,
        change: &Change<'_>,
        Style { number, is_patch, held }: Style<'_>,
        out: &mut Batch,
    ) {
        let block = Some(block).filter(|_| held.is_none());
        out.own.extend_from_slice(match change.kind {
            ChangeKind::Insert => br#"{"type":"INSERT""#,
            ChangeKind::Update => br#"{"type":"UPDATE""#,
            ChangeKind::Delete => br#"{"type":"DELETE""#,
            ChangeKind::Truncate => br#"{"type":"TRUNCATE""#,
        });
        out.own.extend_from_slice(&self.address);
        if let Some(number) = number {
            let _ = write!(out.own, r#","number":{number}"#);
        }
        if let Some(HeldRow { after: Some(after) }) = held {
            out.own.extend([&br#","after":"#[..], after].into_iter().flatten());
        }
        if let Some(prior) = change.prior.filter(|_| is_patch) {
            return self.end_as_patch(block, prior, change.post, out);
        }
        for (label, row) in [(&br#","prior":"#[..], change.prior), (br#","post":"#, change.post)] {
            if let Some(row) = row {
                out.own.extend_from_slice(label);
                self.pick(row, |piece| out.push_from(block, piece));
            }
        }
        out.own.push(b'}');
    }

    fn end_as_patch(
        &self,
        block: Option<&Arc<Block>>,
        prior: Row<'_>,
        post: Option<Row<'_>>,
        out: &mut Batch,
    ) {
        out.own.extend_from_slice(br#","key":"#);
        self.key.pick(prior, |piece| out.push_from(block, piece));
        if let Some(post) = post {
            // The two rows of a change have the same columns.
            let changed = post
                .fields()
                .zip(prior.fields())
                .filter(|(new, old)| !std::ptr::eq(*new, *old) && new != old);
            let is_shown = |field: &&[u8]| self.shown.as_ref().is_none_or(|shown| shown.has(field));
            out.own.extend_from_slice(br#","set":"#);
            visit_object(changed.map(|(new, _)| new).filter(is_shown), |piece| {
                out.push_from(block, piece)
            });
        }
        out.own.push(b'}');
    }
}

/// How a connection wants a change written.
#[derive(Clone, Copy)]
pub struct Style<'a> {
    pub number: Option<u32>,
    pub is_patch: bool,
    /// For a screen's row, which is not part of a block.
    pub held: Option<HeldRow<'a>>,
}

#[derive(Clone, Copy)]
pub struct HeldRow<'a> {
    after: Option<&'a [u8]>,
}

/// The `TXN` being written.
#[derive(Default)]
pub struct TxnFrame {
    /// Empty until it has a change.
    frame: Batch,
    /// A part has left, so a last one is due even without a change.
    is_owed: bool,
}

impl TxnFrame {
    pub fn push(
        &mut self,
        (block, part): (&Arc<Block>, &Part),
        shape: &Shape,
        change: &Change<'_>,
        style: Style<'_>,
        out: &mut Outbox,
    ) {
        let frame = &mut self.frame;
        let after = style.held.and_then(|held| held.after).map_or(0, <[u8]>::len);
        let room = MAX_FRAME_BYTES.saturating_sub(frame.len() + after + TXN_PART_END.len());
        if !frame.is_empty() && !shape.fits(change, room) {
            out.push_batch(frame, TXN_PART_END);
            frame.clear();
        }
        // Room for most transactions, in one allocation.
        frame.own.reserve(512);
        frame.own.extend_from_slice(if frame.is_empty() { block.opening(part) } else { b"," });
        shape.push_change(block, change, style, frame);
    }

    pub fn push_delta(
        &mut self,
        part: (&Arc<Block>, &Part),
        (table, shape): (TableOid, &Shape),
        delta: &Delta,
        is_patch: bool,
        out: &mut Outbox,
    ) {
        let mut push = |kind, [prior, post]: [Option<&Arc<Item>>; 2], after| {
            let [prior, post] = [prior, post].map(|item| item.map(|item| item.row.row()));
            let style = Style { number: None, is_patch, held: Some(HeldRow { after }) };
            self.push(part, shape, &Change { kind, table, prior, post }, style, out);
        };
        delta.gone.iter().for_each(|item| push(ChangeKind::Delete, [Some(item), None], None));
        for put in &delta.puts {
            let kind = if put.prior.is_some() { ChangeKind::Update } else { ChangeKind::Insert };
            push(
                kind,
                [put.prior.as_ref(), Some(&put.post)],
                shape.place_of(put).filter(|_| put.has_moved),
            );
        }
    }

    pub fn has_shared_rows(&self) -> bool {
        self.frame.has_shared_rows()
    }

    /// Sends the changes so far, which must be some, without waiting to see whether more follow.
    pub fn send_part(&mut self, out: &mut Outbox) {
        out.push_batch(&self.frame, TXN_PART_END);
        self.frame.clear();
        self.is_owed = true;
    }

    pub fn finish(&mut self, (block, part): (&Block, &Part), out: &mut Outbox) {
        if std::mem::take(&mut self.is_owed) && self.frame.is_empty() {
            self.frame.own.extend_from_slice(block.opening(part));
        }
        if !self.frame.is_empty() {
            out.push_batch(&self.frame, TXN_END);
            self.frame.clear();
        }
    }

    /// Gives up its buffer, unless a transaction is under way.
    pub fn rest(&mut self) {
        if self.frame.is_empty() {
            self.frame = Batch::default();
        }
    }
}

/// Writes `SNAPSHOT` frames that have the effect of the calls made, in their order.
pub struct SnapshotFrames {
    pub subset: SubsetId,
    gone: Vec<u8>,
    rows: Vec<u8>,
    after: Vec<u8>,
    /// A frame is due even if it is empty.
    is_owed: bool,
}

impl SnapshotFrames {
    pub fn new(subset: SubsetId) -> SnapshotFrames {
        let [gone, rows, after] = Default::default();
        SnapshotFrames { subset, gone, rows, after, is_owed: false }
    }

    /// Writes at least one frame, which tells the client that the subset is loading.
    pub fn announced(subset: SubsetId) -> SnapshotFrames {
        SnapshotFrames { is_owed: true, ..SnapshotFrames::new(subset) }
    }

    pub fn put(&mut self, row: &[u8], out: &mut Outbox) {
        if self.gone.len() + self.rows.len() + row.len() > BATCH_BYTES {
            self.flush(out);
        }
        if row.len() > BATCH_BYTES {
            return self.push_frame(row, out);
        }
        push_item(&mut self.rows, row);
    }

    /// For a screen's row.
    pub fn place(&mut self, shape: &Shape, put: &Put, out: &mut Outbox) {
        let (row, after) = (put.post.row.row().to_json(), shape.place_of(put));
        let bytes = self.gone.len() + self.rows.len() + self.after.len();
        if bytes + row.len() + after.map_or(0, <[u8]>::len) > BATCH_BYTES {
            self.flush(out);
        }
        push_item(&mut self.rows, &row);
        after.into_iter().for_each(|after| push_item(&mut self.after, after));
    }

    pub fn remove(&mut self, key: &[u8], out: &mut Outbox) {
        // A client applies `gone` before `rows`.
        if !self.rows.is_empty() || self.gone.len() + key.len() > BATCH_BYTES {
            self.flush(out);
        }
        push_item(&mut self.gone, key);
    }

    pub fn put_or_remove(
        &mut self,
        shape: &Shape,
        row: Row<'_>,
        is_gained: bool,
        out: &mut Outbox,
    ) {
        if is_gained { self.put(&shape.row(row), out) } else { self.remove(&shape.key(row), out) }
    }

    pub fn flush(&mut self, out: &mut Outbox) {
        if std::mem::take(&mut self.is_owed) || !self.gone.is_empty() || !self.rows.is_empty() {
            self.push_frame(&self.rows, out);
            self.gone.clear();
            self.rows.clear();
            self.after.clear();
        }
    }

    fn push_frame(&self, rows: &[u8], out: &mut Outbox) {
        let (opening, subset) =
            (br#"{"type":"SNAPSHOT","payload":{"subset":"#, json_string(&self.subset.0));
        let gone: &[&[u8]] =
            if self.gone.is_empty() { &[] } else { &[br#","gone":["#, &self.gone, b"]"] };
        let after: &[&[u8]] =
            if self.after.is_empty() { &[] } else { &[br#","after":["#, &self.after, b"]"] };
        out.push_text(
            &[&[&opening[..], &subset], gone, after, &[br#","rows":["#, rows, b"]}}"]].concat(),
        );
    }
}

fn push_item(list: &mut Vec<u8>, json: &[u8]) {
    if !list.is_empty() {
        list.push(b',');
    }
    list.extend_from_slice(json);
}
