//! A program's own triggers.

use crate::support::*;

#[tokio::test]
async fn a_new_row_that_a_trigger_changes_at_once_is_still_new() {
    let (db, wake) = writable(
        "create table note (id int primary key, body text); create table task (id serial primary key, body text)",
    )
    .await;
    let device = Device::synced(wake.port).await;
    for table in ["note", "task"] {
        device.run(&format!(
            "create trigger touch_{table} after insert on {table} begin update {table} set body = body || '!' where id = new.id; end;
             insert into {table} (id, body) values (7, 'a'); insert into {table} (body) values ('b'), ('c')"
        ));
        assert_mentions(&device.sync().await, "3 sent, 0 received, 0 conflicts");
        let bodies = db.value(&format!("select json_agg(body order by body) from {table}")).await;
        assert_eq!(bodies, json!(["a!", "b!", "c!"]));
        device.assert_equals(&db, table).await;
    }
}

#[tokio::test]
async fn one_that_skips_refuses_or_deletes_stops_the_sync_and_is_named() {
    let (db, wake) = writable(&format!("{NOTE}; insert into note values (1), (2)")).await;
    let device = Device::synced(wake.port).await;
    for (trigger, change, message) in [
        (
            "before update on note begin select raise(ignore)",
            "update note set body = 'a'",
            "RAISE(IGNORE)",
        ),
        (
            "before delete on note begin select raise(ignore)",
            "delete from note where id = 2",
            "RAISE(IGNORE)",
        ),
        (
            "after update on note begin select raise(abort, 'no')",
            "update note set body = 'b'",
            "triggers (mine)",
        ),
        (
            "after update on note begin delete from note",
            "update note set body = 'c'",
            "trigger \"mine\" deletes",
        ),
        ("before delete on note begin select raise(ignore)", "truncate note", "RAISE(IGNORE)"),
    ] {
        device.run(&format!("create trigger mine {trigger}; end"));
        db.run(change).await;
        assert_mentions(&device.fails(&[]).await, message);
        device.run("drop trigger mine");
        device.sync().await;
        device.assert_equals(&db, "note").await;
    }
}
