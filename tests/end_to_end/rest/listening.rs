use super::sri::{Sri, mirrored, puller};
use crate::support::*;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

async fn broadcast(version: u8, port: u16) -> Child {
    let mut node = Command::new("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broadcast/server.js"))
        .args([version.to_string(), port.to_string()]);
    listening(node.stdin(Stdio::piped()).stdout(Stdio::piped()), port).await
}

#[tokio::test]
async fn a_change_at_the_api_reaches_a_subscriber_through_either_version_of_socket_io() {
    for version in [2, 4] {
        let (api, port) = (Sri::start(3, 0).await, free_port());
        let db = Postgres::start().await;
        let pull = puller(
            &db,
            &api,
            &format!("broadcast = {{ url = 'http://127.0.0.1:{port}', version = {version} }}"),
        );
        let wake =
            Sidecar::new(&db.url()).serving(&db, &pull.succeeds(&["--print-schema"]).await).await;
        let (mut server, mut browser, mut puller) =
            (broadcast(version, port).await, wake.subscriber().await, pull.spawn(&["--listen"]));
        eventually("the first sync and a catch-up", async || pull.printed().lines().count() == 2)
            .await;
        // For longer than the server bears with a client that does not keep up the heartbeat.
        tokio::time::sleep(Duration::from_secs(2)).await;

        api.state().put(1, "announced", api.now());
        server.stdin.as_mut().unwrap().write_all(b"/things\n").await.unwrap();
        browser.until_heard("announced").await;
        server.kill().await.unwrap();
        let mut joined = String::new();
        server.stdout.take().unwrap().read_to_string(&mut joined).await.unwrap();
        assert_eq!(joined, "/things\n");

        api.state().put(2, "missed", api.now());
        let _server = broadcast(version, port).await;
        browser.until_heard("missed").await;
        assert!(terminate(&mut puller).await.success());
        assert_eq!(mirrored(&db, "thing").await, api.state().live("red"));
        // The catch-up that found nothing sent nothing.
        assert_eq!(
            Vec::from_iter(
                browser.all("TXN").iter().map(|it| it["changes"].as_array().unwrap().len())
            ),
            [3, 1, 1]
        );
    }
}
