//! The totals of one group, and how they follow the rows that come and go.

use super::aggregate::{Call, Function, Method, Totals};
use super::link::{Spelling, spelling_of};
use super::numeric::average;
use super::order::{Comparer, Term};
use crate::filter::Fault;
use crate::log::RowBuf;
use bigdecimal::BigDecimal;
use std::collections::BTreeMap;

#[derive(Clone)]
pub struct Group {
    /// How many rows have each. The first stands for the group.
    pub spellings: BTreeMap<Spelling, i64>,
    /// One for each call.
    pub accumulators: Vec<Accumulator>,
}

#[derive(Default, Clone)]
pub struct Accumulator {
    /// Of the values that are not null.
    pub count: i64,
    /// As JSON. For an average of exact numbers, their sum.
    pub value: Option<String>,
    /// How many values have each number of decimals.
    pub scales: BTreeMap<i64, i64>,
}

/// How many more there are of each value's JSON.
type Values<'a> = BTreeMap<&'a str, i64>;

fn count_in<K: Ord + Clone>(counts: &mut BTreeMap<K, i64>, key: K, more: i64) {
    let count = counts.entry(key.clone()).or_default();
    *count += more;
    if *count == 0 {
        counts.remove(&key);
    }
}

fn decimal(json: &str) -> Option<BigDecimal> {
    json.trim_matches('"').parse().ok()
}

impl Group {
    pub fn empty(totals: &Totals) -> Group {
        Group {
            spellings: BTreeMap::new(),
            accumulators: vec![Accumulator::default(); totals.calls.len()],
        }
    }

    /// `None` if only Postgres can tell.
    pub fn with(
        &self,
        totals: &Totals,
        rows: &[(&RowBuf, i64)],
        comparer: &Comparer,
    ) -> Result<Option<Group>, Fault> {
        let mut group = self.clone();
        for (row, sign) in rows {
            count_in(&mut group.spellings, spelling_of(&totals.key, row.row())?, *sign);
        }
        for (call, accumulator) in totals.calls.iter().zip(&mut group.accumulators) {
            let mut values = Values::new();
            for (row, sign) in rows {
                let json =
                    call.argument.as_ref().map_or(Ok(Some("")), |it| it.field.json(row.row()))?;
                json.into_iter().for_each(|json| count_in(&mut values, json, *sign));
            }
            if !values.is_empty() && !accumulator.take(call, &values, comparer)? {
                return Ok(None);
            }
        }
        Ok(Some(group))
    }

    /// `None` if it has no rows, and is not the one group that there always is.
    pub fn row(&self, totals: &Totals) -> Option<RowBuf> {
        let spelling =
            if totals.key.is_empty() { &[][..] } else { self.spellings.keys().next()? };
        let results = totals.calls.iter().zip(&self.accumulators);
        let results = Vec::from_iter(results.map(|(call, accumulator)| accumulator.result(call)));
        let fields = totals.key.iter().chain(totals.calls.iter().map(|call| &call.output));
        let values =
            spelling.iter().chain(&results).map(|json| json.as_ref().map(String::as_bytes));
        Some(RowBuf::of(fields.map(|field| field.label.as_slice()).zip(values)))
    }
}

impl Accumulator {
    /// Returns false if only Postgres can tell the result.
    fn take(
        &mut self,
        call: &Call,
        values: &Values<'_>,
        comparer: &Comparer,
    ) -> Result<bool, Fault> {
        let mut values = values.clone();
        let removed: i64 = values.values().filter(|count| **count < 0).sum();
        if self.count + removed == 0 {
            *self = Accumulator::default();
            values.retain(|_, count| *count > 0);
        }
        self.count += values.values().sum::<i64>();
        Ok(match (call.method, &call.argument) {
            _ if self.count == 0 => true,
            (Method::Sum { counts_scales }, _) => self.add(&values, counts_scales).is_some(),
            (Method::Extreme { .. }, Some(term)) => {
                self.compete(call.function, term, &values, comparer)?
            }
            (method, _) => method == Method::Count,
        })
    }

    /// Fails where NaN or an infinity has a part.
    fn add(&mut self, values: &Values<'_>, counts_scales: bool) -> Option<()> {
        let mut sum = self.value.as_deref().map_or(Some(BigDecimal::default()), decimal)?;
        let mut scale = sum.fractional_digit_count();
        for (json, count) in values {
            let value = decimal(json)?;
            scale = scale.max(value.fractional_digit_count());
            if counts_scales {
                count_in(&mut self.scales, value.fractional_digit_count(), *count);
            }
            sum += value * BigDecimal::from(*count);
        }
        let scale = self.scales.keys().next_back().copied().unwrap_or(scale);
        self.value = Some(format!("\"{}\"", sum.with_scale(scale).to_plain_string()));
        Some(())
    }

    fn compete(
        &mut self,
        function: Function,
        term: &Term,
        values: &Values<'_>,
        comparer: &Comparer,
    ) -> Result<bool, Fault> {
        let has_left = |json: &str| values.get(json).is_some_and(|count| *count < 0);
        let added = values.iter().filter(|(_, count)| **count > 0).map(|(json, _)| *json);
        let candidates = self.value.as_deref().into_iter().chain(added);
        let candidates = candidates.map(|json| Ok((json, term.parse(json)?)));
        let best =
            candidates.collect::<Result<Vec<_>, Fault>>()?.into_iter().min_by(|(_, a), (_, b)| {
                let ascending = comparer.values(term, a, b);
                if function == Function::Max { ascending.reverse() } else { ascending }
            });
        self.value = best.map(|(json, _)| json.to_owned());
        Ok(self.value.as_deref().is_some_and(|json| !has_left(json)))
    }

    fn result(&self, call: &Call) -> Option<String> {
        match (call.function, call.method, self.value.as_deref()) {
            (Function::Count, ..) => Some(format!("\"{}\"", self.count)),
            (Function::Avg, Method::Sum { .. }, Some(sum)) if let Some(sum) = decimal(sum) => {
                Some(format!("\"{}\"", average(&sum, self.count).to_plain_string()))
            }
            _ => self.value.clone(),
        }
    }
}
