use crate::support::*;

/// The statement at the end of each line of its message.
fn mends(message: &str) -> String {
    let statements = message.lines().skip(1).filter_map(|line| Some(line.rsplit_once(": ")?.1));
    Vec::from_iter(statements).join("; ")
}

#[tokio::test]
async fn an_unfit_server_gets_one_message_whose_statements_mend_it() {
    let db =
        MySql::start(&format!("{WITHOUT_GTIDS} --binlog-format=MIXED --binlog-row-image=MINIMAL"))
            .await;
    db.run(
        "create table note (id int primary key); create table top like note;
         create table other (id int primary key, foreign key (id) references top (id) on delete cascade); create table keyless (n int);
         create table old (id int primary key) engine = MyISAM; create user sync;
         grant select on note to sync; grant references on other to sync; grant select on keyless to sync; grant select on old to sync",
    )
    .await;
    let mut master = Master::new(&db, "other keyless old --writable note");
    master.database_url = format!("mysql://sync@127.0.0.1:{}/shop", db.port);
    let message = master.fails().await;
    assert_eq!(message.lines().count(), if db.logs_cascades().await { 9 } else { 10 }, "{message}");
    // This server has no file of settings.
    db.run(&mends(&message).replace("PERSIST", "GLOBAL")).await;
    master.start().await;
    master.subscriber().await.accepted(&[insert("note", json!({"id": 1}))]).await;
    assert!(terminate(master.process.as_mut().unwrap()).await.success());

    let (identity, folder) = (
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
        db.run("select @@datadir").await,
    );
    std::fs::write(format!("{folder}server-cert.pem"), identity.cert.pem()).unwrap();
    std::fs::write(format!("{folder}server-key.pem"), identity.signing_key.serialize_pem())
        .unwrap();
    db.run("set global ssl_ca = null; alter instance reload tls; alter user sync require ssl")
        .await;
    master.database_url += "?require_ssl=true";
    assert_mentions(&master.fails().await, "ssl_ca=FILE");
    master.database_url += &format!("&ssl_ca={folder}server-cert.pem");
    master.start().await;
    master.kill().await;

    db.run("alter table pgwake_writes comment 'pgwake format 2'").await;
    assert_mentions(&master.fails().await, "a newer version's");
    let mut master = Master::new(&db, "nite");
    assert_mentions(&master.fails().await, r#"table "nite" does not exist"#);
    assert_mentions(
        &run_expecting(false, master.command().env_remove("PGWAKE_JWT_SECRET")).await,
        "--jwt-secret-file",
    );
    master.database_url = "postgres://sync:hunter2@127.0.0.1/shop".into();
    let message = master.fails().await;
    assert!(
        message.contains("--database-url must be like") && !message.contains("hunter2"),
        "{message}"
    );
}

#[tokio::test]
async fn only_a_valid_token_gets_rows_and_only_until_it_expires() {
    let (_db, master) = mastered("", "create table note (id int primary key)", "note").await;
    let forged = token_signed_with("another-secret-of-32-bytes-or-more!", json!({}));
    for token in [None, Some(forged), Some(token(json!({"exp": 1})))] {
        let mut visitor = Replica::connect(master.url(), token).await;
        visitor.send("SUBSCRIBE", json!({})).await;
        assert_eq!(visitor.farewell().await["code"], "unauthorized");
        assert_eq!(visitor.messages.len(), 1);
    }
    let soon = || token(json!({"exp": jsonwebtoken::get_current_timestamp() + 2}));
    let mut renewing = Replica::connect(master.url(), Some(soon())).await;
    renewing.send("AUTH", json!({"token": token(json!({}))})).await;
    let mut expiring = Replica::connect(master.url(), Some(soon())).await;
    assert_eq!(expiring.farewell().await["code"], "unauthorized");
    renewing.subscribe(json!({})).await;
    assert_eq!(renewing.write(&[insert("note", json!({"id": 1}))]).await["code"], "forbidden");
    assert_eq!(
        http_status(master.port, "/sync", "Origin: https://elsewhere.example\r\n").await,
        Some(403)
    );
}
