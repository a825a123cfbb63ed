use crate::permissions::ME;
use crate::support::*;

const THREE_NOTES: &str = "create table note (id int primary key, body text, old text); insert into note select g, 'x' from generate_series(1, 3) g";

#[tokio::test]
async fn two_users_get_only_their_own_rows_as_their_access_changes() {
    let (db, wake) = writable(&format!(
        "create table seat (team int, person text, primary key (team, person)); create table task (id int primary key, team int, title text);
         alter table seat enable row level security; create policy own on seat using (person = {ME});
         alter table task enable row level security; create policy teams on task using (team in (select team from seat));
         insert into seat values (1, 'ann'), (2, 'bob'); insert into task values (1, 1, 'for ann'), (2, 2, 'for bob')"
    ))
    .await;
    let [ann, bob] = ["ann", "bob"].map(|name| {
        let mut device = Device::new(wake.port);
        device.user = Some(name);
        device
    });
    ann.sync().await;
    bob.sync().await;
    bob.run("insert into task (id, team, title) values (3, 2, 'by bob'), (4, 1, 'intruding')");
    bob.sync().await;
    ann.sync().await;
    assert_eq!(bob.conflicts(), ["task insert forbidden"]);
    for (device, ids, foreign) in [(&ann, json!([1]), "bob"), (&bob, json!([2, 3]), "ann")] {
        assert_eq!(
            Value::from_iter(device.query("select id from task").iter().map(|it| it[0].clone())),
            ids
        );
        device.run("pragma wal_checkpoint");
        assert!(
            memchr::memmem::find(
                &std::fs::read(&device.path).unwrap(),
                format!("for {foreign}").as_bytes()
            )
            .is_none()
        );
    }

    ann.run("update task set title = 'unsent'");
    db.run("update seat set team = 2 where person = 'ann'").await;
    ann.sync().await;
    assert_eq!(ann.rows("task"), bob.rows("task"));
    assert_eq!(
        ann.query("select local_row ->> 'title' from pgwake_conflicts"),
        [json!(["unsent"])]
    );

    let mut follower = ann.spawn(&["--follow"]);
    db.run("update task set title = 'followed' where id = 2").await;
    eventually("a change", async || {
        ann.query("select 1 from task where title = 'followed'").len() == 1
    })
    .await;
    db.run("update seat set team = 1 where person = 'ann'").await;
    eventually("the other team's rows", async || ann.query("select id from task") == [json!([1])])
        .await;
    terminate(&mut follower).await;

    let mut mistaken = ann;
    mistaken.user = Some("bob");
    assert_mentions(&mistaken.fails(&[]).await, "the replica of user \"ann\"");
}

#[tokio::test]
async fn a_migration_keeps_unsent_edits_and_the_programs_indexes_and_triggers() {
    let (db, wake) = writable(THREE_NOTES).await;
    let device = Device::synced(wake.port).await;
    device.run(
        "create index by_body on note (body); create index by_old on note (old); create table seen (body text);
         create trigger see after insert on note begin insert into seen values (new.body); end;
         create trigger touch after update on note begin update note set body = body || '!' where id = new.id and id = 3; end;
         update note set body = 'mine', id = 10 where id = 1; update note set old = 'lost', body = 'also' where id = 2; insert into note (id) values (4)",
    );
    db.run("alter table note drop old, add size int not null default 7, add stamp text default 'a' || 'b'").await;
    assert_mentions(&device.sync().await, "\"by_old\" no longer fits");
    assert_eq!(
        device.query("select id, body, size, stamp from note"),
        [
            json!([2, "also", 7, "ab"]),
            json!([3, "x", 7, "ab"]),
            json!([4, null, 7, "ab"]),
            json!([10, "mine", 7, "ab"])
        ]
    );
    assert_eq!(
        device.query("select local_row ->> 'old', code from pgwake_conflicts"),
        [json!(["lost", "schema"])]
    );
    assert_eq!(device.query("select name from pragma_index_list('note')"), [json!(["by_body"])]);

    db.run("update note set size = 8 where id = 3; insert into note (id, body) values (5, 'new')")
        .await;
    device.sync().await;
    device.assert_equals(&db, "note").await;
    assert_eq!(device.query("select count(*) from seen where body = 'new'"), [json!([1])]);

    device.run("insert into note (id) values (6); update note set size = 9 where id = 2");
    db.run("alter table note add must int not null default 0; alter table note alter must drop default").await;
    device.sync().await;
    assert_eq!(device.conflicts(), ["note insert schema", "note update schema"]);
    assert_eq!(db.value("select size from note where id = 2").await, 9);
    device.assert_equals(&db, "note").await;
}

