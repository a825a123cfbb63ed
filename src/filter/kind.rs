//! The types that conditions work with, and Postgres's rules for mixing them.

use crate::catalog::{SchemaObjects, UserType};
use crate::postgres::value::Encoding;
use postgres_protocol::escape::escape_identifier;
use serde::Serialize;
use std::fmt;
use std::sync::Arc;
use tokio_postgres::types::{self, Type};

/// A domain has its base type's kind. Numbers, and moments, are in the order in which they widen.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Kind {
    Bool,
    Int2,
    Int4,
    Int8,
    Numeric,
    Float4,
    Float8,
    Text,
    Varchar,
    Char,
    Name,
    Uuid,
    Date,
    Timestamp,
    Timestamptz,
    Time,
    Timetz,
    Interval,
    Jsonb,
    Enum(Arc<Enum>),
    Array(Box<Kind>),
    /// One of [`OPAQUE`], which only Postgres can work with.
    Opaque(&'static str),
    /// Any other type, by its name for messages. It is never printed as SQL.
    Other(String),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Enum {
    pub sql_name: String,
    pub labels: Vec<String>,
}

/// The target of a cast.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Target {
    pub kind: Kind,
    /// A length, or a precision and a scale.
    pub modifiers: Vec<i32>,
}

/// The first name of each is its own.
const BUILT_IN: [(Kind, Type, &[&str]); 19] = [
    (Kind::Bool, Type::BOOL, &["bool", "boolean"]),
    (Kind::Int2, Type::INT2, &["int2", "smallint"]),
    (Kind::Int4, Type::INT4, &["int4", "int", "integer"]),
    (Kind::Int8, Type::INT8, &["int8", "bigint"]),
    (Kind::Numeric, Type::NUMERIC, &["numeric", "decimal", "dec"]),
    (Kind::Float4, Type::FLOAT4, &["float4", "real"]),
    (Kind::Float8, Type::FLOAT8, &["float8", "double precision", "float"]),
    (Kind::Text, Type::TEXT, &["text"]),
    (Kind::Varchar, Type::VARCHAR, &["varchar", "character varying", "char varying"]),
    (Kind::Char, Type::BPCHAR, &["bpchar", "char", "character"]),
    (Kind::Name, Type::NAME, &["name"]),
    (Kind::Uuid, Type::UUID, &["uuid"]),
    (Kind::Date, Type::DATE, &["date"]),
    (Kind::Timestamp, Type::TIMESTAMP, &["timestamp", "timestamp without time zone"]),
    (Kind::Timestamptz, Type::TIMESTAMPTZ, &["timestamptz", "timestamp with time zone"]),
    (Kind::Time, Type::TIME, &["time", "time without time zone"]),
    (Kind::Timetz, Type::TIMETZ, &["timetz", "time with time zone"]),
    (Kind::Interval, Type::INTERVAL, &["interval"]),
    (Kind::Jsonb, Type::JSONB, &["jsonb"]),
];

const OPAQUE: [&str; 5] = ["json", "jsonpath", "bytea", "inet", "cidr"];

impl Kind {
    pub fn built_in(name: &str) -> Option<Kind> {
        let known = BUILT_IN.iter().find(|(_, _, names)| names.contains(&name));
        let opaque = || OPAQUE.into_iter().find(|opaque| *opaque == name).map(Kind::Opaque);
        known.map(|(kind, ..)| kind.clone()).or_else(opaque)
    }

    /// `name` is for messages about a type that conditions cannot use.
    pub fn of(oid: u32, name: &str, library: &SchemaObjects) -> Kind {
        Target::of(oid, -1, library).map_or_else(|| Kind::Other(name.into()), |target| target.kind)
    }

    pub fn array(self) -> Kind {
        if self.element().is_some() { self } else { Kind::Array(Box::new(self)) }
    }

    pub fn element(&self) -> Option<&Kind> {
        if let Kind::Array(element) = self { Some(element) } else { None }
    }

