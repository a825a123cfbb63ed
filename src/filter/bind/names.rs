//! Finds tables, types and collations along the search path.

use super::Binder;
use super::scope::Context;
use crate::catalog::{Collation, Grant, Table, UserType};
use crate::filter::kind::{Kind, Target};
use crate::filter::node::{Form, Node, TableSource};
use crate::filter::parse::{qualified_name, unsupported};
use crate::protocol::{Code, ProtocolError, TableName};
use postgres_protocol::escape::escape_identifier;
use sqlparser::ast::{ArrayElemTypeDef, DataType, Ident, ObjectName};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use std::sync::Arc;

pub const OWN_SCHEMA: &str = "pg_catalog";
/// Room for a precision and a scale.
const MAX_MODIFIER_BYTES: usize = 32;

impl<'a> Binder<'a> {
    /// The schemas in which to look for a name, in order.
    pub(super) fn schemas(&self, qualifier: Option<String>, context: &Context<'_>) -> Vec<String> {
        if context.is_parsed {
            return vec![qualifier.unwrap_or(OWN_SCHEMA.into())];
        }
        let mut schemas = qualifier.map_or_else(|| search_path(context), |schema| vec![schema]);
        let role = self.catalog.library.roles.get(context.role);
        schemas.retain(|schema| role.is_some_and(|role| role.schemas.contains(schema)));
        schemas
    }

    pub(super) fn source(
        &self,
        name: &ObjectName,
        context: &Context<'_>,
    ) -> Result<TableSource, ProtocolError> {
        let table = self.table(name, context)?;
        let (name, role) = (table.name(), context.role);
        if self.delegates() {
            return Ok(TableSource::for_role(&table.whole(), role));
        }
        table.require_followable()?;
        let is_assumable =
            self.catalog.library.roles.get(role).is_some_and(|role| role.is_assumable);
        if table.restricts_server && !is_assumable {
            return Err(Code::Unsupported.because(format!(
                "row security hides rows of table \"{name}\" from pgwake's own role, which may not \
                 act as \"{role}\" either; give it BYPASSRLS, or grant it that role"
            )));
        }
        Ok(TableSource::for_role(table, role))
    }