#[tokio::test]
async fn a_lost_log_or_a_lost_grant_keeps_unsent_edits() {
    let (db, mut wake) =
        writable(&format!("{THREE_NOTES}; create table other (id int primary key)")).await;
    let device = Device::synced(wake.port).await;
    device.run("update note set body = 'mine' where id = 1");
    wake.stop().await;
    db.run("delete from note where id = 2; insert into note values (4)").await;
    assert_mentions(&device.fails(&[]).await, "cannot connect");
    db.until("select not active from pg_replication_slots").await;
    db.run("select pg_drop_replication_slot('pgwake')").await;
    wake.start().await;
    assert_mentions(&device.sync().await, "1 sent, 3 received, 0 conflicts");
    device.assert_equals(&db, "note").await;

    device.run("update note set body = 'later' where id = 1");
    db.run("revoke all on note from web").await;
    assert_mentions(&device.sync().await, "1 not sent yet");
    assert_eq!(device.query("select body from note"), [json!(["later"])]);
    assert_mentions(&device.fails(&["note"]).await, "not synced: note");
    db.run("grant all on note to web").await;
    assert_mentions(&device.sync().await, "1 sent");
    device.assert_equals(&db, "note").await;
}

#[tokio::test]
async fn subsets_come_from_flags_or_a_file_and_a_table_that_is_left_out_catches_up_later() {
    let (db, wake) = writable(&format!(
        "{THREE_NOTES}; create table other (id int primary key); insert into other values (1)"
    ))
    .await;
    let device = Device::new(wake.port);
    device.sync_with(&["--where", "note=id >= 2", "--columns", "note=body"]).await;
    assert_eq!(
        device.query("select note.id, other.id from note, other"),
        [json!([2, 1]), json!([3, 1])]
    );
    device.run("update note set id = 0, body = 'left' where id = 2");
    db.run("update note set old = 'hidden' where id = 3").await;
    device.sync_with(&["--where", "note=id >= 2", "--columns", "note=body"]).await;
    assert_eq!(
        device.rows("note"),
        db.rows(r#"(select id, body, "curTxnId", "prvTxnId" from note where id = 3)"#).await
    );
    assert_mentions(&device.fails(&["--where", "note=nope = 1"]).await, "nope");
    assert_eq!(device.rows("note").len(), 1);

    let config = device.path.with_file_name("sync.toml");
    std::fs::write(
        &config,
        "[[subset]]\ntable = 'note'\nwhere = 'body = any ($1)'\nparams = [['left']]\n",
    )
    .unwrap();
    device.run("insert into other (id) values (2)");
    db.run("insert into other values (3)").await;
    assert_mentions(
        &device.sync_with(&["--config", config.to_str().unwrap()]).await,
        "0 sent, 1 received, 0 conflicts; 1 not sent yet",
    );
    assert_eq!(device.query("select id from note"), [json!([0])]);
    // Its own row comes back as part of the amendment.
    assert_mentions(&device.sync_with(&["other"]).await, "1 sent, 2 received");
    device.assert_equals(&db, "other").await;
}

#[tokio::test]
async fn a_narrower_selection_first_sends_what_it_drops_and_a_renamed_table_is_refused() {
    let (db, wake) =
        writable(&format!("{THREE_NOTES}; create table other (id int primary key)")).await;
    let device = Device::new(wake.port);
    assert_mentions(&device.fails(&["--where", "body = 'x'"]).await, "--where takes TABLE=");
    let config = device.path.with_file_name("sync.toml");
    std::fs::write(&config, "[[subset]]\ntable = 'other'").unwrap();
    device.sync_with(&["--config", config.to_str().unwrap(), "note"]).await;
    assert_eq!(device.query("select name from pgwake_tables"), [json!(["note"])]);

    device.run("update note set old = 'kept' where id = 1; alter table note rename to memo");
    assert_mentions(&device.fails(&[]).await, "\"note\" was renamed to \"memo\"");
    device.run("alter table memo rename to note");
    assert_mentions(
        &device.sync_with(&["--columns", "note=body"]).await,
        "1 sent, 3 received, 0 conflicts",
    );
    assert_eq!(db.value("select old from note where id = 1").await, "kept");
}

#[tokio::test]
async fn a_reload_takes_neither_its_own_cascade_for_a_conflict_nor_a_table_for_its_aliases() {
    let (db, mut wake) = writable(
        "create table excluded (id int primary key, code text unique);
         create table c (id int primary key, code text references excluded (code) on update cascade, body text);
         insert into excluded values (1, 'a'); insert into c values (1, 'a'), (2, null)",
    )
    .await;
    let device = Device::synced(wake.port).await;
    device
        .run("update excluded set code = 'b'; update c set code = 'b', body = 'mine' where id = 1");
    wake.stop().await;
    db.until("select not active from pg_replication_slots").await;
    db.run("update c set body = 'theirs' where id = 2; select pg_drop_replication_slot('pgwake')")
        .await;
    wake.start().await;
    assert_mentions(&device.sync().await, "0 conflicts");
    assert_eq!(
        db.value("select json_agg(body order by id) from c").await,
        json!(["mine", "theirs"])
    );
    device.assert_equals(&db, "excluded c").await;
}
