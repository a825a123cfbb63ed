//! The Rust client, against a real server.

use crate::permissions::ME;
use crate::support::*;
use pgwake::client::{Client, Login, Update};
use pgwake::protocol::{ChangeRequest, Code, Subset, SubsetId, TableName};

fn rows(client: &Client, subset: &str) -> Option<Vec<Value>> {
    let rows = client.replica().rows(&SubsetId(subset.into()))?;
    Some(in_order(
        rows.map(|row| serde_json::from_str(&serde_json::to_string(row).unwrap()).unwrap()),
    ))
}

async fn next(client: &mut Client) -> Update {
    tokio::time::timeout(TIMEOUT, client.next()).await.unwrap().unwrap()
}

async fn converge(client: &mut Client, expected: Vec<Value>) {
    while rows(client, "task").as_ref() != Some(&expected) {
        next(client).await;
    }
}

#[tokio::test]
async fn it_keeps_a_replica_and_writes_once_across_a_restart() {
    let (db, mut wake) = writable(&format!(
        "create table task (id serial primary key, project int); create table seat (person text, project int, primary key (person, project));
         alter table task enable row level security;
         create policy seated on task using (project in (select project from seat where person = {ME}));
         insert into seat values ('ann', 1); insert into task (project) values (1), (2), (1)"
    ))
    .await;
    let anns = "(select task.* from task join seat using (project))";
    let login = Login {
        url: wake.url(),
        token: Some(token(json!({"sub": "ann"}))),
        is_renewed: false,
        token_advice: "",
    };
    let subsets = ["task", "missing"].map(|name| Subset::whole(TableName(name.into())));
    let mut client = Client::open(login, &subsets).await.unwrap();
    assert!(matches!(next(&mut client).await, Update::Ended { code: Code::Forbidden, .. }));
    for change in [
        "select",
        "update task set id = 9 where id = 1",
        "update seat set project = 2",
        "alter table task add done bool",
    ] {
        db.run(change).await;
        converge(&mut client, db.rows(anns).await).await;
    }

    wake.stop().await;
    db.run("insert into seat values ('ann', 1); delete from task where id = 2").await;
    let change = |project| {
        serde_json::from_str::<ChangeRequest>(
            &insert("task", json!({"project": project})).to_string(),
        )
        .unwrap()
    };
    let ids =
        [client.write(&[change(2)]).await.unwrap(), client.write(&[change(3)]).await.unwrap()];
    wake.start().await;
    let mut outcomes = Vec::new();
    while outcomes.len() < 2 {
        match next(&mut client).await {
            Update::Accepted(accepted) => outcomes.push((accepted.id, None)),
            Update::Rejected(rejected) => outcomes.push((rejected.id, Some(rejected.code))),
            _ => {}
        }
    }
    assert_eq!(outcomes, [(ids[0], None), (ids[1], Some(Code::Forbidden))]);
    converge(&mut client, db.rows(anns).await).await;
    assert_eq!(rows(&client, "task").unwrap().len(), 3);
}
