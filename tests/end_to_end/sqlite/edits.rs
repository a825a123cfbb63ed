use super::{audited, operations};
use crate::support::*;

#[tokio::test]
async fn edits_of_a_row_go_up_as_one_and_nothing_comes_back_or_goes_twice() {
    let (db, wake) =
        audited(&format!("{NOTE}; insert into note select g, 'x' from generate_series(1, 7) g"))
            .await;
    let device = Device::new(wake.port);
    assert_mentions(&device.sync().await, "0 sent, 7 received");
    device.run(
        "update note set body = 'a' where id = 1; update note set body = 'b', id = 10 where id = 1; update note set id = 11 where id = 10;
         insert into note (id) values (20); update note set id = 21 where id = 20; delete from note where id = 21;
         update note set body = 'y' where id = 2; update note set body = 'x' where id = 2;
         insert or ignore into note (id) values (3);
         insert or replace into note (id, body) values (4, 'replaced');
         update or replace note set id = 6 where id = 5",
    );
    db.run("insert into note values (30)").await;
    operations(&db).await;
    assert_mentions(&device.sync().await, "4 sent, 1 received, 0 conflicts");
    assert_eq!(
        operations(&db).await,
        json!(["note UPDATE", "note UPDATE", "note DELETE", "note UPDATE"])
    );
    assert_eq!(
        db.value("select json_object_agg(id, body) from note").await,
        json!({"11": "b", "2": "x", "3": "x", "4": "replaced", "6": "x", "7": "x", "30": null})
    );
    device.assert_equals(&db, "note").await;
    assert_mentions(&device.sync().await, "0 sent, 0 received");

    device.run(
        "update note set id = -id where id in (4, 11); update note set id = 15 + id where id < 0",
    );
    device.sync().await;
    assert_eq!(
        db.value("select array_agg(body order by id) from note where id in (4, 11)").await,
        json!(["b", "replaced"])
    );
    device.run("delete from note");
    assert_mentions(&device.sync().await, "7 sent");
    assert_eq!(db.value("select count(*) from note").await, 0);
}

#[tokio::test]
async fn edits_go_in_an_order_that_foreign_keys_and_unique_indexes_accept() {
    let (db, wake) = writable(
        "create table team (id int primary key, lead int, rank int unique);
         create table person (id int primary key, team int not null references team, boss int references person);
         alter table team add foreign key (lead) references person;
         create table badge (person int references person on update cascade on delete cascade, name text, level int, primary key (person, name));
         insert into team select g, null, g from generate_series(11, 30) g",
    )
    .await;
    let device = Device::synced(wake.port).await;
    for edits in [
        "insert into badge (person, name) values (3, 'a'), (2, 'b');
         insert into person (id, team, boss) values (3, 1, 2), (2, 1, 1), (1, 1, 1); insert into team (id, lead) values (1, 3)",
        "update badge set level = 1; update person set id = 20 where id = 2; update person set boss = 20 where boss = 2",
        "update team set rank = rank + 1",
        "delete from team where id = 1; delete from person",
    ] {
        device.run(&format!("pragma foreign_keys = on; begin; {edits}; commit"));
        let wanted = ["id, lead, rank from team", "id, team, boss from person", "person, name, level from badge"].map(|it| format!("select {it} order by 1"));
        let before = wanted.each_ref().map(|sql| device.query(sql));
        assert_mentions(&device.sync().await, "0 conflicts");
        assert_eq!(wanted.each_ref().map(|sql| device.query(sql)), before, "{edits}");
        device.assert_equals(&db, "team person badge").await;
    }
}

