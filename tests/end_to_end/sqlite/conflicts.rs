use crate::support::*;

const SCHEMA: &str = "
    create table note (id int primary key, body text check (body <> 'bad'), other text);
    create table reply (id int primary key, note int references note on delete cascade, body text);
    insert into note select g, 'x' from generate_series(1, 9) g; insert into reply values (1, 9, 'x')";

async fn contested() -> (Postgres, Sidecar, Device) {
    let (db, wake) = writable(SCHEMA).await;
    let device = Device::synced(wake.port).await;
    db.run(
        "update note set body = 'theirs', other = 'theirs' where id in (1, 3); delete from note where id in (2, 4);
         update note set body = 'same' where id = 5; insert into note values (20, 'theirs'); update reply set body = 'theirs'",
    )
    .await;
    device.run(
        "update note set body = 'mine' where id in (1, 2, 7); delete from note where id in (3, 4, 9); update note set body = 'same' where id = 5;
         update note set body = 'bad' where id = 6; insert into note (id, body) values (20, 'mine'); insert into reply (id, note) values (2, 20)",
    );
    (db, wake, device)
}

#[tokio::test]
async fn the_servers_row_wins_and_the_local_one_is_kept_with_what_built_on_it() {
    let (db, _wake, device) = contested().await;
    assert_mentions(&device.sync().await, "9 conflicts (see the table pgwake_conflicts)");
    assert_eq!(
        device.conflicts(),
        [
            "note delete conflict",
            "note delete conflict",
            "note delete dependent",
            "note insert conflict",
            "note update conflict",
            "note update conflict",
            "note update constraint",
            "reply delete conflict",
            "reply insert dependent"
        ]
    );
    let kept = "select local_row ->> 'body', base_row ->> 'body', reason from pgwake_conflicts where code = 'constraint'";
    assert_eq!(
        device.query(kept),
        [json!([
            "bad",
            "x",
            "new row for relation \"note\" violates check constraint \"note_body_check\""
        ])]
    );
    let bodies = json!({"1": "theirs", "3": "theirs", "5": "same", "6": "x", "7": "mine", "8": "x", "9": "x", "20": "theirs"});
    assert_eq!(db.value("select json_object_agg(id, body) from note").await, bodies);
    device.assert_equals(&db, "note reply").await;
    assert_mentions(&device.sync().await, "0 sent, 0 received, 0 conflicts");
}

#[tokio::test]
async fn on_request_the_local_row_is_written_over_the_servers() {
    let (db, _wake, device) = contested().await;
    assert_mentions(
        &device.sync_with(&["--on-conflict", "local"]).await,
        "5 of the server's rows overwritten",
    );
    assert_eq!(device.conflicts(), ["note update constraint"]);
    let bodies = json!({"1": "mine", "2": "mine", "5": "same", "6": "x", "7": "mine", "8": "x", "20": "mine"});
    assert_eq!(db.value("select json_object_agg(id, concat(body, other)) from note").await, bodies);
    assert_eq!(db.value("select array_agg(id) from reply").await, json!([2]));
    device.assert_equals(&db, "note reply").await;
}

#[tokio::test]
async fn refused_rows_among_thousands_hold_back_no_other() {
    let (db, wake) = writable(&format!(
        "{SCHEMA}; alter table reply alter constraint reply_note_fkey deferrable initially deferred"
    ))
    .await;
    let device = Device::synced(wake.port).await;
    device.run(
        "pragma foreign_keys = off;
         with recursive n (i) as (select 100 union all select i + 1 from n where i < 2599)
         insert into note (id, body) select i, iif(i % 500 = 0, 'bad', 'good') from n;
         insert into reply (id, note) select id, iif(id = 110, -1, 1) from note where id between 100 and 119;
         insert into note (id, body) values (50, hex(zeroblob(5000000)))",
    );
    assert_mentions(&device.sync().await, "2514 sent, 0 received, 7 conflicts");
    assert_eq!(
        device.conflicts()[4..],
        ["note insert constraint", "note insert too_large", "reply insert constraint"]
    );
    device.assert_equals(&db, "note reply").await;
}

#[tokio::test]
async fn a_row_that_builds_on_two_refused_edits_goes_with_either() {
    let (db, wake) = writable(
        "create table slot (id int primary key, rank int unique); create table tag (id int primary key, name text);
         create table pair (id int primary key, slot int references slot, tag int references tag); insert into slot values (1, 1)",
    )
    .await;
    let device = Device::synced(wake.port).await;
    // The new slot is refused until the old one has moved, and someone else takes the tag's key.
    device.run(
        "insert into slot (id, rank) values (2, 1); update slot set rank = 5 where id = 1;
         insert into tag (id, name) values (1, 'mine'); insert into pair (id, slot, tag) values (1, 2, 1)",
    );
    db.run("insert into tag values (1, 'theirs')").await;
    device.sync().await;
    assert_eq!(device.conflicts(), ["pair insert dependent", "tag insert conflict"]);
    device.assert_equals(&db, "slot tag pair").await;
}

#[tokio::test]
async fn an_edit_from_before_a_backfill_is_a_conflict() {
    let (db, wake) = writable(SCHEMA).await;
    let device = Device::synced(wake.port).await;
    device.run(
        "update note set body = 'mine' where id = 1; update note set other = 'mine' where id = 2",
    );
    db.run("alter table note disable trigger user; update note set body = 'filled'; alter table note enable trigger user")
        .await;
    device.sync().await;
    assert_eq!(device.conflicts(), ["note update conflict"]);
    let rows = "select json_agg(array[body, other] order by id) from note where id < 3";
    assert_eq!(db.value(rows).await, json!([["filled", null], ["filled", "mine"]]));
}

#[tokio::test]
async fn a_conflict_brings_the_servers_generated_columns() {
    let (db, wake) = writable(
        "create table item (id int primary key, n int, twice int generated always as (n * 2) stored);
         insert into item values (1, 1)",
    )
    .await;
    let device = Device::synced(wake.port).await;
    device.run("update item set n = 2");
    db.run("update item set n = 3").await;
    device.sync().await;
    assert_eq!(device.conflicts(), ["item update conflict"]);
    device.assert_equals(&db, "item").await;
}
