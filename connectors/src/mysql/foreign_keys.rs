//! The foreign keys, as MySQL has them today.

use super::cascade::{Cascade, Cascades, Outcome};
use super::catalog::name_is;
use super::connection::Connection;
use anyhow::Result;
use pgwake_protocol::Action;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

/// One column of a foreign key: its table, its name and its two rules, and then the column and what it refers to.
type Part = (String, String, String, String, String, String, String, String);
/// By the names of their tables and their own, as they are compared: those as they are written, and the place.
type Columns = HashMap<(String, String), (String, String, usize)>;

/// Its fields are those of a [`Cascade`].
pub struct Reference {
    pub child: String,
    pub columns: Vec<String>,
    pub parent: String,
    pub parent_columns: Vec<String>,
    places: Vec<usize>,
    pub on_delete: Action,
    pub on_update: Action,
}

/// As a `Cascade` has it.
pub fn qualified(own_database: bool, database: &str, table: &str) -> String {
    if own_database { table.into() } else { format!("{database}.{table}") }
}

/// InnoDB takes `SET DEFAULT` for `RESTRICT`.
fn action(rule: &str) -> Action {
    match rule {
        "CASCADE" => Action::Cascade,
        "SET NULL" => Action::SetNull,
        "NO ACTION" => Action::NoAction,
        _ => Action::Restrict,
    }
}

fn outcome(action: Action, is_on_delete: bool) -> Option<Outcome> {
    match action {
        Action::Cascade if is_on_delete => Some(Outcome::Deleted),
        Action::Cascade => Some(Outcome::Updated),
        Action::SetNull => Some(Outcome::SetNull),
        _ => None,
    }
}

impl Reference {
    fn cascades(&self) -> impl Iterator<Item = Cascade> {
        [(true, self.on_delete), (false, self.on_update)].into_iter().filter_map(
            |(is_on_delete, action)| {
                Some(Cascade {
                    outcome: outcome(action, is_on_delete)?,
                    parent: self.parent.clone(),
                    parent_columns: self.parent_columns.clone(),
                    places: self.places.clone(),
                    is_on_delete,
                    child: self.child.clone(),
                    columns: self.columns.clone(),
                })
            },
        )
    }
}

/// Of the connection's database, and of any other from which changes cascade to it.
pub async fn read(connection: &mut Connection) -> Result<(Vec<Reference>, Cascades)> {
    let ignores_case = connection.ignores_case().await?;
    let folded = |name: &str| if ignores_case { name.to_lowercase() } else { name.to_owned() };
    let own = folded(&connection.address.database);
    let (mut databases, mut waiting) = (BTreeMap::new(), vec![own.clone()]);
    while let Some(database) = waiting.pop() {
        if let Entry::Vacant(entry) = databases.entry(database) {
            let parts = parts(connection, entry.key()).await?;
            let cascades = |part: &&Part| {
                [&part.2, &part.3].iter().any(|rule| outcome(action(rule), true).is_some())
            };
            waiting.extend(parts.iter().filter(cascades).map(|part| folded(&part.5)));
            entry.insert(parts);
        }
    }
    let mut known = HashMap::<&String, Columns>::new();
    for database in databases.keys().filter(|_| !databases[&own].is_empty()) {
        let sql = format!(
            "SELECT table_name, column_name, ordinal_position - 1 FROM information_schema.columns WHERE {}",
            name_is("table_schema", database)
        );
        let rows: Vec<(String, String, usize)> = connection.rows(&sql).await?;
        known.insert(
            database,
            rows.into_iter().map(|row| ((folded(&row.0), row.1.to_lowercase()), row)).collect(),
        );
    }
    let mut references = Vec::new();
    for (database, parts) in &databases {
        for key in parts.chunk_by(|one, other| (&one.0, &one.1) == (&other.0, &other.1)) {
            let (child, _, on_delete, on_update, _, parent_database, parent, _) = &key[0];
            let parent_database = folded(parent_database);
            let find = |part: &Part| {
                known.get(&parent_database)?.get(&(folded(parent), part.7.to_lowercase()))
            };
            let found: Vec<_> = key.iter().map(find).collect::<Option<_>>().unwrap_or_default();
            let parent = found.first().map_or(parent, |column| &column.0);
            references.push(Reference {
                child: qualified(*database == own, database, child),
                columns: key.iter().map(|part| part.4.clone()).collect(),
                parent: qualified(parent_database == own, &parent_database, parent),
                parent_columns: found.iter().map(|column| column.1.clone()).collect(),
                places: found.iter().map(|column| column.2).collect(),
                on_delete: action(on_delete),
                on_update: action(on_update),
            });
        }
    }
    // MySQL 9.6 has it, and with it off runs cascades outside InnoDB, where they are logged.
    let native: Vec<(String, String)> =
        connection.rows("SHOW GLOBAL VARIABLES LIKE 'innodb_native_foreign_keys'").await?;
    let are_logged = native.iter().any(|(_, value)| value == "OFF");
    let all = references.iter().flat_map(Reference::cascades).collect();
    Ok((references, Cascades { all, are_logged }))
}

async fn parts(connection: &mut Connection, database: &str) -> Result<Vec<Part>> {
    // A key whose parent does not exist has no unique constraint.
    let sql = format!(
        "SELECT k.table_name, k.constraint_name, delete_rule, update_rule, column_name, referenced_table_schema, k.referenced_table_name, referenced_column_name
         FROM information_schema.referential_constraints r JOIN information_schema.key_column_usage k
           ON k.table_name = r.table_name AND k.constraint_name = r.constraint_name AND k.referenced_table_name IS NOT NULL
         WHERE {} AND {} AND unique_constraint_name IS NOT NULL
         ORDER BY 1, 2, ordinal_position",
        name_is("r.constraint_schema", database),
        name_is("k.table_schema", database),
    );
    connection.rows(&sql).await
}
