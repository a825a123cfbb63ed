//! The values by which rows are indexed and looked up.

use super::expr::{Expr, Op};
use super::kind::Kind;
use super::node::{Field, RangeId};
use super::set::Key;
use super::value::{Conversion, Fault, Fuel, Value};
use crate::log::Row;
use crate::postgres::Text;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use std::sync::Arc;

/// Each distinct probe is tried on every change, so their variety is kept small.
const MAX_STEPS: usize = 2;

/// A column, or a simple function of one. An array stands for each of its elements.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    field: Arc<Field>,
    steps: Vec<Conversion>,
}

/// The parts of a key, none of them an array.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct KeyProbes(pub(super) Vec<Probe>);

impl Probe {
    pub fn of(mut expr: &Expr, range: RangeId) -> Option<Probe> {
        let mut steps = Vec::new();
        loop {
            match &expr.op {
                Op::Column(field) if field.range == range => {
                    return Some(Probe { steps, ..Probe::of_column(field) });
                }
                Op::Conversion(Conversion::Cast(_, to)) if !to.modifiers.is_empty() => return None,
                Op::Conversion(step) if steps.len() < MAX_STEPS && !step.can_fault() => {
                    steps.insert(0, step.clone())
                }
                _ => return None,
            }
            expr = &expr.args[0];
        }
    }

    pub(super) fn of_column(field: &Field) -> Probe {
        Probe {
            field: Arc::new(Field { range: RangeId::MAIN, ..field.clone() }),
            steps: Vec::new(),
        }
    }

    /// For a part of a key, where an array is one value.
    pub fn of_scalar(expr: &Expr, range: RangeId) -> Option<Probe> {
        Probe::of(expr, range).filter(|probe| probe.field.kind.element().is_none())
    }

    pub(super) fn field(&self) -> &Field {
        &self.field
    }

    /// Whether an ordinary index on the column finds rows by it.
    pub(super) fn fits_an_index(&self) -> bool {
        let is_text = |kind: &Kind| matches!(kind, Kind::Text | Kind::Varchar);
        let is_relabelling = |step: &Conversion| matches!(step, Conversion::Cast(from, to) if is_text(from) && is_text(&to.kind));
        let kind = &self.field.kind;
        (kind.is_integer() || is_text(kind) || matches!(kind, Kind::Uuid | Kind::Numeric))
            && self.steps.iter().all(is_relabelling)
    }

    /// Visits its value, or an array's elements.
    pub fn read(&self, row: Row<'_>, bytes: &Fuel, visit: impl FnMut(Value)) -> Result<(), Fault> {
        let json = self.field.json(row)?;
        bytes.burn(json.map_or(0, str::len))?;
        self.field.each_value(json, self.steps.iter(), visit)
    }

    /// A condition that holds where it has one of the values.
    pub(super) fn sql<'v>(&self, values: impl Iterator<Item = &'v Value>) -> Option<String> {
        let mut count = 0;
        let (own, array) = self.operands(values.inspect(|_| count += 1))?;
        Some(match self.field.kind.element() {
            Some(_) => format!("{own} && {array}"),
            // Only after `=` does Postgres take an index's further columns to be in order.
            None if count == 1 => format!("{own} = ({array})[1]"),
            None => format!("{own} = any ({array})"),
        })
    }

    /// Itself and an array of the values, as SQL of types that compare.
    pub(super) fn operands<'v>(
        &self,
        values: impl Iterator<Item = &'v Value>,
    ) -> Option<(String, String)> {
        let mut sql = escape_identifier(&self.field.name);
        for step in &self.steps {
            sql = match step {
                Conversion::Cast(from, to) => format!("{sql}::{}::{}", from.sql(), to.sql()),
                Conversion::Lower(folding) => format!(
                    "pg_catalog.lower({sql}::pg_catalog.text collate {})",
                    folding.collation.sql_name()
                ),
                _ => return None,
            };
        }
        let (texts, kinds): (Vec<String>, Vec<Kind>) =
            values.map(Value::sql).collect::<Option<_>>()?;
        let (kind, Text(array)) = (kinds.first()?, Text::array(texts));
        let own = match self.field.kind.element() {
            Some(_) if self.steps.is_empty() => format!("{sql}::{}[]", kind.sql()),
            Some(_) => return None,
            None if *kind == Kind::Text => format!("{sql}::pg_catalog.text"),
            None => sql,
        };
        Some((own, format!("{}::{}[]", escape_literal(&array?), kind.sql())))
    }
}

impl KeyProbes {
    pub(super) fn of(parts: &[Expr], range: RangeId) -> Option<KeyProbes> {
        let probes = parts.iter().map(|part| Probe::of_scalar(part, range));
        probes.collect::<Option<_>>().map(KeyProbes)
    }

    /// `None` if a part is null, so that it equals no key.
    pub fn read(&self, row: Row<'_>) -> Result<Option<Key>, Fault> {
        let (mut key, bytes) = (Vec::with_capacity(self.0.len()), Fuel::new(usize::MAX));
        for probe in &self.0 {
            probe.read(row, &bytes, |value| key.push(value))?;
        }
        Ok((!key.contains(&Value::Null)).then(|| key.into()))
    }

    /// A condition that every row with one of the keys passes.
    pub fn sql<'k>(&self, keys: impl Iterator<Item = &'k Key> + Clone) -> String {
        let values = |index: usize| keys.clone().map(move |key| &key[index]);
        let sql = match self.0.as_slice() {
            [probe] => probe.sql(values(0)),
            probes => {
                let operands =
                    probes.iter().enumerate().map(|(at, probe)| probe.operands(values(at)));
                operands.collect::<Option<(Vec<_>, Vec<_>)>>().map(|(own, arrays)| {
                    let lists = arrays.iter().map(|array| format!("pg_catalog.unnest({array})"));
                    format!("({}) in (select {})", own.join(", "), Vec::from_iter(lists).join(", "))
                })
            }
        };
        sql.unwrap_or_else(|| "true".into())
    }
}
