//! What a name can mean at one place in a condition.

use super::Binder;
use crate::catalog::{SchemaObjects, Table};
use crate::filter::Texts;
use crate::filter::kind::Kind;
use crate::filter::node::{Field, Form, Node, RangeId};
use crate::filter::plpgsql::Conflict;
use crate::protocol::{Code, ProtocolError};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// Looking for a name in this many entries of `FROM` costs as much as a node.
const ITEMS_PER_NODE: usize = 16;

/// What holds throughout one policy, one routine's body or one `where`.
#[derive(Clone)]
pub struct Context<'a> {
    /// `current_user`.
    pub role: &'a str,
    /// The setting, as routines called from here inherit it.
    pub search_path: &'a str,
    /// Postgres printed this text, with a schema on every name that is not its own.
    pub is_parsed: bool,
    pub arguments: Arguments<'a>,
}

#[derive(Clone, Copy)]
pub enum Arguments<'a> {
    None,
    Client(&'a Texts),
    Routine { name: &'a str, values: &'a [(Option<String>, Node)], conflict: Conflict },
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub context: &'a Context<'a>,
    items: &'a [Item],
    outer: Option<&'a Scope<'a>>,
}

/// An entry of `FROM`.
#[derive(Clone)]
pub struct Item {
    pub alias: String,
    columns: Columns,
    /// Columns that `USING` merged into an earlier item's.
    pub merged: Arc<HashSet<String>>,
    /// It stands for the missing side of an outer join.
    pub is_null: bool,
    /// Its only column also goes by its alias.
    pub is_function: bool,
    /// Its columns may not be in Postgres's places.
    pub is_unordered: bool,
}

#[derive(Clone)]
enum Columns {
    /// With the role whose column grants count.
    Table(Arc<Table>, RangeId, Option<String>),
    /// With the first position of each name.
    Derived(Arc<[(String, Node)]>, Arc<HashMap<String, usize>>),
}

impl<'a> Context<'a> {
    pub fn new(library: &'a SchemaObjects, role: &'a str) -> Context<'a> {
        let search_path = &library.search_path;
        Context { role, search_path, is_parsed: false, arguments: Arguments::None }
    }

    pub fn is_clients(&self) -> bool {
        matches!(self.arguments, Arguments::Client(_))
    }
}

impl<'a> Scope<'a> {
    pub fn new(context: &'a Context<'a>) -> Scope<'a> {
        Scope { context, items: &[], outer: None }
    }

    pub fn with(&'a self, items: &'a [Item]) -> Scope<'a> {
        Scope { context: self.context, items, outer: Some(self) }
    }

    fn levels(&self) -> impl Iterator<Item = &'a [Item]> {
        std::iter::successors(Some(*self), |scope| scope.outer.copied()).map(|scope| scope.items)
    }
}

impl Item {
    pub fn table(table: &Arc<Table>, range: RangeId, role: &str) -> Item {
        Item::new(&table.relation, Columns::Table(table.clone(), range, Some(role.into())))
    }

    pub fn table_unchecked(table: &Arc<Table>, range: RangeId) -> Item {
        Item::new(&table.relation, Columns::Table(table.clone(), range, None))
    }

    pub fn derived(alias: &str, columns: Vec<(String, Node)>) -> Item {
        let positions = columns.iter().enumerate().rev();
        let positions = positions.map(|(position, (name, _))| (name.clone(), position)).collect();
        Item::new(alias, Columns::Derived(columns.into(), Arc::new(positions)))
    }

    fn new(alias: &str, columns: Columns) -> Item {
        let is_unordered = matches!(columns, Columns::Table(..));
        Item {
            alias: alias.into(),
            is_unordered,
            columns,
            merged: Arc::default(),
            is_null: false,
            is_function: false,
        }
    }

    pub fn names(&self) -> Vec<&str> {
        match &self.columns {
            Columns::Table(table, ..) => {
                table.columns.iter().map(|column| column.name.as_str()).collect()
            }
            Columns::Derived(columns, _) => columns.iter().map(|(name, _)| name.as_str()).collect(),
        }
    }

