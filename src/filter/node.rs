//! The allow-listed tree of a condition, with its names resolved and its helpers inlined.

use super::kind::{Kind, Target};
use crate::catalog::{Collation, Column, Grant, SchemaObjects, Table};
use crate::log::label_of;
use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Names one use of a table. The subset's own is [`RangeId::MAIN`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct RangeId(pub u32);

#[derive(Debug, Clone)]
pub struct Node {
    pub form: Form,
    pub args: Vec<Node>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub enum Form {
    Null,
    Bool(bool),
    Number(String),
    /// A literal whose type follows from its place.
    Text(String),
    /// The text of `request.jwt.claims`.
    Claims,
    /// The text of a custom setting, which `--claim-setting` may fill.
    Setting {
        name: String,
        may_be_missing: bool,
    },
    Column(Arc<Field>),
    /// The value of a function in `FROM`.
    Element(RangeId),
    And,
    Or,
    Not,
    IsNull,
    IsTrue,
    IsFalse,
    IsDistinct,
    Operator(&'static str),
    /// A value and an array.
    Quantified {
        operator: &'static str,
        is_all: bool,
    },
    /// A value, then the list.
    InList,
    Array,
    Row,
    Cast(Target),
    /// A value that is cast to a domain with constraints, then perhaps a test of those.
    #[serde(skip)]
    Checked(Arc<Domain>),
    Collate {
        collation: Collation,
        is_explicit: bool,
    },
    Coalesce,
    NullIf,
    /// Conditions and results in turn, then the default.
    Case,
    /// One of Postgres's own functions.
    Call(String),
    /// An extension's function, by its name in SQL. Only for a `where` that is left to Postgres.
    Extension(String),
    /// Only while its query is being bound, which turns it into a subquery.
    Aggregate {
        aggregate: Aggregate,
        is_distinct: bool,
    },
    /// A `Row` of outputs, a condition, then for each range its policy or its call.
    Select(Vec<Range>),
    /// This and the following have a `Select` for each arm of a union.
    Exists,
    Count,
    Scalar,
    ArrayOf {
        is_null_if_empty: bool,
    },
    /// A `Row` to compare comes before the arms.
    AnyOf(&'static str),
    /// Says in messages where its argument was written.
    Origin {
        place: String,
        version: String,
    },
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Domain {
    pub oid: u32,
    pub sql_name: String,
    pub base: Kind,
    /// There is nothing to check for this value.
    pub is_met: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub enum Aggregate {
    Count,
    Array,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Field {
    pub range: RangeId,
    pub name: String,
    pub kind: Kind,
    pub collation: Option<Collation>,
    pub is_composite: bool,
    /// `"name":`, as a row's JSON has it.
    #[serde(skip)]
    pub label: Vec<u8>,
    #[serde(skip)]
    pub position: usize,
    #[serde(skip)]
    pub type_oid: u32,
}

#[derive(Debug, Clone, Serialize)]
pub struct Range {
    pub id: RangeId,
    /// `None` for a function.
    pub source: Option<TableSource>,
}

/// A table, and how the server gets at the rows that a role sees of it.
#[derive(Debug, Clone, Serialize)]
pub struct TableSource {
    #[serde(serialize_with = "rows_of")]
    pub table: Arc<Table>,
    /// The role to act as, where row security hides rows from the server's own.
    pub reader: Option<String>,
}

/// With the version of its rules, since they may have been others for a while and then been put back.
fn rows_of<S: Serializer>(table: &Arc<Table>, out: S) -> Result<S::Ok, S::Error> {
    let version = if table.rules.is_withheld { None } else { Some(table.rules.version) };
    (table.name(), &table.enrolment, table.whole_revision(), version).serialize(out)
}

/// Handles hold digests of this, so it must stay the same in every release.
impl Serialize for Node {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        // A check can fail, but it changes no row.
        if let Form::Checked(_) = self.form {
            return self.args[0].serialize(out);
        }
        let mut node = out.serialize_struct("Node", 2)?;
        // A setting's value is among the constants, which have a digest of their own.
        let form = if let Form::Setting { .. } = self.form { &Form::Null } else { &self.form };
        node.serialize_field("form", form)?;
        super::with_stack(|| node.serialize_field("args", &self.args))?;
        node.end()
    }
}

/// Within one rule, an id stands for one source.
impl PartialEq for Range {
    fn eq(&self, other: &Range) -> bool {
        self.id == other.id
    }
}

impl Eq for Range {}

impl Hash for Range {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl Field {
    pub fn of(column: &Column, position: usize, library: &SchemaObjects) -> Field {
        Field {
            range: RangeId::MAIN,
            name: column.name.clone(),
            kind: Kind::of(column.type_oid, &column.type_name, library),
            collation: library.collation(column.collation).cloned(),
            is_composite: column.is_composite,
            label: label_of(&column.name),
            position,
            type_oid: column.type_oid,
        }
    }
}

impl RangeId {
    pub const MAIN: RangeId = RangeId(0);
}

impl TableSource {
    pub fn for_role(table: &Arc<Table>, role: &str) -> TableSource {
        TableSource {
            table: table.clone(),
            reader: table.restricts_server.then(|| role.to_owned()),
        }
    }

    pub fn reader_grant(&self) -> Option<&Grant> {
        self.table.grants.get(self.reader.as_ref()?)
    }
}

impl Form {
    pub fn of(self, args: impl Into<Vec<Node>>) -> Node {
        Node { form: self, args: args.into() }
    }

    pub fn leaf(self) -> Node {
        self.of([])
    }
}

/// A literal weighs one node more for each this many bytes.
pub const NODE_BYTES: usize = 64;
pub const COMPARISONS: [&str; 6] = ["=", "<>", "<", "<=", ">", ">="];

impl Node {
    pub fn cast(self, target: impl Into<Target>) -> Node {
        Form::Cast(target.into()).of([self])
    }

    pub fn negated_if(self, is_negated: bool) -> Node {
        if is_negated { Form::Not.of([self]) } else { self }
    }

    /// Itself and every node below it.
    pub fn all(&self) -> impl Iterator<Item = &Node> {
        // A stack of lists, so that stopping early costs nothing for the length of a list.
        let mut pending = vec![std::slice::from_ref(self).iter()];
        std::iter::from_fn(move || {
            loop {
                if let Some(node) = pending.last_mut()?.next() {
                    if !node.args.is_empty() {
                        pending.push(node.args.iter());
                    }
                    return Some(node);
                }
                pending.pop();
            }
        })
    }

    /// What a copy of it costs, without its arguments.
    pub fn weight(&self) -> usize {
        match &self.form {
            Form::Text(text) | Form::Number(text) => 1 + text.len() / NODE_BYTES,
            _ => 1,
        }
    }

    pub fn is_aggregate(&self) -> bool {
        matches!(self.form, Form::Aggregate { .. })
    }

    /// The range whose row it reads, if it is a column or an element.
    pub fn range(&self) -> Option<RangeId> {
        match &self.form {
            Form::Column(field) => Some(field.range),
            Form::Element(range) => Some(*range),
            _ => None,
        }
    }

    pub fn height(&self) -> usize {
        1 + super::with_stack(|| self.args.iter().map(Node::height).max().unwrap_or(0))
    }

    /// Whether it reads no row, so that Postgres can work it out once.
    pub fn is_constant(&self) -> bool {
        let mut declared = Vec::new();
        self.all().all(|node| match &node.form {
            Form::Column(_) | Form::Aggregate { .. } => false,
            Form::Element(range) => declared.contains(range),
            Form::Select(ranges) => {
                declared.extend(ranges.iter().map(|range| range.id));
                ranges.iter().all(|range| range.source.is_none())
            }
            _ => true,
        })
    }

    pub fn reads_claims(&self) -> bool {
        self.all().any(|node| matches!(node.form, Form::Claims | Form::Setting { .. }))
    }

    /// Its type, where that shows without asking Postgres.
    pub fn evident_kind(&self) -> Option<Kind> {
        let first = || self.args.first()?.evident_kind();
        Some(match &self.form {
            Form::Column(field) => field.kind.clone(),
            Form::Cast(target) => target.kind.clone(),
            Form::Number(digits) => match digits.replace('_', "").parse::<i64>() {
                Ok(number) if i32::try_from(number).is_ok() => Kind::Int4,
                Ok(_) => Kind::Int8,
                Err(_) => Kind::Numeric,
            },
            Form::Claims | Form::Setting { .. } | Form::Operator("->>" | "#>>") => Kind::Text,
            Form::Operator("->" | "#>") => first().filter(|kind| *kind == Kind::Jsonb)?,
            Form::Coalesce => first().filter(|kind| *kind == Kind::Jsonb)?,
            Form::Call(name) if name == "lower" => {
                first().filter(Kind::is_text).and(Some(Kind::Text))?
            }
            Form::Origin { .. } | Form::Collate { .. } | Form::Checked(_) => first()?,
            Form::Operator(operator) if COMPARISONS.contains(operator) => Kind::Bool,
            Form::Bool(_) | Form::And | Form::Or | Form::Not | Form::Exists => Kind::Bool,
            _ => return None,
        })
    }
}