    fn table(
        &self,
        name: &ObjectName,
        context: &Context<'_>,
    ) -> Result<&'a Arc<Table>, ProtocolError> {
        let (qualifier, relation) = qualified_name(name)?;
        let (catalog, role) = (self.catalog, context.role);
        let found = self.schemas(qualifier.clone(), context).into_iter().find_map(|schema| {
            let enabled =
                catalog.tables().find(|table| table.schema == schema && table.relation == relation);
            let is_shadowed = catalog.library.namesakes.contains(&(schema, relation.clone()));
            (enabled.is_some() || is_shadowed).then_some(enabled)
        });
        let is_granted =
            |table: &&Arc<Table>| table.grants.get(role).is_some_and(Grant::may_read_any);
        let shown = TableName::new(qualifier.as_deref().unwrap_or("public"), &relation);
        match found.flatten() {
            table if context.is_clients() => table
                .filter(|table| table.exposed && is_granted(table))
                .ok_or_else(|| shown.forbidden_to(role)),
            Some(table) if is_granted(&table) => Ok(table),
            Some(table) => Err(Code::Forbidden.because(format!(
                "role \"{role}\" may not read table \"{}\"; run `GRANT SELECT ON {} TO {}`, \
                 or read it in a SECURITY DEFINER function",
                table.name(),
                table.sql_name(),
                escape_identifier(role)
            ))),
            None => Err(Code::Unsupported.because(format!(
                "it reads \"{shown}\", which is not an enabled table{}; \
                 run `pgwake enable --hidden {}`, or if it is a view or another role's, read a table \
                 of your own instead",
                if context.is_parsed {
                    String::new()
                } else {
                    format!(" that role \"{role}\" can name")
                },
                shlex::try_quote(&shown.0).unwrap_or_default()
            ))),
        }
    }

    /// A cast to a domain is one to its base type, under its collation and its constraints.
    pub(super) fn cast(
        &mut self,
        value: Node,
        data_type: &DataType,
        context: &Context<'_>,
    ) -> Result<Node, ProtocolError> {
        if let Some(form) = self.delegated_cast(data_type) {
            return Ok(form.of([value]));
        }
        let (target, named) = self.target(data_type, context).ok_or_else(|| {
            let name = data_type.to_string();
            Code::Unsupported
                .because(format!("the type {name:.80} does not exist, or cannot be cast to"))
        })?;
        let (oid, collation) = named.map_or((0, 0), |(oid, named)| (oid, named.collation));
        let collation = if *target.kind.scalar() == Kind::Name { Collation::C } else { collation };
        let collation = self.catalog.library.collation(collation);
        let collation = collation.filter(|collation| collation.oid != Collation::DEFAULT);
        Ok(implying(collation, self.checked(value, oid, |value| value.cast(target))?))
    }

    /// Also gives the enum or domain that it names, with that type's OID or its array's.
    fn target(
        &mut self,
        data_type: &DataType,
        context: &Context<'_>,
    ) -> Option<(Target, Option<(u32, &'a UserType)>)> {
        let library = &self.catalog.library;
        let (name, modifiers) = match data_type {
            DataType::Array(ArrayElemTypeDef::SquareBracket(element, _)) => {
                let (Target { kind, modifiers }, named) = self.target(element, context)?;
                let named = named.map(|(_, named)| (named.array_oid, named));
                return Some((Target { kind: kind.array(), modifiers }, named));
            }
            DataType::Custom(name, modifiers) => {
                let (qualifier, name) = qualified_name(name).ok()?;
                let is_own = qualifier.as_deref().is_none_or(|schema| schema == OWN_SCHEMA);
                // Quoted or qualified, `char` is Postgres's one-byte type.
                if !is_own || Kind::built_in(&name).is_none() || name == "char" {
                    let found = self.schemas(qualifier, context).into_iter().find_map(|schema| {
                        library
                            .types
                            .iter()
                            .find(|user_type| user_type.schema == schema && user_type.name == name)
                    });
                    let found = found.filter(|_| modifiers.is_empty())?;
                    let target = self.targets.entry(found.oid);
                    let target = target.or_insert_with(|| Target::of(found.oid, -1, library));
                    return Some((target.clone()?, Some((found.oid, found))));
                }
                (name, Vec::from_iter(modifiers.iter().map(ToString::to_string)).join(","))
            }
            known => {
                let written = known.to_string().to_lowercase();
                let (start, rest) = written.split_once('(').unwrap_or((&written, ")"));
                let (modifiers, end) = rest.split_once(')')?;
                (format!("{start}{end}"), modifiers.to_owned())
            }
        };
        if modifiers.len() > MAX_MODIFIER_BYTES {
            return None;
        }
        let modifiers = modifiers.split(',').filter(|modifier| !modifier.is_empty());
        let modifiers = modifiers.map(|modifier| modifier.trim().parse().ok());
        let modifiers: Vec<i32> = modifiers.collect::<Option<_>>()?;
        let target = match (name.as_str(), modifiers.as_slice()) {
            ("float", [1..=24]) => Kind::Float4.into(),
            ("float", [25..=53]) => Kind::Float8.into(),
            ("char" | "character", []) => Target { kind: Kind::Char, modifiers: vec![1] },
            // Each value would be padded to this length.
            ("char" | "character" | "bpchar", [1001..=i32::MAX]) => return None,
            _ => Target { kind: Kind::built_in(&name)?, modifiers },
        };
        Some((target, None))
    }

    pub(super) fn collation(
        &self,
        name: &ObjectName,
        context: &Context<'_>,
    ) -> Result<Collation, ProtocolError> {
        let (qualifier, bare) = qualified_name(name)?;
        let collations = &self.catalog.library.collations;
        // The catalog leaves out Postgres's hundreds of languages.
        let built_in =
            (self.delegates() && qualifier.is_none()).then(|| Collation::built_in(&bare));
        let found = self.schemas(qualifier, context).into_iter().find_map(|schema| {
            collations.iter().find(|collation| collation.schema == schema && collation.name == bare)
        });
        found.cloned().or(built_in).ok_or_else(|| unsupported(format_args!("COLLATE {name}")))
    }
}

pub fn implying(collation: Option<&Collation>, value: Node) -> Node {
    match collation.cloned() {
        Some(collation) => Form::Collate { collation, is_explicit: false }.of([value]),
        None => value,
    }
}

fn search_path(context: &Context<'_>) -> Vec<String> {
    let parser = Parser::new(&PostgreSqlDialect {}).try_with_sql(context.search_path);
    let entries = parser.and_then(|mut parser| parser.parse_identifiers()).unwrap_or_default();
    let schema = |entry: &Ident| match crate::filter::parse::name(entry) {
        name if name == "$user" => context.role.into(),
        name => name,
    };
    let mut schemas: Vec<String> = entries.iter().map(schema).collect();
    if !schemas.iter().any(|schema| schema == OWN_SCHEMA) {
        schemas.insert(0, OWN_SCHEMA.into());
    }
    schemas
}
