//! The WebSocket's own frames, beside the protocol's.

use crate::support::*;
use futures::{SinkExt, StreamExt};
use std::io::Write;
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};

#[tokio::test]
async fn pongs_come_between_frames_and_a_close_is_answered() {
    // More than sockets hold, so that pings meet batches that are partly sent.
    let (db, wake) = read_only(&format!(
        "{NOTE}; insert into note select g, repeat('x', 10000) from generate_series(1, 3000) g"
    ))
    .await;
    let (mut socket, _) = tokio_tungstenite::connect_async(wake.url()).await.unwrap();
    socket
        .send(Message::text(json!({"type": "SUBSCRIBE", "payload": {}}).to_string()))
        .await
        .unwrap();
    let (mut rows, mut pings, mut pongs, mut is_ready) = (0, 0, 0, false);
    while !is_ready || pongs < pings {
        let message = tokio::time::timeout(TIMEOUT, socket.next()).await.unwrap().unwrap().unwrap();
        if message.is_pong() {
            pongs += 1;
            assert_eq!(message.into_data(), pongs.to_string());
            continue;
        }
        let frame: Value = serde_json::from_str(message.to_text().unwrap()).unwrap();
        rows += frame["payload"]["rows"].as_array().map_or(0, Vec::len);
        is_ready |= frame["type"] == "READY";
        pings += 1;
        socket.send(Message::Ping(pings.to_string().into())).await.unwrap();
    }
    assert_eq!(rows, 3_000);

    // Around the length at which a frame's header grows.
    let lengths = 65_200..65_400;
    db.run(&format!(
        "do $$ begin for n in {}..{} loop insert into note values (n, repeat('x', n)); commit; end loop; end $$",
        lengths.start,
        lengths.end - 1
    ))
    .await;
    let mut sizes = Vec::new();
    while sizes.len() < lengths.len() {
        let text = socket.next().await.unwrap().unwrap().into_text().unwrap();
        sizes.extend(
            (serde_json::from_str::<Value>(&text).unwrap()["type"] == "TXN").then_some(text.len()),
        );
    }
    assert!(sizes[0] < 65_535 && sizes[sizes.len() - 1] > 65_536, "{sizes:?}");

    let goodbye = Some(CloseFrame { code: CloseCode::Away, reason: "".into() });
    socket.close(goodbye.clone()).await.unwrap();
    let last = socket.filter_map(async |it| it.ok()).collect::<Vec<_>>().await.pop();
    assert_eq!(last, Some(Message::Close(goodbye)));
}

#[tokio::test]
async fn a_message_that_never_ends_holds_up_nobody_else() {
    let (_db, wake) = unprivileged(NOTE, &["--threads", "1"]).await;
    let stream = tokio::net::TcpStream::connect(("127.0.0.1", wake.port)).await.unwrap();
    let (socket, _) = tokio_tungstenite::client_async(wake.url(), stream).await.unwrap();
    let mut stream = socket.into_inner().into_std().unwrap();
    stream.set_nonblocking(false).unwrap();
    // An empty text frame that is not final, then empty continuations until the server is gone.
    stream.write_all(&[1, 0x80, 0, 0, 0, 0]).unwrap();
    let continuations = [0, 0x80, 0, 0, 0, 0].repeat(100_000);
    stream.write_all(&continuations).unwrap();
    std::thread::spawn(move || while stream.write_all(&continuations).is_ok() {});
    wake.subscriber().await.accepted(&[insert("note", json!({"id": 1}))]).await;
}

#[tokio::test]
async fn the_handshake_names_its_version_and_admits_listed_apps() {
    let (_db, wake) =
        unprivileged(NOTE, &["--allow-origin", "file://,wss://sync.example.com"]).await;
    let handshake = async |name: &'static str, value: &str| {
        let mut request = wake.url().into_client_request().unwrap();
        request.headers_mut().insert(name, value.parse().unwrap());
        match tokio_tungstenite::connect_async(request).await {
            Ok((_, response)) => response,
            Err(Error::Http(response)) => *response,
            Err(error) => panic!("{error}"),
        }
    };
    let answer = handshake("sec-websocket-version", "8").await;
    assert_eq!(answer.status(), 426);
    assert_eq!(answer.headers()["sec-websocket-version"], "13");
    for (origin, status) in [("file://", 101), ("https://sync.example.com:443", 101), ("null", 403)]
    {
        assert_eq!(handshake("origin", origin).await.status(), status, "{origin}");
    }
}

#[tokio::test]
async fn each_ending_has_its_close_code() {
    let (_db, mut wake) = read_only(NOTE).await;
    let connect = async |url: String| tokio_tungstenite::connect_async(url).await.unwrap().0;
    let close_code = async |socket: WebSocketStream<_>| match socket
        .filter_map(async |message| message.ok())
        .collect::<Vec<_>>()
        .await
        .pop()
    {
        Some(Message::Close(Some(frame))) => u16::from(frame.code),
        other => panic!("{other:?}"),
    };
    for (bytes, code) in [
        (&b"\x81\x01x"[..], 1002),
        (b"\x82\x81\0\0\0\0x", 1003),
        (b"\x81\x81\0\0\0\0\xff", 1007),
        (b"\x81\x81\0\0\0\0x", 1008),
        (b"\x81\xff\0\0\0\0\x7f\0\0\0\0\0\0\0", 1009),
    ] {
        let mut socket = connect(wake.url()).await;
        socket.get_mut().write_all(bytes).await.unwrap();
        assert_eq!(close_code(socket).await, code);
    }
    let socket = connect(wake.url()).await;
    assert_eq!(tokio::join!(close_code(socket), wake.stop()).0, 1001);
}

#[tokio::test]
async fn unfinished_large_messages_give_way_to_those_that_wait() {
    let (_db, wake) = unprivileged(NOTE, &[]).await;
    let mut stalled = Vec::new();
    // One more than a user has turns for.
    for _ in 0..7 {
        let mut socket = tokio_tungstenite::connect_async(wake.url()).await.unwrap().0;
        let start = [&[0x81, 0xff][..], &8_000_000_u64.to_be_bytes(), &[0; 4], &[b' '; 70_000]];
        socket.get_mut().write_all(&start.concat()).await.unwrap();
        stalled.push(socket);
    }
    let mut client = wake.subscriber().await;
    client.accepted(&[insert("note", json!({"id": 1}))]).await;
    let mut endings = futures::stream::select_all(stalled);
    let ending = tokio::time::timeout(TIMEOUT, endings.next()).await.unwrap().unwrap().unwrap();
    assert_mentions(ending.to_text().unwrap(), "sends a large message too slowly");
    client.accepted(&[insert("note", json!({"id": 2, "body": "x".repeat(2_000_000)}))]).await;
}

#[tokio::test]
async fn a_request_of_an_unknown_type_leaves_the_connection_open() {
    let (db, wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    client.send("TELEPORT", json!({"to": "tomorrow"})).await;
    assert_eq!(client.until("UNSUPPORTED").await["request"], "TELEPORT");
    db.run("insert into note values (1)").await;
    client.until("TXN").await;
    client.send("TELEPORT", json!([])).await;
    assert_eq!(client.until("ERROR").await["code"], "invalid");
}
