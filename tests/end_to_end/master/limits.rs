use super::{NONE, assert_equal};
use crate::support::*;

const SCHEMA: &str = "create table note (id int primary key, title text, body longtext)";

fn fill(rows: usize, bytes: usize) -> String {
    format!(
        "insert into note with recursive n (i) as (select 1 union all select i + 1 from n where i < {rows}) select i, '', repeat('x', {bytes}) from n"
    )
}

#[tokio::test]
async fn what_is_too_large_is_refused_and_the_rest_goes_on() {
    let (db, master) = mastered("", SCHEMA, "--writable note").await;
    let mut ann = master.subscriber().await;
    db.run(&fill(500, 10_000)).await;
    assert_eq!(assert_equal(&mut ann, &db, "note").await, NONE);
    assert!(ann.heard(r#""more":true"#) && ann.frames.iter().all(|frame| frame.len() <= 1 << 20));

    let many = Vec::from_iter((1_000..11_001).map(|id| insert("note", json!({"id": id}))));
    assert_eq!(ann.write(&many).await["code"], "too_large");
    let mut bob = master.member("bob").await;
    let large = json!({"type": "TXN", "payload": {"id": new_id(), "changes": [insert("note", json!({"id": 0, "body": "x".repeat(8 << 20)}))]}});
    let _ = bob.client.send_frame(large.to_string()).await;
    assert_eq!(bob.farewell().await["code"], "too_large");

    let subsets =
        json!([{"table": "note"}, {"id": "titles", "table": "note", "columns": ["title"]}]);
    ann.subscribe(json!({"subsets": subsets})).await;
    db.run("update note set title = 'large', body = repeat('x', 33 << 20) where id = 1").await;
    ann.subscribe(json!({"subsets": subsets})).await;
    assert_eq!(ann.error("note")["code"], "too_large");
    assert!(ann.rows("titles").contains(&json!({"id": 1, "title": "large"})));
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_no_one_and_misses_nothing() {
    let (db, master) = mastered("", &format!("{SCHEMA}; {}", fill(300, 100_000)), "note").await;
    let mut slow = master.member("bob").await;
    slow.send("SUBSCRIBE", json!({})).await;
    slow.until("SNAPSHOT").await;
    // It would wait for the load's transaction.
    db.run("set lock_wait_timeout = 50; lock tables note write; update note set title = 'new' where id = 1").await;
    let ann = master.subscriber().await;
    slow.until("READY").await;
    slow.converge_on("note", ann.rows("note")).await;
    assert_eq!(slow.resets(), ["new"]);
}
