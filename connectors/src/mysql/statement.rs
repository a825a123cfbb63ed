//! What a statement in the binlog does to the tables that are copied.
//!
//! It goes by tokens, since no parser knows all that MySQL lets one write in a definition.

use super::charset::Charsets;
use super::connection::Connection;
use super::foreign_keys::qualified;
use anyhow::Result;
use mysql_async::binlog::StatusVarKey;
use mysql_async::binlog::events::{QueryEvent, StatusVarVal};
use serde::{Deserialize, Serialize};
use sqlparser::dialect::MySqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

/// After `ADD` or `DROP`, or in a table's definition, these begin something other than a column.
const NO_COLUMN: [&str; 10] = [
    "INDEX",
    "KEY",
    "FULLTEXT",
    "SPATIAL",
    "CONSTRAINT",
    "PRIMARY",
    "UNIQUE",
    "FOREIGN",
    "CHECK",
    "PARTITION",
];

pub type Labels = Vec<Option<String>>;

/// What minimal row metadata leaves out of a column.
#[derive(Clone, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    /// Of an enum or a set, each if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
}

#[derive(Clone)]
pub enum Spot {
    Unsaid,
    First,
    After(String),
}

#[derive(Clone)]
pub enum Edit {
    Add(Named, Spot),
    Drop(String),
    Rename(String, String),
    Redefine(String, Named, Spot),
}

#[derive(Clone)]
pub enum Effect {
    Emptied,
    /// With the columns that it has afterwards, if the statement tells.
    Replaced(Option<Vec<Named>>),
    Altered(Vec<Edit>),
    /// It was logged in the place of its rows.
    Written,
    /// Rows come or go unlogged, with a partition, a tablespace or another table.
    Refilled,
}

pub struct Scope {
    pub database: String,
    pub tables: Vec<String>,
    pub ignores_case: bool,
    pub charsets: Charsets,
}

struct Words<'a>(&'a [Token]);

fn tokens(sql: &str) -> Option<Vec<Token>> {
    let mut tokens = Tokenizer::new(&MySqlDialect {}, sql).tokenize().ok()?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    Some(tokens)
}

/// Of a type such as `enum('a','b')`.
pub fn labels_of(definition: &str) -> Option<Labels> {
    Words(&tokens(definition)?).labels()
}

impl<'a> Words<'a> {
    fn is_at(&self, words: &[&str]) -> bool {
        let is_one = |word: &str| words.iter().any(|wanted| wanted.eq_ignore_ascii_case(word));
        matches!(self.0.first(), Some(Token::Word(word)) if word.quote_style.is_none() && is_one(&word.value))
    }

    fn take(&mut self, words: &[&str]) -> bool {
        self.is_at(words) && self.0.split_off_first().is_some()
    }

    fn skip(&mut self, words: &[&str]) {
        while self.take(words) {}
    }

    fn name(&mut self) -> Option<String> {
        match self.0.split_off_first()? {
            Token::Word(word) => Some(word.value.clone()),
            Token::DoubleQuotedString(name) => Some(name.clone()),
            _ => None,
        }
    }

    /// A database, if it is given, and a table.
    fn table(&mut self) -> Option<(Option<String>, String)> {
        let first = self.name()?;
        let Some(rest) = self.0.strip_prefix(&[Token::Period]) else { return Some((None, first)) };
        self.0 = rest;
        Some((Some(first), self.name()?))
    }

