//! What one connection's subsets may cost. `tests/properties/work.rs` counts the work of each text.

use crate::support::*;

const ITEM: &str =
    "create table item (id int primary key, name text); insert into item values (1, 'a')";

fn subset(id: usize, condition: &str, params: Value) -> Value {
    json!({"id": id.to_string(), "table": "item", "where": condition, "params": params})
}

#[tokio::test]
async fn a_connections_conditions_share_one_allowance_of_memory() {
    let (_db, wake) = read_only(ITEM).await;
    // Each takes about 1.6 MiB.
    let long = |id| subset(id, "id = any($1)", json!([Vec::from_iter(0..10_000)]));
    let mut client = wake.visitor().await;
    client.subscribe(json!({"subsets": Vec::from_iter((0..12).map(long))})).await;
    assert_eq!(client.errors(), json!({}));

    let mut subsets = Vec::from_iter((0..18).map(long));
    subsets.push(subset(99, "id = 1", json!([])));
    client.subscribe(json!({"subsets": subsets})).await;
    assert_eq!(client.error("17")["code"], "too_large");
    assert_mentions(client.error("17")["message"].as_str().unwrap(), "24 MiB");
    assert_eq!((client.rows("0").len(), client.rows("99").len()), (1, 1));

    client.subscribe(json!({"subsets": [long(17)]})).await;
    assert_eq!(client.rows("17").len(), 1);
}

#[tokio::test]
async fn overlong_lists_refuse_only_their_subset() {
    let (_db, wake) = read_only(ITEM).await;
    let subsets = [
        subset(0, "id = $1", json!(vec![1; 65_536])),
        json!({"id": "1", "table": "item", "columns": vec!["name"; 10_001]}),
        json!({"id": "2", "table": "item", "columns": vec!["name"; 10_000]}),
        subset(3, &format!("{}name{}", "a.trim(".repeat(30), ")".repeat(30)), json!([])),
    ];
    let client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    assert_eq!(client.errors(), json!({"0": "too_large", "1": "too_large", "3": "too_large"}));
    assert_eq!(client.rows("2").len(), 1);
}

#[tokio::test]
async fn a_long_condition_goes_on_through_a_change_of_the_catalog() {
    let (db, wake) = read_only(ITEM).await;
    let values = Vec::from_iter((0..5000).map(|id| id.to_string())).join(",");
    let subsets = [subset(0, &format!("id in ({values})"), json!([]))];
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    db.run("create type unrelated as enum ('a'); grant select on item to public").await;
    db.run("insert into item values (2, 'b'), (5000, 'c')").await;
    client.converge_on("0", db.rows("item").await[..2].to_vec()).await;
}

#[tokio::test]
async fn constants_that_print_as_a_gigabyte_are_refused_unprinted() {
    let (_db, wake) = read_only("create table item (id int primary key, data jsonb)").await;
    // Postgres would find this mistake first.
    let numbers = format!("[{}]", "1e131071,".repeat(7_000));
    let subsets = [subset(0, &format!("data @> '{numbers}'"), json!([]))];
    let client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    assert_eq!(client.errors(), json!({"0": "too_large"}));
}
