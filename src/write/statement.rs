//! The SQL of a step. Names come from the catalog and are quoted; values are always parameters,
//! never cast, since a cast to `varchar(n)` would cut them short in silence.

use super::json_size;
use super::step::{Expected, Key, PlannedChange};
use super::target::Target;
use crate::access::View;
use crate::catalog::{CURRENT_VERSION, Column};
use crate::postgres::Text;
use crate::postgres::value::Encoding;
use crate::protocol::{ChangeKind, TxnId};
use postgres_protocol::escape::escape_identifier as quoted;

#[derive(Default)]
pub struct Statement {
    pub sql: String,
    pub parameters: Vec<Text>,
}

impl Statement {
    /// Returns the row's key and version, whether that is as expected, and whether each prior holds.
    pub fn probe(step: &PlannedChange, locks: bool) -> Statement {
        let mut statement = Statement::default();
        let has_version = match &step.expected {
            Expected::Version(version) => {
                format!("\"curTxnId\" is not distinct from {}", statement.bind(version))
            }
            _ => "true".into(),
        };
        let checks = statement.priors_hold(step);
        let (key, row) = (texts(&step.target.table.key), statement.row(&step.target, &step.key));
        let lock = if locks { "for no key update" } else { "" };
        let checks = checks.join(", ");
        statement.with(format!(
            "select {key}, \"curTxnId\"::text, {has_version}, array[{checks}]::boolean[] from {row} {lock}"
        ))
    }

    /// Returns the new row's key, or NULL to a role that may not read it.
    pub fn insert(step: &PlannedChange) -> Statement {
        let mut statement = Statement::default();
        let (names, values) = statement.new_row(step);
        let row = match step.values.is_empty() {
            true => "default values".into(),
            false => format!("{names} values ({values})"),
        };
        let table = &step.target.table;
        let key = if step.target.view.is_some() && step.may_be_read {
            texts(&table.key)
        } else {
            "null::text[]".into()
        };
        statement.with(format!("insert into {} {row} {}", table.sql_name(), returning(step, &key)))
    }

    /// An UPDATE or DELETE, which returns the key of the row that it changed. `probed` is the row's
    /// version if the probe found it.
    pub fn modify(
        step: &PlannedChange,
        id: TxnId,
        probed: Option<&Text>,
        is_checked: bool,
    ) -> Statement {
        let (mut statement, id) = (Statement::default(), Text::of(id));
        let guard = statement.guard(step, &id, probed, is_checked);
        let table = &step.target.table;
        let action = statement.action(step, &id);
        let (matches_key, key) =
            (statement.matches_key(&step.target, &step.key), texts(&table.key));
        statement
            .with(format!("{action} where {matches_key} and {guard} {}", returning(step, &key)))
    }

    /// The step's statement for no row at all, so that only the triggers of whole statements fire.
    pub fn idle(step: &PlannedChange, id: TxnId) -> Statement {
        let mut statement = Statement::default();
        let action = if step.kind == ChangeKind::Insert {
            let (names, values) = statement.new_row(step);
            format!("insert into {} {names} select {values}", step.target.table.sql_name())
        } else {
            statement.action(step, &Text::of(id))
        };
        statement.with(format!("{action} where false"))
    }

    /// Returns, if the row is there, whether [`Statement::modify`] would take it, and its version.
    pub fn exists(
        step: &PlannedChange,
        id: TxnId,
        probed: Option<&Text>,
        is_checked: bool,
    ) -> Statement {
        let mut statement = Statement::default();
        let (guard, row) = (
            statement.guard(step, &Text::of(id), probed, is_checked),
            statement.row(&step.target, &step.key),
        );
        statement.with(format!("select ({guard}) is true, \"curTxnId\"::text from {row}"))
    }

    /// Returns the columns of the view, unless they take more than `most` bytes.
    pub fn current(step: &PlannedChange, view: &View, most: usize) -> Statement {
        let mut statement = Statement::default();
        let row = statement.row(&step.target, &step.key);
        let columns = texts(view.columns().map(|column| &column.name));
        let bytes = json_size::row_bytes(&step.target, view.columns());
        statement.with(format!("select {columns} from {row} and {bytes} <= {most}"))
    }

    /// Returns the short id of the transaction that last wrote the row, with a stamp or without.
    pub fn last_writer(step: &PlannedChange) -> Statement {
        let mut statement = Statement::default();
        let row = statement.row(&step.target, &step.key);
        statement.with(format!("select xmin::text from {row}"))
    }

