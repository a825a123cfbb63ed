//! Migrations after which pgwake's own settings would make the application's statements fail.

use super::*;

const TABLES: &str = "
    create table item (id int primary key, n int); insert into item values (1, 1);
    create table event (id int primary key, n int) partition by list (id);
    create table event_1 partition of event default; insert into event values (1, 1);
    create table calm (id int primary key)";

async fn until_it_works(db: &Postgres, table: &str) {
    let statements = format!("update {table} set n = n + 1; delete from {table} where id = 0");
    let session = db.session().await;
    eventually(&statements, async || session.run(&statements).await.is_ok()).await;
}

/// Each case has a table, a migration, why the table is queried, and the way back.
async fn check(before_enable: &str, cases: &[(&str, &str, &str, &str)]) {
    let (db, mut wake) = unprivileged(&format!("{TABLES}; {before_enable}"), &[]).await;
    let identities = "array(select concat(relname, relreplident) from pg_class
                            where relname in ('item', 'event', 'event_1') order by 1)";
    let mut calm = wake.visitor().await.subscribed(json!({"subsets": [{"table": "calm"}]})).await;
    for &(table, migration, cause, undo) in cases {
        let request = json!({"subsets": [{"table": table}]});
        let mut live = wake.visitor().await.subscribed(request.clone()).await;
        let mut away = wake.visitor().await.subscribed(request.clone()).await;
        db.migrate(migration).await;
        until_it_works(&db, table).await;
        live.until_heard("queried").await;
        live.converge(&db, table).await;
        let changes = merged(&request, json!({"snapshot": false}));
        let error = wake.visitor().await.subscribed(changes).await.error(table);
        assert_mentions(error["message"].as_str().unwrap(), cause);
        wake.until_printed(cause).await;

        db.migrate(undo).await;
        db.until(&format!("pgwake.has_joined('{table}'::regclass)")).await;
        db.until(&format!("{identities} = '{{event_1f,eventf,itemf}}'")).await;
        live.subscribe(request.clone()).await;
        db.run(&format!("update {table} set n = n + 1")).await;
        live.converge(&db, table).await;
        away.resume().await;
        away.subscribe(request).await;
        assert_eq!(away.rows(table), db.rows(table).await, "{migration}");
        wake.until_printed(&format!("table {table} is followed again")).await;
    }
    db.run("insert into calm values (1)").await;
    calm.converge(&db, "calm").await;
    assert_eq!(calm.resets(), ["new"]);

    wake.stop().await;
    wake.succeeds(&["uninstall"]).await;
    assert_eq!(db.value(identities).await, json!(["event_1d", "eventd", "itemd"]));
}

fn has_virtual_columns() -> bool {
    let output = std::process::Command::new(pg_bin().join("postgres")).arg("-V").output().unwrap();
    let version = String::from_utf8(output.stdout).unwrap();
    let major = version.split(|c: char| !c.is_ascii_digit()).find(|part| !part.is_empty());
    major.unwrap().parse::<u32>().unwrap() >= 18
}

#[tokio::test]
async fn a_virtual_column_takes_the_table_out_of_the_stream_until_it_is_gone_or_stored() {
    if !has_virtual_columns() {
        return;
    }
    let cases = [
        (
            "item",
            "alter table item add next int generated always as (n + 1)",
            "add it again with STORED",
            "alter table item drop next, add next int generated always as (n + 1) stored",
        ),
        (
            "event",
            "alter table event add next int generated always as (n + 1)",
            "add it again with STORED",
            "alter table event drop next",
        ),
    ];
    check("", &cases).await;
}

#[tokio::test]
async fn a_publication_that_did_without_a_full_identity_outlasts_generated_columns() {
    if !has_virtual_columns() {
        return;
    }
    let cases = [
        (
            "event",
            "alter table event add next int generated always as (n + 1)",
            "add it again with STORED",
            "alter table event drop next",
        ),
        (
            "item",
            "alter table item add next int generated always as (n + 1) stored",
            "publication plain",
            "alter publication plain set (publish_generated_columns = stored)",
        ),
    ];
    let publications = "create publication plain for table item;
        create publication whole for table event with (publish_generated_columns = stored)";
    check(publications, &cases).await;
}

#[tokio::test]
async fn a_later_column_list_or_the_loss_of_key_and_identity_leaves_the_application_working() {
    let cases = [
        (
            "item",
            "create publication ids for table item (id)",
            "publication ids",
            "drop publication ids",
        ),
        (
            "event",
            "create publication leaf for table event_1 (id)",
            "publication leaf",
            "alter publication leaf set table event_1; drop publication leaf",
        ),
        (
            "item",
            "alter table item drop constraint item_pkey, replica identity default",
            "no primary key",
            "alter table item add primary key (id)",
        ),
    ];
    check("", &cases).await;
}

#[tokio::test]
async fn what_pgwake_left_on_a_disabled_table_gives_way_too() {
    let (db, wake) = unprivileged(
        "create table item (id int primary key, n int); insert into item values (1, 1)",
        &[],
    )
    .await;
    wake.succeeds(&["disable", "item"]).await;
    db.migrate("create publication ids for table item (id)").await;
    until_it_works(&db, "item").await;
    wake.until_printed("table public.item has its former replica identity again").await;

    db.migrate(r#"alter table item rename "curTxnId" to cur_txn_id"#).await;
    until_it_works(&db, "item").await;
    wake.until_printed("a version column of table public.item was renamed").await;
}
