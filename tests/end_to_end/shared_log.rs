//! What is particular to the log in JetStream. With `PGWAKE_TEST_LOG=nats`, all other tests use it too.

use crate::support::*;
use nix::sys::signal::Signal;
use std::sync::Arc;

const CONFIRMED: &str = "select confirmed_flush_lsn - '0/0' from pg_replication_slots";

async fn on(nats: &Arc<Nats>, flags: &[&'static str]) -> (Postgres, Sidecar) {
    let db = Postgres::start().await;
    let mut wake = Sidecar::on(&db.url(), Some(nats.clone()));
    wake.flags.extend(flags);
    let wake = wake.serving(&db, NOTE).await;
    (db, wake)
}

async fn running_peer(wake: &Sidecar) -> Sidecar {
    let mut peer = wake.peer();
    peer.start().await;
    peer
}

fn ids(client: &Replica) -> Vec<u64> {
    let changes =
        client.all("TXN").into_iter().flat_map(|txn| txn["changes"].as_array().unwrap().clone());
    changes.map(|change| change["post"]["id"].as_u64().unwrap()).collect()
}

async fn replay(wake: &Sidecar, from: u64, last_id: u64) -> Vec<u64> {
    let mut client = wake.member("ann").await.subscribed(json!({"from": {"lsn": from}})).await;
    while ids(&client).last() != Some(&last_id) {
        client.until("TXN").await;
    }
    ids(&client)
}

#[tokio::test]
async fn an_instance_without_a_folder_replays_from_any_position_in_messages_of_any_size() {
    let (db, first) = on(&Nats::start_with(1, "max_payload: 2048"), &[]).await;
    let mut witness = first.subscriber().await;
    let mut positions = vec![witness.lsn];
    for id in 0..40 {
        let length = [1, 5_000, 1, 1, 300_000][id % 5];
        db.run(&format!("insert into note values ({id}, repeat('x', {length}))")).await;
        positions.push(witness.until("TXN").await["lsn"].as_u64().unwrap());
        if id % 13 == 0 {
            db.run(&format!("create type mood{id} as enum ()")).await;
            first.subscriber().await;
        }
    }
    let mut late = first.peer();
    late.variables.push(("PGWAKE_DATA_DIR", String::new()));
    late.start().await;
    for (place, from) in
        (0..).zip(&positions[..40]).filter(|(place, _)| place % 3 != 1 || *place > 30)
    {
        assert_eq!(replay(&late, *from, 39).await, Vec::from_iter(place..40));
    }
    assert_eq!(db.value("select count(*) from pg_stat_replication").await, 1);
}

#[tokio::test]
async fn a_row_that_is_larger_than_a_message_arrives_and_a_transaction_too_large_for_the_log_reloads()
 {
    let (db, first) = on(&Nats::start(1), &["--retain-bytes", "10MB"]).await;
    let second = running_peer(&first).await;
    let mut client = second.subscriber().await;
    for (id, megabytes, resets) in [(1, 3, vec!["new"]), (2, 6, vec!["new", "schema"])] {
        db.run(&format!("insert into note values ({id}, repeat('x', {megabytes}000000))")).await;
        client.converge(&db, "note").await;
        assert_eq!(client.resets(), resets);
    }
}

#[cfg_attr(not(debug_assertions), ignore)]
#[tokio::test]
async fn a_transaction_that_its_publisher_left_unfinished_arrives_once() {
    let (db, mut dying) = on(&Nats::start(1), &[]).await;
    dying.stop().await;
    dying.variables.push(("PGWAKE_FAILPOINT", "part-logged:3".into()));
    dying.start().await;
    let successor = running_peer(&dying).await;
    let mut live = successor.subscriber().await;
    let start = live.lsn;
    db.run("insert into note select g, repeat('x', 1000) from generate_series(0, 1999) g").await;
    db.run("insert into note values (2000)").await;
    live.converge(&db, "note").await;
    assert_mentions(&dying.printed(), "dying at failpoint");
    assert_eq!(ids(&live), Vec::from_iter(0..=2_000));
    for instance in [&running_peer(&successor).await, &successor] {
        assert_eq!(replay(instance, start, 2_000).await, ids(&live));
    }
}

#[tokio::test]
async fn a_deposed_publisher_is_fenced_and_serves_on() {
    let (db, deposed) = on(&Nats::start(1), &[]).await;
    let successor = running_peer(&deposed).await;
    let (mut its_own, mut other) = (deposed.subscriber().await, successor.subscriber().await);
    let start = other.lsn;
    db.run("insert into note values (0)").await;
    other.until("TXN").await;
    deposed.signal(Signal::SIGSTOP);
    // This waits in its socket. The rest are more than it can miss and not have to fetch.
    db.run("insert into note values (1)").await;
    other.until("TXN").await;
    for id in 2..300 {
        other.accepted(&[insert("note", json!({"id": id}))]).await;
    }
    deposed.signal(Signal::SIGCONT);
    deposed.until_printed("not publishing").await;
    its_own.accepted(&[insert("note", json!({"id": 300}))]).await;
    assert_eq!(ids(&its_own), Vec::from_iter(0..=300));
    assert_eq!(replay(&running_peer(&successor).await, start, 300).await, ids(&its_own));
    assert_eq!(successor.metric("holds_slot").await, Some(1.0));
}

#[tokio::test]
async fn a_publisher_stores_nothing_behind_a_message_that_is_not_its_own() {
    let nats = Nats::start(1);
    let (db, wake) = on(&nats, &[]).await;
    db.until_durable().await;
    wake.signal(Signal::SIGSTOP);
    db.run("insert into note values (1, 'fenced')").await;
    let context = nats.context().await;
    let intruding = context.publish("pgwake.pgwake.log", "other".into()).await.unwrap();
    let sequence = intruding.await.unwrap().sequence;
    wake.signal(Signal::SIGCONT);
    wake.until_printed("not publishing").await;
    db.until_durable().await;
    // What follows is the opening of a new log.
    let next = nats.stream().await.unwrap().direct_get(sequence + 1).await.unwrap().payload;
    assert_mentions(&String::from_utf8_lossy(&next), "\"previous\":null");
}

#[tokio::test]
async fn while_nats_is_away_the_slot_stays_and_clients_are_told() {
    let nats = Nats::start(1);
    let (db, mut wake) = on(&nats, &[]).await;
    let mut client = wake.subscriber().await;
    nats.signal(0, Signal::SIGSTOP);
    db.run("insert into note values (1)").await;
    let written = db.lsn().await;
    assert_eq!(client.farewell().await["code"], "unavailable");
    assert!(db.value(CONFIRMED).await.as_u64().unwrap() < written);
    wake.until_ready(false).await;
    nats.kill(0).await;
    nats.launch(0);
    wake.until_ready(true).await;
    client.recover().await;
    assert_eq!((ids(&client), client.resets()), (vec![1], vec!["new".into()]));
}

#[tokio::test]
async fn a_stream_that_loses_acknowledged_messages_reloads_whoever_lacks_them() {
    let (db, first) = on(&Nats::start(1), &[]).await;
    let second = running_peer(&first).await;
    for (round, loss) in (0..).zip(["its end", "its middle", "all messages", "itself"]) {
        let mut away = second.subscriber().await;
        let mut changes = second.visitor().await.subscribed(json!({"snapshot": false})).await;
        db.until_durable().await;
        first.signal(Signal::SIGSTOP);
        let image = first.copy_log();
        first.signal(Signal::SIGCONT);
        let mut live = second.subscriber().await;
        for id in [10 * round, 10 * round + 1] {
            live.accepted(&[insert("note", json!({"id": id, "body": loss}))]).await;
        }
        db.until_durable().await;
        let stream = first.nats.as_ref().unwrap().stream().await.unwrap();
        match loss {
            "its end" => first.restore_log(&image).await,
            "its middle" => first.damage_log(loss.as_bytes()).await,
            "all messages" => assert!(stream.purge().await.unwrap().success),
            _ => first.lose_log().await,
        }
        db.run(&format!("insert into note values ({})", 10 * round + 2)).await;
        db.until_durable().await;

        // The others may still have it all in memory.
        let fresh = running_peer(&first).await;
        for client in [&mut away, &mut changes] {
            client.turn_to(&fresh);
            client.recover().await;
        }
        assert_eq!(away.rows("note"), db.rows("note").await, "{loss}");
        assert_eq!(away.resets(), ["new", "expired"], "{loss}");
        assert_eq!(changes.error("note")["code"], "lsn_unavailable", "{loss}");
        live.recover().await;
        assert_eq!(live.rows("note"), db.rows("note").await, "{loss}");
    }
}

#[tokio::test]
async fn a_restore_reaches_every_instance_through_the_log() {
    let (db, first) = on(&Nats::start(1), &[]).await;
    let mut instances = [running_peer(&first).await, first];
    db.control("stop -m fast");
    db.tool("cp", "-a data backup");
    db.control("start");
    db.run("insert into note values (1); create table noise as select generate_series(1, 50000)")
        .await;
    let mut clients = Vec::new();
    for instance in &mut instances {
        let mut client = instance.visitor().await;
        client.recover().await;
        clients.push(client);
    }
    db.until_durable().await;
    db.control("stop -m immediate");
    db.tool("rm", "-r data");
    db.tool("mv", "backup data");
    db.control("start");
    db.run("insert into note values (2)").await;
    for client in &mut clients {
        client.recover().await;
        assert_eq!(client.rows("note"), db.rows("note").await);
        assert_eq!(client.resets(), ["new", "history"]);
    }
}

#[tokio::test]
async fn a_stream_that_is_anothers_is_left_alone() {
    let nats = Nats::start(1);
    let (db, wake) = on(&nats, &[]).await;
    let mut client = wake.subscriber().await;
    let elsewhere = Postgres::start().await;
    let intruder = Sidecar::on(&elsewhere.url(), Some(nats.clone()));
    intruder.succeeds(&["init"]).await;
    let serve = ["serve", "--anon-role", "web", "--retain-bytes", "1MB"];
    assert_mentions(&intruder.fails(&serve).await, "a pgwake on another database");
    assert!(nats.stream().await.unwrap().cached_info().config.max_bytes > 1 << 30);

    nats.context().await.create_stream("orders").await.unwrap();
    let printed = intruder.fails(&[&serve[..], &["--slot", "orders"]].concat()).await;
    assert_mentions(&printed, "is not pgwake's");
    db.run("insert into note values (1)").await;
    client.converge(&db, "note").await;
}

#[tokio::test]
async fn it_logs_in_over_tls_and_names_what_is_wrong_without_the_password() {
    let (identity, folder) = (
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let [certificate, key, url_file] =
        ["cert.pem", "key.pem", "url"].map(|name| folder.path().join(name));
    std::fs::write(&certificate, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let nats = Nats::start_with(
        1,
        &format!(
            "authorization {{ users: [{{ user: app, password: \"s3cret,@/\" }},
               {{ user: mute, password: s3cret, permissions: {{ publish: [\"$JS.API.>\"] }} }}] }}\ntls {{ cert_file: {certificate:?}, key_file: {key:?} }}"
        ),
    );
    let db = Postgres::start().await;
    let mut wake = Sidecar::on(&db.url(), None);
    let (host, trust) = (
        format!("127.0.0.1:{}", nats.ports[0]),
        ("SSL_CERT_FILE", certificate.display().to_string()),
    );
    let right = format!("tls://app:s3cret%2C%40%2F@{host}");
    wake.succeeds(&["init"]).await;
    let untrusted = wake.fails(&["serve", "--anon-role", "web", "--log", &right]).await;
    assert_mentions(&untrusted, "certificate");

    wake.variables.push(trust);
    for (flags, complaint) in [
        (format!("--log tls://app:s3cret@{host}"), "refuses this login"),
        (format!("--log tls://{host}"), "USER:PASSWORD"),
        (format!("--log tls://mute:s3cret@{host}"), "pgwake.pgwake.>"),
        (format!("--log tls://app:s3cret,@/@{host}"), "percent-encode"),
        (format!("--log {host}"), "nats://HOST"),
        (format!("--log nats://app:s3cret@127.0.0.1:{}", free_port()), "cannot connect to NATS"),
        (format!("--log {right} --log-replicas 3"), "--log-replicas"),
        (format!("--log {right} --retain-bytes 2TB"), "--retain-bytes"),
        (format!("--log tls://{host} --log-credentials {}", key.display()), ".creds"),
        ("--log-replicas 3".into(), "needs --log"),
    ] {
        let words = Vec::from_iter("serve --anon-role web".split(' ').chain(flags.split(' ')));
        let printed = wake.fails(&words).await;
        assert_mentions(&printed, complaint);
        assert!(!printed.contains("s3cret"), "{printed}");
    }

    std::fs::write(&url_file, format!("\u{feff}{right}\r\n")).unwrap();
    wake.variables.push(("PGWAKE_LOG_URL_FILE", url_file.display().to_string()));
    let wake = wake.serving(&db, NOTE).await;
    wake.subscriber().await.accepted(&[insert("note", json!({"id": 1}))]).await;
    assert_mentions(&wake.succeeds(&["doctor"]).await, "has 1 of 3 replicas");
}