    /// Itself, or an array's element.
    pub fn scalar(&self) -> &Kind {
        self.element().unwrap_or(self)
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Kind::Int2 | Kind::Int4 | Kind::Int8)
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Kind::Float4 | Kind::Float8)
    }

    pub fn is_number(&self) -> bool {
        self.is_integer() || self.is_float() || *self == Kind::Numeric
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Kind::Text | Kind::Varchar | Kind::Char | Kind::Name)
    }

    pub fn is_moment(&self) -> bool {
        matches!(self, Kind::Date | Kind::Timestamp | Kind::Timestamptz)
    }

    pub fn is_time(&self) -> bool {
        matches!(self, Kind::Time | Kind::Timetz)
    }

    /// Whether its values can be read from a row's JSON.
    pub fn is_readable(&self) -> bool {
        !matches!(self.scalar(), Kind::Opaque(_) | Kind::Other(_))
            && self.element() != Some(&Kind::Jsonb)
    }

    /// What `COALESCE`, `CASE` or a list makes of these two, in this order.
    pub fn common(&self, next: &Kind) -> Option<Kind> {
        let both = |test: fn(&Kind) -> bool| test(self) && test(next);
        match (self, next) {
            (Kind::Array(first), Kind::Array(next)) => first.common(next).map(Kind::array),
            (Kind::Varchar | Kind::Char, Kind::Name) => Some(Kind::Name),
            _ if self == next || both(Kind::is_text) => Some(self.clone()),
            _ if both(Kind::is_number) || both(Kind::is_moment) || both(Kind::is_time) => {
                Some(self.max(next).clone())
            }
            _ => None,
        }
    }

    pub fn encoding(&self) -> Encoding {
        match self {
            Kind::Bool => Encoding::Boolean,
            Kind::Jsonb => Encoding::Json,
            Kind::Timestamp | Kind::Timestamptz => Encoding::Timestamp,
            Kind::Array(element) => {
                Encoding::Array { element: Box::new(element.encoding()), delimiter: b',' }
            }
            _ => Encoding::Text,
        }
    }

    pub fn sql(&self) -> String {
        Target::from(self.clone()).sql()
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Enum(enumeration) => out.write_str(&enumeration.sql_name),
            Kind::Array(element) => write!(out, "{element}[]"),
            Kind::Opaque(name) => out.write_str(name),
            Kind::Other(name) => out.write_str(name),
            _ => {
                let known = BUILT_IN.iter().find(|(kind, ..)| kind == self);
                out.write_str(known.map_or("", |(_, _, names)| names[0]))
            }
        }
    }
}

impl From<Kind> for Target {
    fn from(kind: Kind) -> Target {
        Target { kind, modifiers: Vec::new() }
    }
}

impl Target {
    pub fn of(oid: u32, modifier: i32, library: &SchemaObjects) -> Option<Target> {
        let array_of = |element: u32| {
            let Target { kind, modifiers } = Target::of(element, modifier, library)?;
            kind.element().is_none().then(|| Target { kind: kind.array(), modifiers })
        };
        if let Some(built_in) = Type::from_oid(oid) {
            if let types::Kind::Array(element) = built_in.kind() {
                return array_of(element.oid()).filter(|_| built_in.name().starts_with('_'));
            }
            let known = BUILT_IN.iter().find(|(_, known, _)| *known == built_in);
            let opaque = OPAQUE.into_iter().find(|name| *name == built_in.name());
            let kind = known.map(|(kind, ..)| kind.clone()).or(opaque.map(Kind::Opaque))?;
            return Some(Target { modifiers: modifiers(&kind, modifier), kind });
        }
        let user_type = library
            .types
            .iter()
            .find(|user_type| [user_type.oid, user_type.array_oid].contains(&oid))?;
        match user_type.base {
            _ if user_type.array_oid == oid => array_of(user_type.oid),
            Some((base, modifier)) => Target::of(base, modifier, library),
            None => Some(enumeration(user_type).into()),
        }
    }

    pub fn sql(&self) -> String {
        let element = self.kind.scalar();
        let schema = if matches!(element, Kind::Enum(_)) { "" } else { "pg_catalog." };
        let modifiers: Vec<String> = self.modifiers.iter().map(i32::to_string).collect();
        let modifiers =
            if modifiers.is_empty() { String::new() } else { format!("({})", modifiers.join(",")) };
        let brackets = if self.kind.element().is_some() { "[]" } else { "" };
        format!("{schema}{element}{modifiers}{brackets}")
    }
}

fn enumeration(UserType { schema, name, labels, .. }: &UserType) -> Kind {
    let sql_name = format!("{}.{}", escape_identifier(schema), escape_identifier(name));
    Kind::Enum(Arc::new(Enum { sql_name, labels: labels.clone() }))
}

/// Unpacks an `atttypmod`.
fn modifiers(kind: &Kind, packed: i32) -> Vec<i32> {
    match kind {
        _ if packed < 0 => Vec::new(),
        Kind::Varchar | Kind::Char => vec![packed - 4],
        // The scale is a signed number of 11 bits.
        Kind::Numeric => vec![(packed - 4) >> 16, ((packed - 4) << 21) >> 21],
        Kind::Interval => vec![packed >> 16, packed & 0xffff],
        _ => vec![packed],
    }
}
