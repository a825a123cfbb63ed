//! A large row costs one copy, and one past the limit costs only its own table.

use crate::support::*;

const TABLES: &str = "create table doc (id int primary key, body text, data jsonb);
                      create table note (id int primary key, body text)";

/// A jsonb that takes a few bytes to store, and 131 kB for each number to print.
fn long_numbers(count: usize) -> String {
    format!("('[' || repeat('1e131071,', {count}) || '0]')::jsonb")
}

fn subsets() -> Value {
    json!({"subsets": [
        {"table": "doc"}, {"id": "keys", "table": "doc", "columns": ["id"]}, {"table": "note"},
    ]})
}

#[cfg(target_os = "linux")]
fn peak_mib(wake: &Sidecar) -> usize {
    let path = format!("/proc/{}/status", wake.process.as_ref().unwrap().id().unwrap());
    let status = std::fs::read_to_string(path).unwrap();
    let kib = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() >> 10
}

#[tokio::test]
async fn a_row_past_the_limit_ends_only_the_subsets_that_show_it() {
    let (db, wake) = unprivileged(TABLES, &["--max-row-bytes", "100kB"]).await;
    let mut client = wake.visitor().await;
    for (id, (column, value)) in [
        ("body", "repeat('x', 100000)"),
        ("body", "repeat(chr(1), 20000)"),
        ("body", "repeat('\"', 60000)"),
        ("data", &long_numbers(1500)),
    ]
    .into_iter()
    .enumerate()
    {
        client.subscribe(subsets()).await;
        client.messages.clear();
        db.run(&format!(
            "insert into doc (id, {column}) values (1, {value}); insert into note values ({id})"
        ))
        .await;
        client.subscribe(subsets()).await;
        assert_eq!(client.errors(), json!({"doc": "too_large"}), "{value}");
        assert_mentions(client.error("doc")["message"].as_str().unwrap(), "--max-row-bytes");
        assert_eq!((client.rows("keys").len(), client.rows("note").len()), (1, id + 1));
        assert!(client.all("RESET").iter().all(|reset| reset["subset"] != "note"));
        db.run("delete from doc").await;
    }
    db.run("insert into doc values (1, repeat('x', 99000))").await;
    client.subscribe(subsets()).await;
    db.run("update doc set body = repeat('y', 99000)").await;
    assert_eq!(client.until("TXN RESET").await["changes"][0]["type"], "UPDATE");
    assert_mentions(&wake.printed(), "a row of table \"doc\" is past --max-row-bytes");
    #[cfg(target_os = "linux")]
    assert!(peak_mib(&wake) < 100, "a row of 197 MB took {} MiB", peak_mib(&wake));
}

#[tokio::test]
async fn the_stream_gets_past_a_row_that_postgres_cannot_print() {
    let (db, mut wake) = read_only(TABLES).await;
    let mut client = wake.subscriber().await;
    db.run(&format!(
        "insert into doc (id, data) values (1, {}); delete from doc; insert into note values (1)",
        long_numbers(8500)
    ))
    .await;
    db.run("insert into note values (2)").await;
    wake.until_printed("cannot print a row").await;
    client.recover().await;
    client.converge(&db, "note").await;

    wake.kill().await;
    wake.start().await;
    client.messages.clear();
    db.run("insert into doc values (3)").await;
    client.recover().await;
    assert_eq!((client.rows("doc").len(), client.resets().len()), (1, 0));
}

