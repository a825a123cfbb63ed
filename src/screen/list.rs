//! The rows of one parent, or of a subset without one, in order from the first up to a frontier.

use super::order::Comparer;
use super::plan::Plan;
use crate::filter::{Fault, Value};
use crate::log::{Row, RowBuf};
use foldhash::HashMap;
use std::sync::Arc;

/// What holding a row takes besides its text.
pub const ITEM_BYTES: usize = 192;
/// Of the rows behind a window, so that large ones do not use up a connection's room.
pub const MAX_SPARE_BYTES: usize = 4 << 20;
/// The steps of a binary search that one ranking by Postgres serves. Each doubles its values.
const STEPS_FORESEEN: u32 = 7;

pub struct Item {
    pub row: RowBuf,
    /// As a JSON object.
    pub key: Box<[u8]>,
    pub(super) place: Box<[Value]>,
}

#[derive(Default, Clone)]
pub struct List {
    pub items: Vec<Arc<Item>>,
    /// It has every row up to this one, which may since have gone. `None` if it has them all.
    pub frontier: Option<Arc<Item>>,
    pub bytes: usize,
}

impl Item {
    pub fn new(plan: &Plan, row: RowBuf) -> Result<Arc<Item>, Fault> {
        let (key, place) = (Item::key_of(plan, row.row())?, Item::place_of(plan, row.row())?);
        Ok(Arc::new(Item { row, key, place }))
    }

    pub(super) fn key_of(plan: &Plan, row: Row<'_>) -> Result<Box<[u8]>, Fault> {
        Ok(plan.key_in(row).ok_or(Fault)?.row().to_json().into())
    }

    pub(super) fn place_of(plan: &Plan, row: Row<'_>) -> Result<Box<[Value]>, Fault> {
        if plan.order.is_empty() {
            // Any order will do that needs no Postgres.
            let text = |field: &crate::filter::Field| {
                Ok(Value::Text(field.json(row)?.unwrap_or_default().into()))
            };
            return plan.key.iter().map(text).collect();
        }
        plan.order.iter().map(|term| term.read(row)).collect()
    }

    pub fn memory(&self) -> usize {
        let texts = self.place.iter().map(Value::text_len).sum::<usize>();
        ITEM_BYTES + self.row.row().json_bytes() + self.key.len() + texts
    }
}

impl List {
    /// They are in order.
    pub fn of(items: Vec<Arc<Item>>, is_whole: bool) -> List {
        let bytes = items.iter().map(|item| item.memory()).sum();
        List { frontier: items.last().filter(|_| !is_whole).cloned(), items, bytes }
    }

    pub fn visible(&self, plan: &Plan) -> &[Arc<Item>] {
        &self.items[plan.window(self.items.len())]
    }

    /// Whether rows beyond its frontier belong in the window.
    pub fn is_short(&self, plan: &Plan) -> bool {
        self.frontier.is_some() && plan.end().is_none_or(|end| self.items.len() < end)
    }

    /// The rows may be anywhere in the order, also beyond the frontier.
    pub fn with(
        &self,
        plan: &Plan,
        [removed, added]: [&[Arc<Item>]; 2],
        comparer: &Comparer,
    ) -> List {
        let compare = |a: &Item, b: &Item| comparer.rows(&plan.order, &a.place, &b.place);
        // Each with the row that takes its very place, if one does.
        let mut successors =
            HashMap::from_iter(removed.iter().map(|item| (&*item.key, (item, None))));
        let mut arrivals = Vec::new();
        for item in added {
            match successors.get_mut(&*item.key).filter(|(prior, _)| prior.place == item.place) {
                Some((_, successor)) => *successor = Some(item),
                None => arrivals.push(item),
            }
        }

        arrivals.retain(|item| {
            let before = comparer.guesses();
            let is_within = self.frontier.as_ref().is_none_or(|last| compare(item, last).is_le());
            is_within || comparer.guesses() > before
        });
        let mut bytes = self.bytes + arrivals.iter().map(|item| item.memory()).sum::<usize>();
        let kept = self.items.iter().filter_map(|item| {
            let Some((_, successor)) = successors.get(&*item.key) else { return Some(item) };
            bytes = bytes + successor.map_or(0, |successor| successor.memory()) - item.memory();
            *successor
        });
        let kept = Vec::from_iter(kept);

        arrivals.sort_by(|a, b| compare(a, b));
        let (mut items, mut taken) = (Vec::with_capacity(kept.len() + arrivals.len()), 0);
        for item in arrivals {
            let place = place_among(&kept, item, plan, comparer).max(taken);
            items.extend(kept[taken..place].iter().chain([&item]).map(|it| Arc::clone(it)));
            taken = place;
        }
        items.extend(kept[taken..].iter().map(|it| Arc::clone(it)));
        List { items, frontier: self.frontier.clone(), bytes }
    }

    /// Lets go of rows far behind the window.
    pub fn trim(&mut self, plan: &Plan) {
        let Some(needed) = plan.needed_rows() else { return };
        let mut bytes = 0;
        let spares = self.items.iter().skip(needed).take(2 * plan.spare_rows());
        let spares = spares.take_while(|item| {
            bytes += item.memory();
            bytes <= MAX_SPARE_BYTES
        });
        let most = needed + spares.count();
        if self.items.len() > most {
            self.bytes -= self.items.drain(most..).map(|item| item.memory()).sum::<usize>();
            self.frontier = self.items.last().cloned();
        }
    }
}

/// Where it has to guess, it has the rows ranked that the search may come to next.
fn place_among(sorted: &[&Arc<Item>], item: &Item, plan: &Plan, comparer: &Comparer) -> usize {
    fn foresee(sorted: &[&Arc<Item>], steps: u32, plan: &Plan, comparer: &Comparer) {
        if let Some(middle) = sorted.get(sorted.len() / 2).filter(|_| steps > 0) {
            comparer.foresee(&plan.order, &middle.place);
            foresee(&sorted[..sorted.len() / 2], steps - 1, plan, comparer);
            foresee(&sorted[sorted.len() / 2 + 1..], steps - 1, plan, comparer);
        }
    }
    let (mut start, mut end, guesses) = (0, sorted.len(), comparer.guesses());
    while start < end {
        let middle = start + (end - start) / 2;
        let is_later = comparer.rows(&plan.order, &sorted[middle].place, &item.place).is_lt();
        if comparer.guesses() > guesses {
            foresee(&sorted[start..end], STEPS_FORESEEN, plan, comparer);
            break;
        }
        (start, end) = if is_later { (middle + 1, end) } else { (start, middle) };
    }
    start
}