    /// `written` is how the condition names the column.
    pub fn require_readable(&self, column: &str, written: &str) -> Result<(), ProtocolError> {
        match &self.columns {
            Columns::Table(table, _, Some(role))
                if !table.grants.get(role).is_some_and(|grant| grant.may_read(column)) =>
            {
                Err(table.name().column_forbidden_to(written, role))
            }
            _ => Ok(()),
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        match &self.columns {
            Columns::Table(table, ..) => {
                table.columns.iter().position(|column| column.name == name)
            }
            Columns::Derived(_, positions) => positions.get(name).copied(),
        }
    }

    fn has(&self, column: &str) -> bool {
        self.position(column).is_some() || (self.is_function && self.alias == column)
    }
}

impl Binder<'_> {
    pub(super) fn column(
        &mut self,
        qualifier: Option<&str>,
        name: &str,
        scope: &Scope<'_>,
    ) -> Result<Node, ProtocolError> {
        let (argument, conflict) = match scope.context.arguments {
            Arguments::Routine { name: routine, values, conflict } => {
                let found = values.iter().find(|(named, _)| named.as_deref() == Some(name));
                (
                    found
                        .filter(|_| qualifier.is_none_or(|qualifier| qualifier == routine))
                        .map(|(_, value)| value),
                    conflict,
                )
            }
            _ => (None, Conflict::Column),
        };
        let is_meant = |item: &&Item| match qualifier {
            Some(qualifier) => item.alias == qualifier,
            None => !item.merged.contains(name),
        };
        self.spend(scope.levels().map(<[Item]>::len).sum::<usize>() / ITEMS_PER_NODE)?;
        for items in scope.levels().filter(|_| argument.is_none() || conflict != Conflict::Variable)
        {
            let found: Vec<&Item> =
                items.iter().filter(is_meant).filter(|item| item.has(name)).collect();
            found.iter().try_for_each(|item| item.require_readable(name, name))?;
            match found[..] {
                [] if qualifier.is_some() && items.iter().any(|item| is_meant(&item)) => break,
                [] => {}
                [item] if argument.is_none() || conflict == Conflict::Column => {
                    return self.column_of(item, name);
                }
                _ => {
                    return Err(
                        Code::Invalid.because(format!("the name \"{name:.80}\" is ambiguous"))
                    );
                }
            }
        }
        argument.map_or_else(|| Err(no_column(qualifier, name, scope)), |value| self.copy(value))
    }

    pub(super) fn column_of(&mut self, item: &Item, name: &str) -> Result<Node, ProtocolError> {
        let position = item.position(name).unwrap_or_default();
        let node = match &item.columns {
            Columns::Derived(columns, _) => self.copy(&columns[position].1)?,
            Columns::Table(table, range, _) => {
                let (column, library) = (&table.columns[position], &self.catalog.library);
                let field = self.fields.entry((*range, position)).or_insert_with(|| {
                    Arc::new(Field { range: *range, ..Field::of(column, position, library) })
                });
                Form::Column(field.clone()).leaf()
            }
        };
        if !item.is_null {
            return Ok(node);
        }
        Ok(match node.evident_kind().filter(Kind::is_readable) {
            Some(kind) => Form::Null.leaf().cast(kind),
            None => Form::Null.leaf(),
        })
    }
}

fn no_column(qualifier: Option<&str>, name: &str, scope: &Scope<'_>) -> ProtocolError {
    let items = || scope.levels().flatten();
    let meant = items().filter(|item| qualifier.is_none_or(|alias| item.alias == alias));
    // A role with column grants does not learn which other columns exist.
    if let Some(refusal) =
        meant.into_iter().find_map(|item| item.require_readable(name, name).err())
    {
        return refusal;
    }
    let readable = items().flat_map(|item| {
        item.names().into_iter().filter(|column| item.require_readable(column, column).is_ok())
    });
    let similar = readable.into_iter().find(|other| other.eq_ignore_ascii_case(name));
    let advice = match (similar, qualifier) {
        (Some(similar), _) if similar != name => format!("; write \"{similar}\" in double quotes"),
        (_, Some(qualifier)) => format!(" in \"{qualifier:.80}\""),
        _ if !scope.context.is_clients() => "; generated columns need Postgres 18".into(),
        _ => "; text goes in plain single quotes".into(),
    };
    Code::Invalid.because(format!("there is no column \"{name:.80}\"{advice}"))
}