#[tokio::test]
async fn the_server_numbers_new_rows_and_references_follow() {
    let (db, wake) = writable(
        "create table invoice (id int generated always as identity primary key, name text, total int not null default 0, copy_of int references invoice);
         create table line (invoice int references invoice, n int, amount int, primary key (invoice, n));
         create table remark (id bigserial primary key, invoice int, n int, foreign key (invoice, n) references line);
         create function add_up() returns trigger language plpgsql as $$ begin
             update invoice set total = (select coalesce(sum(amount), 0) from line where invoice = id) where id in (old.invoice, new.invoice);
             return null; end $$;
         create trigger add_up after insert or update or delete on line for each row execute function add_up()",
    )
    .await;
    let devices = [Device::synced(wake.port).await, Device::synced(wake.port).await];
    for (device, amount) in devices.iter().zip([1, 10]) {
        device.run(&format!(
            "insert into invoice (name) values ('by {amount}'); update invoice set copy_of = id;
             insert into line (invoice, n, amount) select last_insert_rowid(), 1, {amount};
             insert into line (invoice, n, amount) select id, 2, {amount} from invoice;
             insert into remark (invoice, n) select invoice, n from line where n = 2"
        ));
    }
    for device in [&devices[0], &devices[1], &devices[0]] {
        assert_mentions(&device.sync().await, "0 conflicts");
        device.assert_equals(&db, "invoice line remark").await;
    }
    let totals = "select name, total, copy_of = invoice.id from invoice join remark on invoice = invoice.id order by 1";
    assert_eq!(devices[0].query(totals), [json!(["by 1", 2, 1]), json!(["by 10", 20, 1])]);

    // By a program that still has the provisional number. The trigger's change to the invoice is no conflict.
    devices[1].run("pragma foreign_keys = off; insert into line (invoice, n, amount) select provisional, 3, 5 from pgwake_keys where table_name = 'invoice'");
    devices[1].run("delete from remark where invoice = 1; delete from line where invoice = 1; delete from invoice where id = 1");
    assert_mentions(&devices[1].sync().await, "5 sent, 0 received, 0 conflicts");
    assert_eq!(db.value("select array_agg(total) from invoice").await, json!([25]));
}

#[tokio::test]
async fn a_table_that_is_not_writable_refuses_at_once_until_it_is() {
    let (db, wake) = writable(&format!(
        "{NOTE}; insert into note values (1); revoke insert, update, delete on note from web"
    ))
    .await;
    let device = Device::synced(wake.port).await;
    for sql in [
        "insert or replace into note (id) values (2)",
        "update note set body = 'x'",
        "delete from note",
    ] {
        assert_mentions(&device.db.execute_batch(sql).unwrap_err().to_string(), "not writable");
    }
    db.run("update note set body = 'theirs'; grant update (body) on note to web").await;
    assert_mentions(&device.sync().await, "1 received");
    device.run("update note set body = body || ' and mine'");
    device.sync().await;
    assert_eq!(db.value("select body from note").await, "theirs and mine");
}

#[tokio::test]
async fn following_syncs_both_ways_across_a_restart() {
    let (db, mut wake) = writable(NOTE).await;
    let device = Device::synced(wake.port).await;
    let mut follower = device.spawn(&["--follow"]);
    for round in 0..2 {
        db.run(&format!("insert into note select {round} * 10000 + g, repeat('x', 1000) from generate_series(1, 2000) g")).await;
        for count in 0..30 {
            device.run(&format!(
                "insert or replace into note (id, body) values (0, '{round} {count}')"
            ));
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        db.until(&format!("exists (select from note where body = '{round} 29')")).await;
        eventually("the file to be equal", async || device.rows("note") == db.rows("note").await)
            .await;
        assert_mentions(&device.fails(&[]).await, "another pgwake-connect");
        wake.kill().await;
        wake.start().await;
    }
    assert!(terminate(&mut follower).await.success());
    assert!(device.conflicts().is_empty());
}

#[tokio::test]
async fn a_unique_column_is_shifted_whatever_the_order_of_its_rows() {
    let (db, wake) = writable(
        "create table card (id int primary key, board int, rank int, unique (board, rank));
         insert into card select g, g % 2, row_number() over (partition by g % 2 order by md5(g::text)) from generate_series(1, 200) g",
    )
    .await;
    let device = Device::synced(wake.port).await;
    device.run("update card set rank = rank + 1");
    assert_mentions(&device.sync().await, "200 sent, 0 received, 0 conflicts");
    device.assert_equals(&db, "card").await;
}

#[tokio::test]
async fn a_replace_keeps_a_required_value_that_the_server_made() {
    let (db, wake) = writable(
        "create table note (id int primary key, body text, owner text not null default 'a' || 'b'); insert into note values (1)",
    )
    .await;
    let device = Device::synced(wake.port).await;
    device.run("insert or replace into note (id, body) values (1, 'replaced')");
    assert_mentions(&device.sync().await, "1 sent, 0 received, 0 conflicts");
    assert_eq!(db.value("select body || owner from note").await, "replacedab");
    device.assert_equals(&db, "note").await;
}
