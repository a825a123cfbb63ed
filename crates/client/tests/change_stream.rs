use futures::{SinkExt, StreamExt};
use pgwake_client::{ChangeStream, Error, Event, Login};
use pgwake_protocol::{Code, Subscribe};
use serde_json::{Value, json};
use std::time::{Duration, Instant};
use tokio::net::TcpListener;

fn message(kind: &str, payload: Value) -> String {
    json!({"type": kind, "payload": payload}).to_string()
}

#[tokio::test]
async fn it_resumes_after_whatever_is_unavailable_and_no_sooner_than_told() {
    let history = "0b9d1d0e-6a4f-4c3b-9f57-3f1f6f0c8a11";
    let connections = [
        vec![
            message("READY", json!({"lsn": 7, "history": history, "handles": {"t": "h"}})),
            message("ERROR", json!({"code": "unavailable", "message": "locked", "subset": "t"})),
        ],
        vec![message(
            "ERROR",
            json!({"code": "unavailable", "message": "busy", "retryAfter": 600}),
        )],
        vec![message("ERROR", json!({"code": "forbidden", "message": "no"}))],
    ];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ws://{}/sync", listener.local_addr().unwrap());
    let server = async {
        let mut seen = Vec::new();
        for frames in connections {
            let stream = listener.accept().await.unwrap().0;
            let mut socket = tokio_tungstenite::accept_async(stream).await.unwrap();
            let request = socket.next().await.unwrap().unwrap();
            let request: Value = serde_json::from_str(request.to_text().unwrap()).unwrap();
            seen.push((request["payload"]["from"].clone(), Instant::now()));
            for frame in frames {
                socket.send(frame.into()).await.unwrap();
            }
        }
        seen
    };
    let client = async {
        let login = Login { url, token: None, is_renewed: false, token_advice: "" };
        let mut stream = ChangeStream::open(login, Subscribe::default()).await.unwrap();
        let mut causes = Vec::new();
        loop {
            match stream.next().await {
                Ok(Event::Interrupted { cause }) => causes.push(cause),
                Ok(_) => {}
                Err(error) => return (causes, error),
            }
        }
    };
    let (seen, (causes, error)) = tokio::join!(server, client);

    assert_eq!(causes, ["locked", "busy"]);
    assert!(matches!(error, Error::Refused { code: Code::Forbidden, .. }));
    for (from, _) in &seen[1..] {
        assert_eq!((&from["lsn"], &from["handles"]), (&json!(7), &json!({"t": "h"})));
    }
    assert!(seen[2].1 - seen[1].1 >= Duration::from_millis(600));
}
