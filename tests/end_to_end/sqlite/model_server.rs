//! What the model's files sync with. `audit.change` has every change that its tables went through.

use super::audited;
use crate::support::*;
use fastrand::Rng;

const SCHEMA: &str = "
    create table parent (id int primary key, birth text, mark text);
    create table child (id serial primary key, parent int not null, birth text, mark text,
        foreign key (parent) references parent (id) on update cascade on delete cascade);
    create table tag (parent int, name int, birth text, mark text, primary key (parent, name),
        foreign key (parent) references parent (id) on update cascade on delete cascade)";
const COLUMNS: [(&str, &str); 3] =
    [("parent", "id"), ("child", "id parent"), ("tag", "parent name")];
/// Each commit reaches the system, and so outlasts a kill.
const MYSQL_FLAGS: &str = "--gtid-mode=OFF --innodb-flush-log-at-trx-commit=2";

pub enum Server {
    Postgres(Box<(Postgres, Sidecar)>),
    MySql(Box<(MySql, Master)>),
}

fn mysql_audit() -> String {
    let object = |row: &str, columns: &str| {
        let fields = columns
            .split(' ')
            .chain(["birth", "mark"])
            .map(|name| format!("'{name}', {row}.{name}"));
        format!("json_object({})", Vec::from_iter(fields).join(", "))
    };
    let note = "insert into audit.change (author, tab, op, old, new) select @pgwake_sub";
    let mut sql = "create database audit; create table audit.change (n int auto_increment primary key, author text, tab text, op text, old json, new json);".to_owned();
    for (table, columns) in COLUMNS {
        let [old, new] = ["old", "new"].map(|row| object(row, columns));
        for (op, old, new) in
            [("INSERT", "null", &*new), ("UPDATE", &old, &new), ("DELETE", &old, "null")]
        {
            sql += &format!(
                "create trigger {table}_{op} after {op} on {table} for each row {note}, '{table}', '{op}', {old}, {new};"
            );
        }
    }
    // Cascades fire no triggers.
    for (table, columns) in &COLUMNS[1..] {
        let old = object("c", columns);
        let moved = format!("json_set({old}, '$.parent', new.id)");
        for (op, new, only) in [("UPDATE", &*moved, "new.id <> old.id"), ("DELETE", "null", "true")]
        {
            sql += &format!(
                "create trigger {table}_{op}_cascade before {op} on parent for each row
                 {note}, '{table}', '{op}', {old}, {new} from {table} c where c.parent = old.id and {only};"
            );
        }
    }
    sql
}

impl Server {
    pub async fn postgres() -> Server {
        Server::Postgres(audited(SCHEMA).await.into())
    }

    pub async fn mysql() -> Server {
        let schema =
            format!("{}; {}", SCHEMA.replace("serial", "int auto_increment"), mysql_audit());
        Server::MySql(mastered(MYSQL_FLAGS, &schema, "--writable parent,child,tag").await.into())
    }

    pub fn port(&self) -> u16 {
        match self {
            Server::Postgres(both) => both.1.port,
            Server::MySql(both) => both.1.port,
        }
    }

    /// Returns whether it succeeded.
    pub async fn try_run(&self, sql: &str) -> bool {
        match self {
            Server::Postgres(both) => both.0.session().await.run(sql).await.is_ok(),
            Server::MySql(both) => both.0.try_run(sql).await.is_ok(),
        }
    }

    pub async fn rows(&self, table: &str) -> Vec<Value> {
        match self {
            Server::Postgres(both) => both.0.rows(table).await,
            Server::MySql(both) => both.0.rows(table).await,
        }
    }

    /// Kills the master or MySQL, and starts it again. The chaos test does that to pgwake and Postgres.
    pub async fn crash(&mut self, rng: &mut Rng) -> bool {
        let Server::MySql(both) = self else { return false };
        let (db, master) = &mut **both;
        if rng.u8(..3) > 0 {
            master.start().await;
        } else {
            db.kill().await;
            master.until_ready(false).await;
            db.restart(MYSQL_FLAGS).await;
            master.until_ready(true).await;
        }
        true
    }
}
