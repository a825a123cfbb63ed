//! What conditions can refer to besides tables: types, collations, functions and schemas.

use super::RuleRow;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct SchemaObjects {
    /// Of the server's sessions, as the setting has it.
    pub search_path: String,
    pub encoding: String,
    /// The server's roles, and the owners of `SECURITY DEFINER` routines.
    pub roles: BTreeMap<String, Role>,
    /// Schema and name of each relation that could shadow an enabled table on a search path.
    pub namesakes: Vec<(String, String)>,
    /// Every enum and domain.
    pub types: Vec<UserType>,
    pub collations: Vec<Collation>,
    /// Those that policies may call, directly or not.
    pub routines: Vec<Routine>,
    /// Postgres's own functions that policies may call.
    pub builtins: BTreeMap<String, Builtin>,
    /// Custom settings that policies may read, and that have a value.
    pub settings: Vec<String>,
    /// Those that users added between types that conditions can use: source and target.
    pub casts: Vec<(u32, u32)>,
    /// Likewise: name, left and right.
    pub operators: Vec<(String, u32, u32)>,
    /// The schema of each extension that a `where` may use.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub extensions: BTreeMap<String, String>,
    /// It is a mix of two that were read, for a time in between.
    #[serde(default)]
    pub is_interim: bool,
    /// In such a mix, what has since taken the place of some routines. A row must pass under both.
    #[serde(default)]
    pub later_routines: Vec<Routine>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Role {
    /// Those that it may use.
    pub schemas: Vec<String>,
    /// Whether the server may `SET ROLE` to it.
    pub is_assumable: bool,
    /// Its own OID, and that of each role that it is a member of, directly or not.
    #[serde(default)]
    pub groups: Vec<u32>,
    /// Of those memberships, and of the roles' attributes.
    #[serde(default)]
    pub rule_rows: Vec<RuleRow>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UserType {
    pub oid: u32,
    pub array_oid: u32,
    pub schema: String,
    pub name: String,
    /// A domain's base type and its modifier.
    pub base: Option<(u32, i32)>,
    pub collation: u32,
    /// An enum's, in their order.
    pub labels: Vec<String>,
    /// A domain's own constraints, without those of its base type. Each check is SQL about `VALUE`.
    #[serde(default)]
    pub is_not_null: bool,
    #[serde(default)]
    pub checks: Vec<String>,
    /// A check depends on more than Postgres's own immutable functions.
    #[serde(default)]
    pub has_impure_check: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Equal strings have equal bytes.
    pub is_deterministic: bool,
    pub orders_by_bytes: bool,
    pub folds_only_ascii: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Routine {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Changes whenever the routine is replaced.
    pub version: String,
    pub language: String,
    /// `None` while a lock keeps Postgres from printing it.
    pub body: Option<String>,
    /// `BEGIN ATOMIC` or `RETURN`: its names were resolved when it was made.
    pub is_parsed: bool,
    pub inputs: Vec<Parameter>,
    pub outputs: Vec<Parameter>,
    pub returns_set: bool,
    pub is_strict: bool,
    pub is_variadic: bool,
    /// Its owner, if it is `SECURITY DEFINER`.
    pub definer: Option<String>,
    /// Its `SET` clauses, each as `name=value`.
    pub settings: Vec<String>,
    pub executors: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    pub name: Option<String>,
    pub type_oid: u32,
    pub type_name: String,
    pub default: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Builtin {
    /// True of every function by this name.
    pub is_immutable: bool,
    pub returns_set: bool,
}

impl Collation {
    pub const DEFAULT: u32 = 100;
    pub const C: u32 = 950;

    /// One of Postgres's own, of which only the name is known.
    pub fn built_in(name: &str) -> Collation {
        Collation {
            oid: 0,
            schema: "pg_catalog".into(),
            name: name.into(),
            is_deterministic: true,
            orders_by_bytes: false,
            folds_only_ascii: false,
        }
    }
}

impl SchemaObjects {
    pub fn collation(&self, oid: u32) -> Option<&Collation> {
        self.collations.iter().find(|collation| collation.oid == oid)
    }
}
