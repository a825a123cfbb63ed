use super::{NONE, assert_equal};
use crate::support::*;

const SCHEMA: &str = "create table note (id int auto_increment primary key, title text); create table other (id int primary key)";
const INSERT: &str = "insert into note (title) values (uuid())";

#[tokio::test]
async fn a_replica_resumes_after_any_restart_and_reloads_only_with_cause() {
    let (mut db, mut master) = mastered(WITHOUT_GTIDS, SCHEMA, "note other").await;
    let mut ann = master.subscriber().await;
    let mut resumed = async |db: &MySql| {
        ann.resume().await;
        assert_equal(&mut ann, db, "note other").await
    };
    db.run(INSERT).await;
    assert_eq!(resumed(&db).await, NONE);
    db.run(&format!("{INSERT}; flush binary logs; {INSERT}; delete from note where id = 1")).await;
    master.start().await;
    assert_eq!(resumed(&db).await, NONE);
    master.start().await;
    assert_eq!(resumed(&db).await, NONE);
    db.run(INSERT).await;
    db.restart(WITHOUT_GTIDS).await;
    db.run(INSERT).await;
    eventually("it to follow again", async || master.printed().matches("serving").count() == 4)
        .await;
    assert_eq!(resumed(&db).await, NONE);

    db.run(&format!("{INSERT}; alter table note rename column title to name; alter table note rename column name to title")).await;
    master.start().await;
    assert_eq!(resumed(&db).await, ["note schema"]);

    master.kill().await;
    db.run(INSERT).await;
    db.purge().await;
    master.start().await;
    assert_eq!(resumed(&db).await, ["note expired", "other expired"]);

    // The same server, with a binlog that has the same place again.
    master.kill().await;
    let status = db.run("show binary log status").await;
    let number = status.split(['.', '\t']).nth(1).unwrap();
    db.run(&format!(
        "do sleep(1); reset binary logs and gtids to {number}; {}",
        [INSERT; 3].join("; ")
    ))
    .await;
    master.start().await;
    assert_eq!(resumed(&db).await, ["note history", "other history"]);

    let other = MySql::start(WITHOUT_GTIDS).await;
    other.run(&format!("{SCHEMA}; {INSERT}; reset binary logs and gtids to 100")).await;
    master.database_url = other.url();
    master.start().await;
    assert_eq!(resumed(&other).await, ["note history", "other history"]);
}

#[tokio::test]
async fn a_live_client_outlasts_its_binlog_file_and_is_told_of_a_reset() {
    let (db, mut master) = mastered("", SCHEMA, "note other").await;
    let mut ann = master.subscriber().await;
    db.run("do sleep(1)").await;
    db.purge().await;
    db.run(INSERT).await;
    ann.until("TXN").await;
    master.start().await;
    ann.resume().await;
    assert_eq!(assert_equal(&mut ann, &db, "note").await, NONE);

    db.run(&format!("reset binary logs and gtids; {INSERT}")).await;
    assert_eq!(ann.farewell().await["code"], "unavailable");
    ann.recover().await;
    assert_eq!(assert_equal(&mut ann, &db, "note").await, ["note history", "other history"]);

    for lsn in [ann.lsn - 1, 0, u64::MAX] {
        ann.resume_with(json!({"lsn": lsn})).await;
        assert_eq!(assert_equal(&mut ann, &db, "note").await.len(), 2, "{lsn}");
    }
}
