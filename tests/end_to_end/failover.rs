//! Promoted standbys and restores: the database comes back without some of its past.

use crate::support::*;

const SLOT_SYNC: &str = "hot_standby_feedback = on\nsync_replication_slots = on";

/// A sidecar that knows both hosts. The standby has its slot, where Postgres can do that.
async fn pair() -> (Postgres, Postgres, Sidecar) {
    let (primary, mut wake) = unprivileged(NOTE, &[]).await;
    let syncs = primary.is_at_least(17).await;
    let standby = primary.standby(if syncs { SLOT_SYNC } else { "" });
    let is_synced = "exists (select from pg_replication_slots where synced and not temporary)";
    if syncs {
        eventually("the standby to have the slot", async || {
            primary.run("select pg_log_standby_snapshot()").await;
            standby.holds(is_synced)
        })
        .await;
    }
    wake.stop().await;
    wake.database_url =
        format!("postgres://app@127.0.0.1:{},127.0.0.1:{}/postgres", primary.port, standby.port);
    wake.start().await;
    (primary, standby, wake)
}

#[tokio::test]
async fn a_promoted_standby_reloads_nothing_if_it_has_the_slot() {
    let (primary, standby, mut wake) = pair().await;
    let syncs = primary.is_at_least(17).await;
    if syncs {
        primary.set("synchronized_standby_slots", "standby").await;
    }
    let (mut live, mut away) = (wake.subscriber().await, wake.subscriber().await);
    let write = json!({"id": new_id(), "changes": [insert("note", json!({"id": 1}))]});
    let accepted = live.write_as(write.clone()).await;
    eventually("the standby to catch up", async || standby.holds("exists (select from note)"))
        .await;

    primary.control("stop -m immediate");
    wake.until_ready(false).await;
    standby.control("promote");
    standby.run("insert into note values (2)").await;
    wake.until_ready(true).await;
    for client in [&mut live, &mut away] {
        client.recover().await;
        assert_eq!(client.rows("note"), standby.rows("note").await);
        assert_eq!(client.resets(), if syncs { vec!["new"] } else { vec!["new", "history"] });
    }
    assert_eq!(live.write_as(write).await["xid"], accepted["xid"]);
    live.accepted(&[insert("note", json!({"id": 3}))]).await;
    away.converge(&standby, "note").await;
}

#[tokio::test]
async fn a_standby_that_was_behind_resets_those_who_saw_more() {
    for loses_the_log in [false, true] {
        let (primary, standby, mut wake) = pair().await;
        standby.control("promote");
        primary.run("insert into note values (1)").await;
        // It has the row from a snapshot, so no last transaction of its gives the loss away.
        let mut client = wake.subscriber().await;
        primary.until_durable().await;
        wake.kill().await;
        primary.control("stop -m immediate");
        if loses_the_log {
            wake.lose_log().await;
        }
        standby.run("insert into note values (2); create table noise as select generate_series(1, 50000)").await;
        wake.start().await;
        client.recover().await;
        assert_eq!(client.rows("note"), standby.rows("note").await);
        assert_eq!(client.resets(), ["new", "history"]);
    }
}

/// As when a whole machine goes back to an image, so that the log agrees with the database.
struct Image(LogImage);

impl Image {
    async fn take(db: &Postgres, wake: &mut Sidecar) -> Image {
        wake.stop().await;
        db.control("stop -m fast");
        db.tool("cp", "-a data backup");
        let image = Image(wake.copy_log());
        db.control("start");
        image
    }

    /// Handles from before and after it are then of one era.
    async fn take_while_running(db: &Postgres, wake: &Sidecar) -> Image {
        db.until_durable().await;
        wake.signal(nix::sys::signal::Signal::SIGSTOP);
        let image = Image(wake.copy_log());
        db.run("checkpoint").await;
        db.tool("cp", "-a data backup");
        db.tool("rm", "backup/postmaster.pid");
        wake.signal(nix::sys::signal::Signal::SIGCONT);
        image
    }

    async fn restore(&self, db: &Postgres, wake: &mut Sidecar) {
        wake.kill().await;
        db.control("stop -m immediate");
        db.tool("rm", "-r data");
        db.tool("mv", "backup data");
        wake.restore_log(&self.0).await;
        db.control("start");
    }
}

const PAST_THE_OLD_POSITION: &str =
    "insert into note values (2); create table noise as select generate_series(1, 50000)";

#[tokio::test]
async fn a_restore_of_database_and_log_together_resets_only_those_who_saw_more() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut earlier = wake.subscriber().await;
    let image = Image::take(&db, &mut wake).await;
    wake.start().await;
    db.run("insert into note values (1)").await;
    let mut later = wake.subscriber().await;
    image.restore(&db, &mut wake).await;
    db.run(PAST_THE_OLD_POSITION).await;
    wake.start().await;
    for (client, resets) in [(&mut earlier, vec!["new"]), (&mut later, vec!["new", "history"])] {
        client.recover().await;
        assert_eq!(client.rows("note"), db.rows("note").await);
        assert_eq!(client.resets(), resets);
    }
}

#[tokio::test]
async fn a_restore_that_only_the_clients_last_transaction_reveals_resets_it() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    let image = Image::take_while_running(&db, &wake).await;
    db.run("insert into note values (1)").await;
    client.until("TXN").await;
    image.restore(&db, &mut wake).await;
    db.run(PAST_THE_OLD_POSITION).await;
    // It hides where the recovery ended.
    db.run("checkpoint").await;
    wake.start().await;
    client.recover().await;
    assert_eq!(client.rows("note"), db.rows("note").await);
    assert_eq!(client.resets(), ["new", "history"]);
    let histories = Vec::from_iter(client.all("READY").into_iter().map(|it| it["history"].clone()));
    assert_eq!(histories[0], histories[1], "the server itself was not to notice");
}

#[tokio::test]
async fn a_restore_of_running_servers_resets_a_client_that_has_no_last_transaction() {
    let (db, mut wake) = unprivileged(NOTE, &[]).await;
    let image = Image::take_while_running(&db, &wake).await;
    db.run("insert into note values (1)").await;
    let mut client = wake.subscriber().await;
    image.restore(&db, &mut wake).await;
    db.run(PAST_THE_OLD_POSITION).await;
    wake.start().await;
    client.recover().await;
    assert_eq!(client.rows("note"), db.rows("note").await);
    assert_eq!(client.resets(), ["new", "history"]);
}