    /// Split at commas that are not in parentheses, up to a closing one.
    fn clauses(&self) -> Vec<Words<'a>> {
        let (mut clauses, mut start, mut depth) = (Vec::new(), 0, 0);
        for (place, token) in self.0.iter().chain([&Token::RParen]).enumerate() {
            depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
            if depth < 0 || (depth == 0 && *token == Token::Comma) {
                clauses.push(Words(&self.0[std::mem::replace(&mut start, place + 1)..place]));
            }
            if depth < 0 {
                break;
            }
        }
        clauses
    }

    fn list(&self) -> Option<Vec<Words<'a>>> {
        Some(Words(self.0.strip_prefix(&[Token::LParen])?).clauses())
    }

    fn labels(mut self) -> Option<Labels> {
        let label = |words: Words<'_>| match words.0 {
            [Token::SingleQuotedString(text) | Token::DoubleQuotedString(text)] => {
                Some(Some(text.trim_end_matches(' ').to_owned()))
            }
            _ => None,
        };
        self.take(&["ENUM", "SET"]).then(|| self.list())??.into_iter().map(label).collect()
    }

    /// The places of its tokens that are in no parentheses.
    fn outermost(&self) -> impl Iterator<Item = usize> {
        let mut depth = 0;
        (0..self.0.len()).filter(move |place| {
            depth += i32::from(self.0[*place] == Token::LParen)
                - i32::from(self.0[*place] == Token::RParen);
            depth == 0
        })
    }

    fn column(mut self) -> Option<(Named, Spot)> {
        let (name, all) = (self.name()?, self.0);
        let found = self.outermost().find(|place| Words(&all[*place..]).is_at(&["FIRST", "AFTER"]));
        let spot = match found.map(|place| Words(&all[place..])) {
            None => Spot::Unsaid,
            Some(mut rest) => {
                let spot = if rest.take(&["AFTER"]) {
                    Spot::After(rest.name()?)
                } else {
                    rest.name().map(|_| Spot::First)?
                };
                // Only partitioning can follow without a comma. Or else the word was something else.
                (rest.0.is_empty() || rest.is_at(&["PARTITION", "REMOVE"])).then_some(spot)?
            }
        };
        Some((Named { name, labels: self.labels() }, spot))
    }

    fn columns(&self) -> Option<Vec<Named>> {
        self.list()?
            .into_iter()
            .filter(|words| !words.is_at(&NO_COLUMN))
            .map(|words| Some(words.column()?.0))
            .collect()
    }

    /// Of one clause of an `ALTER TABLE`.
    fn moves_rows(&self) -> bool {
        let mut words = Words(self.0);
        // Rows whose value is in none of the new lists are dropped.
        if words.take(&["REORGANIZE"]) {
            return (0..self.0.len()).any(|place| Words(&self.0[place..]).is_at(&["IN"]));
        }
        words.is_at(&["IMPORT"])
            || (words.take(&["DROP", "TRUNCATE", "EXCHANGE"]) && words.is_at(&["PARTITION"]))
    }

    fn renames_table(&self) -> bool {
        let mut words = Words(self.0);
        words.take(&["RENAME"]) && !words.is_at(&["COLUMN", "INDEX", "KEY"])
    }

    /// Of one clause of an `ALTER TABLE`. `None` if it cannot be told.
    fn edits(mut self) -> Option<Vec<Edit>> {
        let verb = self.name().unwrap_or_default().to_uppercase();
        let is_column = self.take(&["COLUMN"]);
        Some(match verb.as_str() {
            "ADD" | "DROP" | "RENAME" if !is_column && self.is_at(&NO_COLUMN) => Vec::new(),
            "ADD" if self.list().is_some() => {
                self.columns()?.into_iter().map(|column| Edit::Add(column, Spot::Unsaid)).collect()
            }
            "ADD" => self.column().map(|(column, spot)| vec![Edit::Add(column, spot)])?,
            "DROP" => vec![Edit::Drop(self.name()?)],
            "RENAME" if is_column => {
                vec![Edit::Rename(self.name()?, self.take(&["TO"]).then(|| self.name())??)]
            }
            "CHANGE" | "MODIFY" => {
                let old = if verb == "CHANGE" { self.name()? } else { Words(self.0).name()? };
                self.column().map(|(column, spot)| vec![Edit::Redefine(old, column, spot)])?
            }
            _ => Vec::new(),
        })
    }
}

impl Scope {
    pub async fn read(connection: &mut Connection, tables: Vec<String>) -> Result<Scope> {
        Ok(Scope {
            database: connection.address.database.clone(),
            tables,
            ignores_case: connection.ignores_case().await?,
            charsets: Charsets::read(connection).await?,
        })
    }

    pub fn is_same(&self, one: &str, other: &str) -> bool {
        one == other || (self.ignores_case && one.to_lowercase() == other.to_lowercase())
    }

    /// As a `Cascade` has it.
    pub fn qualified(&self, database: &str, table: &str) -> String {
        qualified(self.is_same(database, &self.database), database, table)
    }

    pub fn table(&self, database: &str, name: &str) -> Option<&String> {
        self.tables
            .iter()
            .find(|table| self.is_same(database, &self.database) && self.is_same(table, name))
    }

