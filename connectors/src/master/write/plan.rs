//! Checks a change against its table, and says what it writes and what it expects. No I/O.

use crate::master::catalog::Catalog;
use crate::master::column::Form;
use crate::master::literal::Literal;
use crate::master::table::{Row, Table};
use crate::mysql::connection::quoted;
use pgwake_protocol::{self as protocol, ChangeRequest, Check, Code, ProtocolError, RequestKind};
use std::collections::BTreeMap;
use std::rc::Rc;

/// JSON, by the places of the columns.
type Values<'a> = BTreeMap<usize, &'a str>;

pub struct Step<'a> {
    pub table: Rc<Table>,
    pub kind: RequestKind,
    /// The condition that finds its row. An insert may have none.
    pub target: Option<String>,
    /// What it writes, as SQL.
    pub assignments: BTreeMap<usize, String>,
    /// What an insert gives, or an update leaves, in each column of the key.
    pub key: BTreeMap<usize, Literal>,
    /// For each column that is compared, the values that it may have.
    expected: Vec<(usize, Vec<&'a str>)>,
    /// The columns by which an upsert finds its row.
    pub matched: Vec<usize>,
}

fn invalid(message: impl Into<String>) -> ProtocolError {
    Code::Invalid.because(message)
}

fn values<'a>(table: &Table, row: &'a Option<protocol::Row>) -> Result<Values<'a>, ProtocolError> {
    let fields =
        row.iter().flatten().filter(|(name, _)| !["curTxnId", "prvTxnId"].contains(&name.as_str()));
    fields.map(|(name, json)| Ok((table.require(name)?, json.get()))).collect()
}

fn parse(table: &Table, place: usize, json: &str) -> Result<Literal, ProtocolError> {
    let column = &table.columns[place];
    column.parse(json).map_err(|error| {
        invalid(format!("column \"{}\" cannot take this value: {error}", column.name))
    })
}

fn condition(table: &Table, values: &BTreeMap<usize, Literal>) -> String {
    Vec::from_iter(values.iter().map(|(place, value)| table.equals(*place, value))).join(" AND ")
}

fn literals(
    table: &Table,
    places: &[usize],
    values: &Values<'_>,
) -> Result<BTreeMap<usize, Literal>, ProtocolError> {
    let given = places.iter().filter_map(|place| Some((*place, *values.get(place)?)));
    given.map(|(place, json)| Ok((place, parse(table, place, json)?))).collect()
}

