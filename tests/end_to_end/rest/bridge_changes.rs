//! Changes to the configuration and to the tables.

use super::rails::Bridged;
use crate::support::*;

#[tokio::test]
async fn a_field_that_is_added_to_the_maps_loses_neither_sides_values() {
    let it = Bridged::new("poll = '1h'", "30s").await;
    let Bridged { db, api, bridge, .. } = &it;
    for (name, email) in [("theirs", json!("t@example.com")), ("ours", Value::Null)] {
        api.state().create(
            "author",
            json!({"name": name, "email": email}),
            api.now() - jiff::SignedDuration::from_hours(9),
        );
    }
    api.state().create("author", json!({"name": "newest"}), api.now());
    let mut running = it.start().await;
    it.until_equal().await;
    running.kill().await.unwrap();
    db.run("alter table author add email text, add told text; update author set email = 'o@example.com' where name = 'ours'").await;
    let receive = "\nreceive = { email = 'email', told = 'name' }";
    bridge.configure(
        &(bridge
            .toml()
            .replace("{ name = ", "{ email = 'email', name = ")
            .replace("table = \"article\"", "table = 'public.article'")
            + receive),
    );
    let _running = it.start().await;
    db.until("exists (select from author where email like 't@%')").await;
    it.until_equal().await;
    assert!(api.state().with("email", "o@example.com").is_some());
    assert_eq!(it.writes(), ["PUT"]);
    // A field that goes out from one column and comes back into another.
    db.run("update author set name = 'renamed' where name = 'theirs'").await;
    db.until("exists (select from author where told = 'renamed' and email like 't@%')").await;
}

#[tokio::test]
async fn what_would_pass_for_deletes_or_for_other_records_is_refused() {
    let mut it = Bridged::new("poll = '50ms'", "30s").await;
    it.db
        .run("insert into article (title) values ('a'); insert into author (name) values ('a')")
        .await;
    let mut running = it.start().await;
    it.until_equal().await;
    it.db.run("update author set external_id = '999', name = 'b'").await;
    it.db
        .until("exists (select from pgwake_bridge.outbox where error like '%linked to record%')")
        .await;
    it.db.run("create table copy (like article including all); drop table article; alter table copy rename to article; select pgwake.enable('article')").await;
    it.db.until("exists (select from pgwake_bridge.outbox where error like '%made anew%')").await;
    running.kill().await.unwrap();
    assert_mentions(&it.bridge.fails(&[]).await, "made anew and is empty");
    it.db.run("delete from pgwake_bridge.resources where resource = 'article'; update author set (name, external_id) = (select 'a', remote_id from pgwake_bridge.links where resource = 'author')").await;
    let mut running = it.start().await;
    it.until_equal().await;
    running.kill().await.unwrap();

    it.db.run("alter table article rename to story").await;
    it.bridge.configure(&it.bridge.toml().replace("table = \"article\"", "table = 'story'"));
    it.bridge.succeeds(&["--resend"]).await;
    assert_eq!(
        it.db.value("select json_agg(resource order by resource) from pgwake_bridge.links").await,
        json!(["author", "story"])
    );
    it.bridge.configure(&it.bridge.toml().replace(&it.api.url, &format!("{}/v2", it.api.url)));
    assert_mentions(&it.bridge.fails(&[]).await, "--moved");
    it.bridge.succeeds(&["--moved", "--resend"]).await;

    it.db.run("create role app login; grant all on schema pgwake_bridge to app; grant all on all tables in schema public, pgwake_bridge to app; alter table story enable row level security").await;
    it.bridge.variables = vec![("DATABASE_URL", it.db.url_for("app"))];
    assert_mentions(&it.bridge.fails(&[]).await, "row-level security may hide");
    assert_eq!(it.writes(), ["POST", "POST"]);
}