    /// The statement is in its session's character set.
    pub fn effects_of(&self, query: &QueryEvent<'_>) -> Vec<(String, Effect)> {
        let variable = query.status_vars().get_status_var(StatusVarKey::Charset);
        let collation = match variable.as_ref().map(|variable| variable.get_value()) {
            Some(Ok(StatusVarVal::Charset { charset_client, .. })) => Some(charset_client),
            _ => None,
        };
        let sql = self.charsets.of_collation(collation).decode(query.query_raw()).ok();
        let is_exact = sql.is_some() || query.query_raw().is_ascii();
        let doubted = |effect| match effect {
            Effect::Altered(_) | Effect::Replaced(_) if !is_exact => Effect::Replaced(None),
            effect => effect,
        };
        let effects = self.effects(&sql.unwrap_or_else(|| query.query()), &query.schema());
        effects.into_iter().map(|(table, effect)| (table, doubted(effect))).collect()
    }

    /// `default` is the database that the statement's session was using.
    fn effects(&self, sql: &str, default: &str) -> Vec<(String, Effect)> {
        let each = |tables: Vec<&String>, effects: &[Effect]| {
            Vec::from_iter(tables.into_iter().flat_map(|table| {
                effects.iter().map(move |effect| (table.clone(), effect.clone()))
            }))
        };
        let (unknown, dropped) =
            ([Effect::Replaced(None)], [Effect::Emptied, Effect::Replaced(None)]);
        let renamed = [Effect::Refilled, Effect::Replaced(None)];
        let Some(tokens) = tokens(sql) else {
            return each(
                self.tables.iter().filter(|table| sql.contains(*table)).collect(),
                &unknown,
            );
        };
        let next = |words: &mut Words<'_>| {
            words.table().and_then(|(database, name)| {
                self.table(database.as_deref().unwrap_or(default), &name)
            })
        };
        let mentioned = |mut words: Words<'_>| {
            let mut tables = Vec::from_iter(
                std::iter::from_fn(|| (!words.0.is_empty()).then(|| next(&mut words))).flatten(),
            );
            tables.sort();
            tables.dedup();
            tables
        };
        let mut words = Words(&tokens);
        let verb = words.name().unwrap_or_default().to_uppercase();
        // Elsewhere `tables` is a name.
        let is_table = words.take(&["TABLE"])
            || (["DROP", "RENAME"].contains(&&*verb) && words.take(&["TABLES"]));
        let is_database = !is_table && words.take(&["DATABASE", "SCHEMA"]);
        words.skip(&[
            "IF",
            "NOT",
            "EXISTS",
            "LOW_PRIORITY",
            "HIGH_PRIORITY",
            "DELAYED",
            "IGNORE",
            "INTO",
        ]);
        match verb.as_str() {
            "TRUNCATE" => each(Vec::from_iter(next(&mut words)), &[Effect::Emptied]),
            "INSERT" | "REPLACE" => each(Vec::from_iter(next(&mut words)), &[Effect::Written]),
            "UPDATE" | "DELETE" | "LOAD" | "WITH" => each(mentioned(words), &[Effect::Written]),
            "DROP"
                if is_database
                    && words.name().is_some_and(|name| self.is_same(&name, &self.database)) =>
            {
                each(self.tables.iter().collect(), &dropped)
            }
            "DROP" if is_table => each(mentioned(words), &dropped),
            "RENAME" if is_table => each(mentioned(words), &renamed),
            // It is logged even where the table exists.
            "CREATE" if is_table && Words(&tokens[2..]).is_at(&["IF"]) => {
                each(Vec::from_iter(next(&mut words)), &[])
            }
            "CREATE" if is_table => {
                let (table, mut columns) = (next(&mut words), words.columns());
                // So MySQL writes one from its catalog, as it does for a CREATE TABLE with a SELECT.
                if sql.contains(" (\n  ") {
                    columns.iter_mut().flatten().for_each(Named::doubt_labels);
                }
                each(Vec::from_iter(table), &[Effect::Replaced(columns)])
            }
            "ALTER" if is_table => {
                let table = Vec::from_iter(next(&mut words));
                let clauses = words.clauses();
                if clauses.iter().any(Words::moves_rows) {
                    return each(mentioned(Words(&tokens)), &[Effect::Refilled]);
                }
                if clauses.iter().any(Words::renames_table) {
                    return each(mentioned(Words(&tokens)), &renamed);
                }
                match clauses.into_iter().map(Words::edits).collect::<Option<Vec<_>>>() {
                    Some(edits) => each(table, &[Effect::Altered(edits.concat())]),
                    None => each(mentioned(Words(&tokens)), &unknown),
                }
            }
            _ => Vec::new(),
        }
    }
}
