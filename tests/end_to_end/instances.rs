//! Clients that move between instances. `chaos::fleet` does that under load.

use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// On a slot of its own, unless the two share a log.
async fn beside(first: &Sidecar) -> Sidecar {
    let mut second = first.peer();
    if second.nats.is_none() {
        second.flags.extend(["--slot", "second"]);
    }
    second.start().await;
    second
}

async fn with_own_slots() -> (Postgres, Sidecar, Sidecar) {
    let db = Postgres::start().await;
    let first = Sidecar::on(&db.url(), None).serving(&db, NOTE).await;
    let second = beside(&first).await;
    (db, first, second)
}

#[tokio::test]
async fn a_client_that_is_ahead_of_its_new_instance_waits_for_it() {
    let (db, first, second) = with_own_slots().await;
    let mut client = first.subscriber().await;
    let sender = "select active_pid from pg_replication_slots where slot_name = 'second'";
    db.until(&format!(
        "select wait_event ilike 'WalSenderWaitForWal' from pg_stat_activity where pid = ({sender})"
    ))
    .await;
    let sender = Pid::from_raw(db.value(sender).await.as_i64().unwrap() as i32);
    kill(sender, Signal::SIGSTOP).unwrap();
    client.accepted(&[insert("note", json!({"id": 1}))]).await;
    db.run("insert into note values (2)").await;

    client.turn_to(&second);
    client.reconnect().await;
    client.send("SUBSCRIBE", json!({"from": {"lsn": client.lsn, "handles": client.handles}})).await;
    client.send("PING", json!({})).await;
    client.until("PONG").await;
    db.run("insert into note values (3)").await;

    // Nor does it know yet that this table was enabled before the position that is asked for.
    db.run("create table later (id int primary key); select pgwake.enable('later')").await;
    let request = json!({"subsets": [{"table": "later"}], "snapshot": false});
    let mut changes = first.visitor().await.subscribed(request).await;
    changes.turn_to(&second);
    let resume = async {
        changes.resume().await;
        assert_eq!(changes.errors(), json!({}));
    };
    let release = async {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        kill(sender, Signal::SIGCONT).unwrap();
    };
    tokio::join!(resume, release);
    client.until("READY").await;
    client.converge(&db, "note").await;
    assert_eq!((client.all("TXN").len(), client.resets()), (3, vec!["new".into()]));
}

#[tokio::test]
async fn a_new_slot_expires_only_older_positions_and_only_there() {
    let (db, first, mut second) = with_own_slots().await;
    let [mut moved, mut stayed, mut current] =
        [first.subscriber().await, first.subscriber().await, first.subscriber().await];
    db.run("insert into note values (1)").await;
    second.stop().await;
    db.until("select not active from pg_replication_slots where slot_name = 'second'").await;
    db.run("select pg_drop_replication_slot('second')").await;
    second.start().await;
    db.run("insert into note values (2)").await;
    current.converge(&db, "note").await;
    db.run("insert into note values (3)").await;

    for (client, instance, resets) in [
        (&mut moved, &second, vec!["new", "expired"]),
        (&mut stayed, &first, vec!["new"]),
        (&mut current, &second, vec!["new"]),
    ] {
        client.turn_to(instance);
        client.recover().await;
        assert_eq!(client.rows("note"), db.rows("note").await);
        assert_eq!(client.resets(), resets);
    }
}

#[tokio::test]
async fn a_stopping_instance_sends_clients_away_in_turn_to_one_that_has_only_just_started() {
    let (db, mut old) = unprivileged(NOTE, &["--drain-time", "1h"]).await;
    let mut clients = vec![old.subscriber().await, old.subscriber().await];
    let new = beside(&old).await;
    // It waits until the old one has passed the start of the new one's slot. The others hear nothing.
    drop(old.subscriber().await);
    eventually("two connections", async || old.metric("connections").await == Some(2.0)).await;

    old.signal(Signal::SIGTERM);
    let farewells = clients.iter_mut().map(|client| Box::pin(client.farewell()));
    let (farewell, place, _) = futures::future::select_all(farewells).await;
    assert!(farewell["code"] == "unavailable" && farewell["retryAfter"].is_u64(), "{farewell}");
    assert_eq!(http_status(old.port, "/readyz", "").await, Some(503));
    assert_eq!(http_status(old.port, "/sync", "").await, Some(503));
    assert_eq!(http_status(old.port, "/healthz", "").await, Some(200));

    let (mut first, mut last) = (clients.remove(place), clients.remove(0));
    last.accepted(&[insert("note", json!({"id": 1}))]).await;
    first.turn_to(&new);
    first.recover().await;
    assert_eq!((first.rows("note"), first.resets()), (db.rows("note").await, vec!["new".into()]));
    drop(last);
    old.stop().await;
}

#[tokio::test]
async fn a_migration_that_one_instance_has_noticed_is_known_to_the_other_by_that_position() {
    let (db, first) = writable(&format!("{NOTE}; create table other (id int primary key)")).await;
    let instances = [beside(&first).await, first];
    let mut client =
        instances[0].visitor().await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    for round in 0..6 {
        db.run(&format!("alter table note add c{round} int default {round}")).await;
        client.recover().await;
        // It lies between the two instances' own readings.
        db.run(&format!("insert into other values ({round})")).await;
        client.turn_to(&instances[(round + 1) % 2]);
        client.recover().await;
        client.accepted(&[insert("note", json!({"id": round}))]).await;
        assert_eq!(client.rows("note"), db.rows("note").await);
        assert_eq!(client.resets().len(), round + 2, "{:?}", client.resets());
    }
}

#[tokio::test]
async fn a_deploy_can_add_a_role() {
    let (db, old) =
        writable(&format!("create role guest; {NOTE}; grant select on note to guest")).await;
    let mut bystander = old.subscriber().await;
    let mut template = old.peer();
    template.flags = vec!["--anon-role", "guest"];
    let new = beside(&template).await;
    let mut guest = new.subscriber().await;
    db.run("insert into note values (1)").await;
    for client in [&mut guest, &mut bystander] {
        client.converge(&db, "note").await;
        assert_eq!(client.resets(), ["new"]);
    }
}

#[tokio::test]
async fn a_history_that_one_instance_replaces_ends_on_all() {
    let (db, first) = writable(NOTE).await;
    let second = beside(&first).await;
    let mut clients = [first.subscriber().await, second.subscriber().await];
    db.run("update pgwake.installation set history = gen_random_uuid()").await;
    let history = db.value("select history from pgwake.installation").await;
    for (client, other) in clients.iter_mut().zip([&second, &first]) {
        assert_eq!(client.farewell().await["code"], "unavailable");
        client.recover().await;
        assert_eq!(client.all("READY").last().unwrap()["history"], history);
        db.run("insert into note select count(*) from note").await;
        client.converge(&db, "note").await;
        assert_eq!(client.resets(), ["new", "history"]);
        other.subscriber().await;
    }
}

#[tokio::test]
async fn doctor_points_out_the_slot_of_an_instance_that_is_gone() {
    let (db, first, mut second) = with_own_slots().await;
    assert!(!first.succeeds(&["doctor"]).await.contains("\"second\""));
    second.stop().await;
    db.until("select not active from pg_replication_slots where slot_name = 'second'").await;
    let report = first.succeeds(&["doctor"]).await;
    assert_mentions(&report, "WARNING  no instance uses the slot \"second\" any more");
    assert_mentions(&report, "SELECT pg_drop_replication_slot('second')");
}