impl<'a> Step<'a> {
    pub fn of(catalog: &Catalog, change: &'a ChangeRequest) -> Result<Step<'a>, ProtocolError> {
        use RequestKind::*;
        let lacking =
            |what: &str| Err(Code::Unsupported.because(format!("a MySQL master has no {what}")));
        if change.kind == Call || change.function.is_some() || change.args.is_some() {
            return lacking("CALL");
        } else if change.condition.is_some() || change.params.is_some() {
            return lacking("change by `where`");
        }
        let table = catalog.served(&change.table)?;
        if !table.is_writable {
            return Err(Code::Forbidden
                .because(format!("table \"{}\" is not named with --writable", change.table)));
        }
        let is_new = matches!(change.kind, Insert | Upsert);
        for (field, is_wrong) in [
            ("post", change.post.is_some() == (change.kind == Delete) && change.add.is_none()),
            ("prior", change.prior.is_some() && is_new),
            (
                "check",
                change.check.is_some()
                    && (is_new || (change.kind, change.check) == (Delete, Some(Check::Columns))),
            ),
            ("add", change.add.is_some() && change.kind != Update),
            ("onConflict", change.on_conflict.is_some() && change.kind != Upsert),
        ] {
            if is_wrong {
                return Err(invalid(format!(
                    "`{field}` is missing, or does not go with this type of change"
                )));
            }
        }
        let (prior, post) = (values(&table, &change.prior)?, values(&table, &change.post)?);
        let (target, assignments, key, expected, matched) = Default::default();
        let mut step =
            Step { table, kind: change.kind, target, assignments, key, expected, matched };
        match is_new {
            true => step.plan_insert(&post, change.on_conflict.as_deref())?,
            false => step.plan_change(&prior, &post, change)?,
        }
        Ok(step)
    }

    fn assign(&mut self, place: usize, json: &str) -> Result<(), ProtocolError> {
        self.assignments.insert(place, parse(&self.table, place, json)?.to_string());
        Ok(())
    }

    fn plan_insert(
        &mut self,
        post: &Values<'_>,
        on_conflict: Option<&[String]>,
    ) -> Result<(), ProtocolError> {
        let table = self.table.clone();
        for (place, json) in post.iter().filter(|(place, _)| !table.columns[**place].is_generated())
        {
            self.assign(*place, json)?;
        }
        self.key = literals(&table, &table.key, post)?;
        self.key
            .retain(|place, value| *value != Literal::Null || !table.columns[*place].is_counted());
        self.matched = match on_conflict {
            Some(names) => {
                names.iter().map(|name| table.require(name)).collect::<Result<_, _>>()?
            }
            None => table.key.clone(),
        };
        let matched = literals(&table, &self.matched, post)?;
        let is_whole =
            !matched.is_empty() && self.matched.iter().all(|place| matched.contains_key(place));
        if on_conflict.is_some() && !is_whole {
            return Err(invalid("`onConflict` must name columns that `post` has"));
        }
        self.target = is_whole.then(|| condition(&table, &matched));
        Ok(())
    }

    fn plan_change(
        &mut self,
        prior: &Values<'a>,
        post: &Values<'a>,
        change: &ChangeRequest,
    ) -> Result<(), ProtocolError> {
        let table = self.table.clone();
        let name = |place: &usize| &table.columns[*place].name;
        let old_key = |place: &usize| prior.get(place).or(post.get(place)).copied();
        if let Some(place) = table.key.iter().find(|place| old_key(place).is_none()) {
            return Err(invalid(format!("the change lacks the key's column \"{}\"", name(place))));
        }
        self.key = literals(
            &table,
            &table.key,
            &table.key.iter().filter_map(|place| Some((*place, old_key(place)?))).collect(),
        )?;
        self.target = Some(condition(&table, &self.key));
        let check = change.check.unwrap_or(if self.kind == RequestKind::Update {
            Check::Columns
        } else {
            Check::Values
        });
        for (place, json) in post {
            let (column, is_key) = (&table.columns[*place], table.key.contains(place));
            let old = if is_key { old_key(place) } else { prior.get(place).copied() };
            match old {
                // JSON counts as the same even where a long number differs.
                Some(old)
                    if old == *json || (column.form != Form::Json && column.is_same(old, json)) =>
                {
                    continue;
                }
                _ if column.is_generated() => {
                    return Err(invalid(format!("column \"{}\" is generated", name(place))));
                }
                Some(old) if check == Check::Columns => {
                    self.expected.push((*place, vec![old, json]))
                }
                None if check == Check::Columns => {
                    let message = format!(
                        "`prior` lacks column \"{}\", by which the update is checked; or set \"check\": \"none\"",
                        name(place)
                    );
                    return Err(invalid(message));
                }
                _ => {}
            }
            self.assign(*place, json)?;
            if is_key {
                self.key.insert(*place, parse(&table, *place, json)?);
            }
        }
        if check == Check::Values {
            let compared = prior.iter().filter(|(place, _)| {
                !table.key.contains(place) || self.assignments.contains_key(place)
            });
            self.expected = compared.map(|(place, json)| (*place, vec![*json])).collect();
        }
        for (place, json) in values(&table, &change.add)? {
            let column = &table.columns[place];
            let is_number = matches!(
                column.form,
                Form::Integer { .. } | Form::Decimal { .. } | Form::Float | Form::Double
            );
            if !is_number
                || json == "null"
                || table.key.contains(&place)
                || self.assignments.contains_key(&place)
            {
                return Err(invalid(format!(
                    "cannot add to column \"{}\", which must be a number that is not in the key or in `post`",
                    column.name
                )));
            }
            self.assignments.insert(
                place,
                format!("coalesce({}, 0) + {}", quoted(&column.name), parse(&table, place, json)?),
            );
        }
        Ok(())
    }

    /// The first column that is not as expected. `rows` are the row as it is, and as it was before the write.
    pub fn mismatch(&self, rows: &[&Row]) -> Option<&str> {
        let holds = |(place, values): &(usize, Vec<&str>)| {
            rows.iter().any(|row| {
                values.iter().any(|json| self.table.columns[*place].is_same(&row[*place], json))
            })
        };
        self.expected
            .iter()
            .find(|expected| !holds(expected))
            .map(|(place, _)| &*self.table.columns[*place].name)
    }

    /// The condition that finds the row as an insert or an update leaves it.
    pub fn result(&self) -> Result<String, ProtocolError> {
        let term = |place: &usize| {
            let (column, name) =
                (&self.table.columns[*place], quoted(&self.table.columns[*place].name));
            match self.key.get(place) {
                Some(value) => Ok(self.table.equals(*place, value)),
                _ if column.is_counted() => Ok(format!("{name} = nullif(last_insert_id(), 0)")),
                _ if column.has_a_constant_default() => Ok(format!("{name} = DEFAULT({name})")),
                _ => Err(invalid(format!(
                    "the row needs a value for \"{}\", since MySQL tells only an AUTO_INCREMENT key",
                    column.name
                ))),
            }
        };
        Ok(self.table.key.iter().map(term).collect::<Result<Vec<_>, _>>()?.join(" AND "))
    }
}
