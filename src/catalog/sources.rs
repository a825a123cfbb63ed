//! Reads the text of policies, and the [`SchemaObjects`] of all that they refer to.
//!
//! Postgres locks the tables that an expression names in order to print it. So a text is printed
//! once and kept, and one whose table is locked stays unknown for now instead of stalling the reader.

use super::SchemaObjects;
use crate::postgres::{Session, Text, explain, sqlstate};
use anyhow::Result;
use std::collections::{BTreeSet, HashMap, HashSet};
use tokio_postgres::error::SqlState;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Object {
    Policy(u32),
    Routine(u32),
}

#[derive(Default)]
pub struct Sources {
    /// Each text, after the hash of what it was printed from.
    printed: HashMap<Object, (String, String)>,
    names: BTreeSet<String>,
    definers: BTreeSet<String>,
    pub is_incomplete: bool,
}

impl Sources {
    pub fn policy(&self, oid: u32) -> Option<String> {
        self.text(Object::Policy(oid))
    }

    /// Goes round until what it finds leads to the very names and roles that it asked for. Those of
    /// the last reading usually do.
    pub async fn read(&mut self, session: &Session, roles: &[String]) -> Result<SchemaObjects> {
        let search_path: String = session.row("show search_path", &[]).await?.try_get(0)?;
        let mut present = HashSet::new();
        self.is_incomplete = false;
        loop {
            self.print_changed(session, &mut present).await?;
            let all_roles = roles.iter().chain(&self.definers);
            let parameters =
                [Text::array(all_roles), Text::array(&self.names), Text::of(&search_path)];
            let rows = qualified(session, include_str!("library.sql"), &parameters).await?;
            let json = rows.first().map(|row| row.try_get(0)).transpose()?.unwrap_or_default();
            let mut library: SchemaObjects = serde_json::from_str(json)?;
            for routine in library.routines.iter_mut().filter(|routine| routine.is_parsed) {
                routine.body = self.text(Object::Routine(routine.oid));
            }

            let policies = present.iter().filter(|object| matches!(object, Object::Policy(_)));
            let policies = policies.filter_map(|object| Some(&self.printed.get(object)?.1));
            let routines = library.routines.iter().flat_map(|routine| {
                routine.inputs.iter().flat_map(|input| &input.default).chain(&routine.body)
            });
            let names = policies.chain(routines).flat_map(|text| referenced_names(text)).collect();
            let definers =
                library.routines.iter().filter_map(|routine| routine.definer.clone()).collect();
            if (&names, &definers) == (&self.names, &self.definers) {
                self.printed.retain(|object, _| present.contains(object));
                return Ok(library);
            }
            // Until the names stop growing, none is dropped, or two sets could take turns for ever.
            match names.is_subset(&self.names) {
                true => self.names = names,
                false => self.names.extend(names),
            }
            self.definers = definers;
        }
    }

    fn text(&self, object: Object) -> Option<String> {
        self.printed.get(&object).map(|(_, text)| text.clone())
    }

    async fn print_changed(
        &mut self,
        session: &Session,
        present: &mut HashSet<Object>,
    ) -> Result<()> {
        let listed = session.rows(include_str!("sources.sql"), &[Text::array(&self.names)]).await;
        for row in listed.map_err(explain)? {
            let (oid, hash): (u32, String) = (row.try_get(1)?, row.try_get(2)?);
            let (object, sql) = match row.try_get(0)? {
                true => (
                    Object::Policy(oid),
                    "select pg_get_expr(polqual, polrelid) from pg_policy where oid = $1",
                ),
                false => (Object::Routine(oid), "select pg_get_function_sqlbody($1)"),
            };
            let is_current = self.printed.get(&object).is_some_and(|(known, _)| *known == hash);
            if !present.insert(object) || is_current {
                continue;
            }
            self.printed.remove(&object);
            match qualified(session, sql, &[Text::of(oid)]).await {
                Ok(rows) => {
                    let text: Option<String> = rows.first().and_then(|row| row.try_get(0).ok());
                    self.printed.extend(text.map(|text| (object, (hash, text))));
                }
                Err(error) if sqlstate(&error) == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                    self.is_incomplete = true
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Runs a query under a search path with which Postgres prints every name of the user's in full.
pub async fn qualified(
    session: &Session,
    sql: &str,
    parameters: &[Text],
) -> Result<Vec<tokio_postgres::Row>> {
    let begin = "begin; set local search_path = pg_catalog; set local lock_timeout = '5ms';
             set local standard_conforming_strings = on; set local quote_all_identifiers = off";
    session.rows_rolled_back(begin, sql, parameters).await?
}

/// Every word that may name a function, a collation or a setting, and some that do not.
fn referenced_names(sql: &str) -> Vec<String> {
    use sqlparser::tokenizer::{Token, Tokenizer};
    let tokens = Tokenizer::new(&sqlparser::dialect::PostgreSqlDialect {}, sql).tokenize();
    let mut tokens = tokens.unwrap_or_default();
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    let named = tokens.iter().enumerate().filter_map(|(index, token)| match token {
        Token::Word(word) if word.quote_style.is_some() => Some(word.value.clone()),
        Token::Word(word) if tokens.get(index + 1) == Some(&Token::LParen) => {
            Some(word.value.to_ascii_lowercase())
        }
        Token::SingleQuotedString(name) if index >= 2 => {
            let callee = tokens[index - 2].to_string();
            callee.trim_matches('"').eq_ignore_ascii_case("current_setting").then(|| name.clone())
        }
        _ => None,
    });
    named.collect()
}