#[tokio::test]
async fn slow_readers_share_large_rows_and_get_them_whole() {
    const READERS: usize = 30;
    let (db, wake) = read_only(TABLES).await;
    let mut readers = Vec::new();
    for index in 0..READERS {
        let columns = (index % 2 == 0).then_some(["body"]);
        let request = json!({"subsets": [{"table": "doc", "columns": columns}]});
        readers.push(wake.visitor().await.subscribed(request).await);
    }
    // Too much for the log's memory, so that the first are read from disk.
    let mut prompt = wake.subscriber().await;
    for id in 1..=4 {
        db.run(&format!("insert into doc values ({id}, repeat('{id}', 7000000))")).await;
        prompt.until("TXN").await;
    }
    db.until_durable().await;
    for id in 1..=2 {
        for reader in &mut readers {
            let frame = loop {
                let frame = reader.client.receive_frame().await.unwrap();
                if frame.len() > 1_000 {
                    break frame;
                }
            };
            let body = frame.split_once(r#""body":""#).unwrap().1.split_once('"').unwrap().0;
            assert!(body == id.to_string().repeat(7_000_000) && frame.ends_with("}}]}}"));
        }
    }
    // Nor does a snapshot wait for them in memory.
    let mut loading = Vec::new();
    for _ in 0..READERS {
        let mut reader = wake.visitor().await;
        reader.send("SUBSCRIBE", json!({"subsets": [{"table": "doc", "where": "id = 3"}]})).await;
        reader.until("RESET").await;
        loading.push(reader);
    }
    loading[0].until("READY").await;
    assert!(loading[0].rows("doc") == db.rows("(select * from doc where id = 3)").await);
    #[cfg(target_os = "linux")]
    assert!(peak_mib(&wake) < 7 * READERS, "{} MiB", peak_mib(&wake));
}

#[tokio::test]
async fn stalled_readers_cannot_keep_one_large_row_each_in_memory() {
    let (db, wake) = unprivileged(TABLES, &["--max-row-bytes", "8MB"]).await;
    let (mut prompt, mut stalled) = (wake.subscriber().await, Vec::new());
    for id in 0..12 {
        let request = json!({"snapshot": false, "subsets": [{"table": "doc"}]});
        stalled.push(wake.visitor().await.subscribed(request).await);
        db.run(&format!("insert into doc values ({id}, repeat('x', 7900000))")).await;
        while prompt.client.receive_frame().await.unwrap().len() < 7_900_000 {}
    }
    eventually("some to be sent away", async || wake.metric("connections").await < Some(13.0))
        .await;
}

#[tokio::test]
async fn a_large_row_is_read_from_the_log_only_when_there_is_room() {
    const ROWS: usize = 16;
    let (db, wake) = unprivileged(TABLES, &["--max-row-bytes", "8MB"]).await;
    let only = |id| json!({"subsets": [{"table": "doc", "where": format!("id = {id}")}]});
    let mut stalled = Vec::new();
    for id in 1..ROWS {
        stalled.push(wake.visitor().await.subscribed(only(id)).await);
    }
    let mut prompt = wake.visitor().await.subscribed(only(ROWS - 1)).await;
    db.run(&format!(
        "insert into doc select g, repeat('x', 7900000) from generate_series(1, {ROWS}) g"
    ))
    .await;
    assert_eq!(prompt.until("TXN").await["changes"][0]["post"]["id"], ROWS - 1);
    // The stalled ones had to make way for it.
    assert!(wake.metric("connections").await < Some(ROWS as f64));
}

#[tokio::test]
async fn postgres_judges_a_row_that_is_too_costly_to_filter() {
    let (db, wake) =
        read_only("create table doc (id int primary key, body text, tags int[])").await;
    let many = Vec::from_iter((0..100).map(|it| format!("lower(body) > '{it}'"))).join(" and ");
    for (condition, row) in [
        ("0 < any(tags)", "1, '', array_fill(1, array[700000])"),
        (&many, "2, repeat('x', 300000), null"),
    ] {
        let condition = condition.replace("(body)", "(body collate \"C\")");
        let subset = json!({"table": "doc", "where": condition, "columns": ["id"]});
        let mut client = wake.visitor().await.subscribed(json!({"subsets": [subset]})).await;
        db.run(&format!("insert into doc values ({row})")).await;
        assert_eq!(client.until("TXN RESET").await["reason"], "schema");
        client.until("READY").await;
        assert_eq!(client.rows("doc").len(), 1);
    }
    #[cfg(target_os = "linux")]
    assert!(peak_mib(&wake) < 150, "{} MiB", peak_mib(&wake));
}

#[tokio::test]
async fn long_arrays_and_jsonb_are_filtered_without_a_reload() {
    let (db, wake) =
        read_only("create table doc (id int primary key, tags varchar[], data jsonb)").await;
    let conditions = [
        "'a' = any(tags)",
        "'c' <> all(tags)",
        "'a' <> any(tags)",
        "tags && '{b,c}'",
        "tags @> '{a,b}'",
        "tags <@ '{a,b}'",
        "data ->> -1 = 'b'",
    ];
    let subsets =
        conditions.map(|sql| json!({"id": sql, "table": "doc", "columns": ["id"], "where": sql}));
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    db.run(
        "insert into doc select id, tags, to_jsonb(tags)
         from (values (1, 70000, 'b'), (2, 70000, 'a'), (3, 70000, 'c'), (4, 70000, null)) v (id, length, last),
              array_append(array_fill('a'::text, array[length]), last) tags",
    )
    .await;
    while client.until("TXN").await["more"] == true {}
    for sql in conditions {
        assert_eq!(client.rows(sql), db.rows(&format!("(select id from doc where {sql})")).await);
    }
    client.subscribe(json!({"subsets": subsets[..1]})).await;
    db.run("insert into doc values (5, array_fill('a'::text, array[610000]))").await;
    client.until("TXN").await;
    assert!(client.resets().iter().all(|reason| *reason == "new"));
}

#[tokio::test]
async fn snapshots_of_large_rows_take_turns() {
    const LOADERS: usize = 8;
    let rows = "insert into doc select g, repeat('x', 9000000) from generate_series(1, 2) g";
    let (_db, wake) = read_only(&format!("{TABLES}; {rows}")).await;
    let load = async |user: usize| {
        let mut reader = wake.member(&user.to_string()).await;
        reader.send("SUBSCRIBE", json!({"subsets": [{"table": "doc"}]})).await;
        let mut rows = 0;
        loop {
            match reader.client.receive_frame().await.unwrap() {
                frame if frame.starts_with(r#"{"type":"READY""#) => return rows,
                frame if frame.starts_with(r#"{"type":"RESET""#) => rows = 0,
                frame => rows += frame.len() / 9_000_000,
            }
        }
    };
    assert_eq!(futures::future::join_all((0..LOADERS).map(load)).await, [2; LOADERS]);
    #[cfg(target_os = "linux")]
    assert!(peak_mib(&wake) < 200, "{} MiB", peak_mib(&wake));
}