    /// Returns a count that grows with each row that the transaction writes, or NULL if Postgres does
    /// not count. Under policies, only the table's own rows count: a rule acts even if a policy
    /// withholds the row.
    pub fn rows_written(step: &PlannedChange) -> Statement {
        let (mut statement, table) = (Statement::default(), &step.target.table);
        let mut tables = "relkind = 'r'".to_owned();
        if step.target.has_policies && step.kind != ChangeKind::Insert {
            let parts = table.partitions.iter().map(|partition| partition.oid.0);
            tables =
                format!("oid = any ({})", statement.bind(&Text::array(parts.chain([table.oid.0]))));
        }
        statement.with(format!(
            "select sum(pg_stat_get_xact_tuples_inserted(oid) + pg_stat_get_xact_tuples_updated(oid)
                        + pg_stat_get_xact_tuples_deleted(oid))::bigint
             from pg_class where {tables} and current_setting('track_counts')::boolean"
        ))
    }

    pub fn with(self, sql: String) -> Statement {
        Statement { sql, ..self }
    }

    pub fn bind(&mut self, text: &Text) -> String {
        self.bind_str(text.0.as_deref())
    }

    fn bind_str(&mut self, text: Option<&str>) -> String {
        self.parameters.push(Text(text.map(str::to_owned)));
        format!("${}", self.parameters.len())
    }

    /// The list of columns, if there are any, and the values.
    fn new_row(&mut self, step: &PlannedChange) -> (String, String) {
        if step.values.is_empty() {
            return Default::default();
        }
        let names = Vec::from_iter(step.values.iter().map(|(column, _)| quoted(&column.name)));
        let values = Vec::from_iter(step.values.iter().map(|(_, text)| self.bind_str(text)));
        (format!("({})", names.join(", ")), values.join(", "))
    }

    fn action(&mut self, step: &PlannedChange, id: &Text) -> String {
        let rows = step.target.table.sql_rows();
        match step.kind {
            ChangeKind::Delete => format!("delete from {rows}"),
            _ => format!("update {rows} set {}", self.assignments(step, id)),
        }
    }

    /// A condition for each of the step's priors.
    fn priors_hold(&mut self, step: &PlannedChange) -> Vec<String> {
        let mut written = step.values.iter();
        let holds = step.priors.iter().map(|(column, before)| {
            let is_unchanged = self.equals(column, before);
            match (&step.expected, written.next()) {
                // Two users who set the same value do not disagree.
                (Expected::Columns, Some((_, after))) => {
                    format!(
                        "case when {is_unchanged} then true else {} end",
                        self.equals(column, after)
                    )
                }
                _ if column.encoding == Encoding::Json || column.encoding.is_array_of_json() => {
                    format!("case when {} then true else {is_unchanged} end", is_lossy(column))
                }
                _ => is_unchanged,
            }
        });
        holds.collect()
    }

    fn guard(
        &mut self,
        step: &PlannedChange,
        id: &Text,
        probed: Option<&Text>,
        is_checked: bool,
    ) -> String {
        let is_own = format!("\"curTxnId\" = {}", self.bind(id));
        match (probed, &step.expected) {
            (Some(version), _) => {
                let version = self.bind(version);
                format!(
                    "case when {is_own} then \"prvTxnId\" else \"curTxnId\" end is not distinct from {version}"
                )
            }
            (None, _) if is_checked => is_own,
            // A trigger made this row, or the write moved an older one to this key.
            (None, Expected::Version(version)) => {
                format!(
                    "{is_own} and (\"prvTxnId\" is null or \"prvTxnId\" = {})",
                    self.bind(version)
                )
            }
            (None, Expected::Columns) => {
                [vec![is_own], self.priors_hold(step)].concat().join(" and ")
            }
            (None, Expected::Absent) => is_own,
        }
    }

    pub fn row(&mut self, target: &Target, key: &Key) -> String {
        format!("{} where {}", target.table.sql_rows(), self.matches_key(target, key))
    }

    /// With the key index's own operator, which the search path may lack. Each CASE only settles a
    /// type, for domains and composites; Postgres folds them away and uses the index.
    pub fn matches_key(&mut self, target: &Target, key: &Key) -> String {
        let parts = target.table.key.iter().zip(&target.key_operators).zip(key);
        let terms = parts.map(|((name, operator), text)| {
            let (column, value) = (quoted(name), self.bind(text));
            let value = format!("case when true then {value} else {column} end");
            match operator {
                Some(equals) => format!("case when true then {column} end {equals} {value}"),
                // Arrays compare by their elements' own equality, without naming it.
                None => format!("array[{column}] = array[{value}]"),
            }
        });
        terms.collect::<Vec<_>>().join(" and ")
    }

    fn assignments(&mut self, step: &PlannedChange, id: &Text) -> String {
        if step.values.is_empty() {
            return match step.target.touchable.as_deref().unwrap_or(CURRENT_VERSION) {
                // The stamp would set it anyway, but earlier triggers may skip a row that looks unchanged.
                CURRENT_VERSION => format!("\"curTxnId\" = {}", self.bind(id)),
                other => format!("{0} = {0}", quoted(other)),
            };
        }
        let values = step.values.iter();
        let list = values
            .map(|(column, text)| format!("{} = {}", quoted(&column.name), self.bind_str(text)));
        list.collect::<Vec<_>>().join(", ")
    }

    fn equals(&mut self, column: &Column, text: Option<&str>) -> String {
        let name = quoted(&column.name);
        let value = match (&column.encoding, text) {
            // The protocol has one null for both.
            (Encoding::Json, None) => {
                return format!("coalesce(btrim({name}::text, E' \\t\\n\\r'), 'null') = 'null'");
            }
            (_, None) => return format!("num_nulls({name}) = 1"),
            (_, text) => self.bind_str(text),
        };
        match &column.encoding {
            // By text first: some json is not valid jsonb. `concat` keeps that cast from running early.
            Encoding::Json => format!(
                "case when translate({name}::text, E'\\n\\r', '  ') = {value} then true
                 else {name}::jsonb is not distinct from concat({value})::jsonb end"
            ),
            // Not every type has `=`. The coalesce gives the parameter the column's type.
            Encoding::Text => format!(
                "num_nulls({name}) = 0 and concat({name}) = concat(coalesce({value}, {name}))"
            ),
            encoding if encoding.is_array_of_json() => format!(
                "case when concat({name}) = concat(coalesce({value}, {name})) then true
                 else to_jsonb({name}) is not distinct from to_jsonb(coalesce({value}, {name})) end"
            ),
            // JavaScript sends -0 back as 0.
            Encoding::Array { element, .. } if **element == Encoding::Number => {
                let unsigned = |text| format!("regexp_replace({text}, '-0(?=[,}}])', '0', 'g')");
                format!(
                    "{} = {}",
                    unsigned(format!("ltrim(concat({name}), '[]:=-0123456789')")),
                    unsigned(format!("concat(coalesce({value}, {name}))"))
                )
            }
            // As for text, but without bounds such as `[0:1]=`, which clients never see.
            Encoding::Array { .. } => format!(
                "ltrim(concat({name}), '[]:=-0123456789') = concat(coalesce({value}, {name}))"
            ),
            _ => format!("{name} is not distinct from {value}"),
        }
    }
}

/// Whether the column's JSON has a number that a client rounds, or an escape that jsonb refuses.
fn is_lossy(column: &Column) -> String {
    const STRING: &str = r#"E'"([^"\\\\]|\\\\.)*"'"#;
    const LONG_NUMBER: &str = "'[0-9.]{17}|[0-9]{16}|[0-9][eE][-+]?[0-9]{3}'";
    let text = match column.encoding {
        Encoding::Json => format!("{}::text", quoted(&column.name)),
        _ => format!("to_json({})::text", quoted(&column.name)),
    };
    format!(
        "strpos({text}, chr(92) || 'u0000') > 0
         or ({text} ~ {LONG_NUMBER} and regexp_replace({text}, {STRING}, '', 'g') ~ {LONG_NUMBER})"
    )
}

fn returning(step: &PlannedChange, key: &str) -> String {
    if step.returns { format!("returning {key}") } else { String::new() }
}

/// `concat` prints a value as the stream does, which `::text` does not.
fn texts<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let text = |name: &String| {
        format!("case when num_nulls({0}) = 0 then concat({0}) collate \"C\" end", quoted(name))
    };
    format!("array[{}]", names.into_iter().map(text).collect::<Vec<_>>().join(", "))
}
