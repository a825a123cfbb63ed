//! Compares values as Postgres orders them. Where only Postgres can, as with text in a language's
//! order, a [`Comparer`] notes the values. The caller has those ranked, and does its work again.

use super::plan::Columns;
use crate::catalog::{Collation, Column, Table};
use crate::digest::identity_of;
use crate::filter::{Fault, Field, Kind, Value};
use crate::log::Row;
use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct Term {
    pub field: Field,
    pub is_descending: bool,
    pub has_nulls_first: bool,
    /// If the subset names one.
    pub collation: Option<Collation>,
    /// The column whose type it has.
    pub source: (Arc<Table>, Arc<Column>),
    /// `None` if its values compare in memory. Otherwise the same for terms that rank values alike.
    pub(super) ranking: Option<u128>,
}

#[derive(Default)]
pub struct Comparer {
    rankings: RefCell<HashMap<u128, Ranking>>,
    /// Comparisons that were only guessed.
    guesses: Cell<usize>,
}

struct Ranking {
    term: Term,
    /// By each value's JSON.
    ranks: HashMap<String, Option<i64>>,
}

impl Hash for Term {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.field, self.is_descending, self.has_nulls_first, &self.collation).hash(hasher);
    }
}

impl Term {
    /// Ascending.
    pub(super) fn new(
        own: Columns<'_>,
        field: Field,
        source: Arc<Column>,
        collation: Option<Collation>,
    ) -> Term {
        let by_bytes =
            collation.as_ref().or(field.collation.as_ref()).is_some_and(|it| it.orders_by_bytes)
                && ["UTF8", "LATIN1", "SQL_ASCII"].contains(&own.catalog.library.encoding.as_str());
        let is_known = match &field.kind {
            Kind::Text | Kind::Varchar | Kind::Name => by_bytes,
            Kind::Char => false,
            kind => kind.is_readable() && !field.has_parts(),
        };
        let ranking = (!is_known).then(|| identity_of(&(own.table.oid, &source.name, &collation)));
        let source = (own.table.clone(), source);
        Term { field, is_descending: false, has_nulls_first: false, collation, source, ranking }
    }

    /// Whether it is text that a language orders.
    pub fn is_collated(&self) -> bool {
        self.ranking.is_some() && self.field.collation.is_some()
    }

    /// Empty unless it is an enum.
    pub fn labels(&self) -> Vec<String> {
        let Kind::Enum(enumeration) = &self.field.kind else { return Vec::new() };
        enumeration.labels.iter().map(|label| label.to_string()).collect()
    }

    pub(super) fn read(&self, row: Row<'_>) -> Result<Value, Fault> {
        self.field.json(row)?.map_or(Ok(Value::Null), |json| self.parse(json))
    }

    pub(super) fn parse(&self, json: &str) -> Result<Value, Fault> {
        if self.ranking.is_some() {
            return Ok(Value::Json(json.into()));
        }
        match (self.field.parse(Some(json))?, &self.field.kind) {
            (Value::Text(label), Kind::Enum(enumeration)) => {
                let place = enumeration.labels.iter().position(|own| *own == label);
                Ok(Value::Int(place.ok_or(Fault)? as i64))
            }
            (value, _) => Ok(value),
        }
    }
}

impl Comparer {
    pub(super) fn rows(&self, order: &[Term], left: &[Value], right: &[Value]) -> Ordering {
        if order.is_empty() {
            return left.cmp(right);
        }
        let mut orderings =
            order.iter().zip(left).zip(right).map(|((term, a), b)| self.values(term, a, b));
        orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }

    pub(super) fn values(&self, term: &Term, left: &Value, right: &Value) -> Ordering {
        let ascending = match (left, right) {
            _ if left.is_null() || right.is_null() => {
                let nulls_last = left.is_null().cmp(&right.is_null());
                return if term.has_nulls_first { nulls_last.reverse() } else { nulls_last };
            }
            (Value::Json(left), Value::Json(right)) if left != right => {
                match [left, right].map(|json| self.rank(term, json)) {
                    [Some(left), Some(right)] => left.cmp(&right),
                    // Even a guess must be a total order, for sorting.
                    [own, other] => {
                        self.guesses.update(|guesses| guesses + 1);
                        (own, left).cmp(&(other, right))
                    }
                }
            }
            _ => left.cmp(right),
        };
        if term.is_descending { ascending.reverse() } else { ascending }
    }

    pub(super) fn guesses(&self) -> usize {
        self.guesses.get()
    }

    /// Has these ranked along with those that were compared, which saves asking again for each.
    pub(super) fn foresee(&self, order: &[Term], values: &[Value]) {
        for (term, value) in order.iter().zip(values) {
            let is_asked = |ranking| self.rankings.borrow().contains_key(&ranking);
            if let Value::Json(json) = value
                && term.ranking.is_some_and(is_asked)
            {
                self.rank(term, json);
            }
        }
    }

    /// What must be ranked before the work is done again, as JSON. Nothing if its result stands.
    pub fn take_questions(&mut self) -> Vec<(Term, Vec<String>)> {
        let has_guessed = self.guesses.take() > 0;
        let rankings = self.rankings.get_mut().values();
        let open = rankings.filter(|it| has_guessed && it.ranks.values().any(Option::is_none));
        open.map(|it| (it.term.clone(), it.ranks.keys().cloned().collect())).collect()
    }

    pub fn answer(&mut self, term: Term, ranks: impl Iterator<Item = (String, i64)>) {
        let ranks = ranks.map(|(json, rank)| (json, Some(rank))).collect();
        self.rankings.get_mut().insert(term.ranking.unwrap_or(0), Ranking { term, ranks });
    }

    fn rank(&self, term: &Term, json: &str) -> Option<i64> {
        let mut rankings = self.rankings.borrow_mut();
        let new = || Ranking { term: term.clone(), ranks: HashMap::new() };
        let ranks = &mut rankings.entry(term.ranking?).or_insert_with(new).ranks;
        ranks.get(json).copied().unwrap_or_else(|| *ranks.entry(json.into()).or_default())
    }
}
