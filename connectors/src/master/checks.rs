//! All that keeps a MySQL server from being a master, in one message, each with what mends it.

use super::catalog::Catalog;
use super::database::binlog_status;
use super::ledger;
use super::options::Tables;
use super::table::public_name;
use crate::mysql::cascade::reach;
use crate::mysql::connection::{Connection, Refusal, Setting, quoted};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;

const SETTINGS: [Setting; 2] = [
    ("binlog_order_commits", "ON", "SET PERSIST binlog_order_commits = ON"),
    ("log_slave_updates", "ON", "start mysqld with --log-replica-updates=ON"),
];

struct Checks<'a> {
    connection: &'a mut Connection,
    /// As in a `GRANT`.
    user: String,
    database: String,
    faults: Vec<String>,
}

/// `None` if it was denied.
fn unless_denied<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(Refusal::is_denial) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// It also makes the ledger. With `checks_tables`, each table must be fit to serve.
pub async fn run(connection: &mut Connection, tables: &Tables, checks_tables: bool) -> Result<()> {
    let account = connection.value("SELECT current_user()").await?;
    let (name, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    let (user, database) =
        (format!("{}@{}", quoted(name), quoted(host)), quoted(&connection.address.database));
    let faults = connection.unfit_settings(&SETTINGS).await?;
    let mut checks = Checks { connection, user, database, faults };
    checks.binlog().await?;
    if checks_tables {
        checks.tables(tables).await?;
    }
    if !tables.writable.is_empty() {
        checks.ledger().await?;
    }
    ensure!(
        checks.faults.is_empty(),
        "MySQL is not ready to be a master:\n  {}",
        checks.faults.join("\n  ")
    );
    Ok(())
}

impl Checks<'_> {
    fn lacks(&mut self, cause: &str, privileges: &str, object: &str) {
        self.faults.push(format!("{cause}: GRANT {privileges} ON {object} TO {}", self.user));
    }

    async fn binlog(&mut self) -> Result<()> {
        let address = self.connection.address.clone();
        // It takes the same privilege as reading the binlog, and works without one.
        let may_read = unless_denied(self.connection.run("SHOW REPLICAS").await)?.is_some();
        let status = match self.connection.value("SELECT @@log_bin").await? == "1" {
            true => unless_denied(binlog_status(self.connection).await)?,
            false => Some(Default::default()),
        };
        if !may_read || status.is_none() {
            self.lacks(
                "the user may not read the binlog",
                "REPLICATION SLAVE, REPLICATION CLIENT",
                "*.*",
            );
        }
        let (.., only, ignored) = status.unwrap_or_default();
        let has = |list: &str| list.split(',').any(|name| name == address.database);
        if has(&ignored) || !(only.is_empty() || has(&only)) {
            self.faults.push("the binlog leaves this database out: start mysqld without --binlog-do-db and --binlog-ignore-db".into());
        }
        Ok(())
    }

    async fn tables(&mut self, tables: &Tables) -> Result<()> {
        let catalog = Catalog::read(self.connection, tables).await?;
        let hidden = catalog
            .cascades
            .all
            .iter()
            .filter(|cascade| cascade.places.is_empty() && !catalog.cascades.are_logged);
        let below_hidden = reach(&catalog.cascades.all, hidden.clone());
        for parent in BTreeSet::from_iter(hidden.map(|cascade| &cascade.parent)) {
            let (database, table) =
                parent.split_once('.').unwrap_or((&catalog.scope.database, parent));
            let cause =
                format!("the user may not see table \"{parent}\", from which changes cascade");
            self.lacks(&cause, "SELECT", &format!("{}.{}", quoted(database), quoted(table)));
        }
        for name in &tables.all {
            let table = catalog
                .scope
                .tables
                .iter()
                .find(|own| catalog.scope.is_same(own, name))
                .unwrap_or(name);
            let column = catalog.table(table).map(|table| &table.columns[table.key[0]].name);
            let is_granted = self.grants(table, column, tables.writable.contains(name)).await?;
            let fault = catalog
                .served(&public_name(table))
                .err()
                .filter(|_| is_granted && !below_hidden.contains(table));
            self.faults.extend(fault.map(|fault| fault.message));
        }
        Ok(())
    }

    /// Tries statements that do nothing, since grants may come from roles and patterns.
    async fn grants(
        &mut self,
        table: &str,
        column: Option<&String>,
        is_writable: bool,
    ) -> Result<bool> {
        let (name, column) = (quoted(table), column.map(|name| quoted(name)));
        let mut trials = vec![format!("SELECT * FROM {name} WHERE false")];
        if let Some(column) = column.filter(|_| is_writable) {
            trials.push(format!(
                "EXPLAIN INSERT INTO {name} ({column}) SELECT {column} FROM {name} WHERE false"
            ));
            trials.push(format!("EXPLAIN UPDATE {name} SET {column} = {column} WHERE false"));
            trials.extend(
                (table != ledger::TABLE).then(|| format!("EXPLAIN DELETE FROM {name} WHERE false")),
            );
        }
        for sql in trials {
            let outcome = self.connection.run(&sql).await;
            if outcome.is_err_and(|error| error.downcast_ref().is_some_and(Refusal::is_denial)) {
                let (verb, privileges) = if is_writable {
                    ("write", "SELECT, INSERT, UPDATE, DELETE")
                } else {
                    ("read", "SELECT")
                };
                self.lacks(
                    &format!("the user may not {verb} table \"{table}\", if that exists"),
                    privileges,
                    &format!("{}.{name}", self.database),
                );
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn ledger(&mut self) -> Result<()> {
        match unless_denied(ledger::provide(self.connection).await)? {
            Some(true) => {}
            Some(false) => self.faults.push(format!(
                "table \"{}\" is a newer version's, or not ours: upgrade, or rename it",
                ledger::TABLE
            )),
            None => {
                let object = format!("{}.{}", self.database, ledger::TABLE);
                self.lacks(
                    "the user may not make the ledger of writes",
                    "CREATE, SELECT, INSERT, UPDATE",
                    &object,
                );
                return Ok(());
            }
        }
        self.grants(ledger::TABLE, Some(&"id".into()), true).await.map(drop)
    }
}
