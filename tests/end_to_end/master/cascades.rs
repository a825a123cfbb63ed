use super::{NONE, assert_equal};
use crate::support::*;
use fastrand::Rng;

/// `region` and `member` are not served. A team's name is found in either case.
const SCHEMA: &str = "
    create table region (id int primary key, about longtext);
    create table team (name varchar(9) primary key, region int, foreign key (region) references region (id) on delete cascade on update set null);
    create table member (team varchar(20), number int, primary key (team, number), foreign key (team) references team (name) on delete cascade on update cascade);
    create table task (id int auto_increment primary key, team varchar(20), number int, parent int, title longtext,
        foreign key (team, number) references member (team, number) on delete set null on update cascade,
        foreign key (parent) references task (id) on delete cascade);
    create table tag (team varchar(9), label int, primary key (team, label), foreign key (team) references team (name) on delete cascade on update cascade)";
const SERVED: &str = "team task tag";

fn statement(rng: &mut Rng) -> String {
    let mut team = || format!("'{}'", rng.choice(["a", "A", "b", "B", "é", "e", "f"]).unwrap());
    let (team, other, number, region) = (team(), team(), rng.u8(..3), rng.u8(..3));
    match rng.u8(..24) {
        0..2 => format!("insert ignore into region (id) values ({region})"),
        2..5 => format!("insert ignore into team values ({team}, {region})"),
        5..9 => format!("insert ignore into member values ({team}, {number})"),
        9..12 => format!("insert ignore into tag values ({team}, {number})"),
        12..16 => format!(
            "insert ignore into task (team, number, parent) select {team}, {number}, nullif(max(id) * {}, 0) from task",
            rng.u8(..2)
        ),
        16 => {
            format!("update ignore task set team = {team}, title = uuid() order by id desc limit 1")
        }
        17 => format!("update ignore region set id = {number} where id = {region}"),
        18 | 19 => format!(
            "set @is_free = {other} = {team} or {other} not in (select name from team); update team set name = {other} where name = {team} and @is_free"
        ),
        20 => format!("delete from member where number = {number} and team = {team}"),
        21 => format!("delete ignore from task where id % 7 = {number}"),
        22 => format!("delete from team where name = {team}"),
        _ => format!("delete from region where id = {region}"),
    }
}

#[tokio::test]
async fn others_cascades_arrive_as_changes_also_after_a_break() {
    let (db, master) = mastered(WITHOUT_GTIDS, SCHEMA, SERVED).await;
    let mut rng = Rng::with_seed(setting("PGWAKE_TEST_SEED").unwrap_or(1));
    let (mut live, mut away) = (master.subscriber().await, master.subscriber().await);
    live.invariant = |live| {
        let is_team = |name: &Value| {
            live.rows("team").iter().any(|team| folded(&team["name"]) == folded(name))
        };
        assert!(live.rows("tag").iter().all(|tag| is_team(&tag["team"])));
    };
    for round in 0..setting("PGWAKE_TEST_CASES").unwrap_or(60) {
        let statements = Vec::from_iter((0..20).map(|_| statement(&mut rng))).join("; ");
        let sql = if round % 2 == 0 { statements } else { format!("begin; {statements}; commit") };
        // Where MySQL logs cascades, it refuses some of these.
        assert!(db.try_run(&sql).await.is_ok() || db.logs_cascades().await, "{sql}");
        assert_eq!(assert_equal(&mut live, &db, SERVED).await, NONE, "{sql}");
    }
    // With this in between, it is too far back for the entries in memory.
    db.run(
        &["replace into region values (9, repeat('x', 900000)); delete from region where id = 9";
            20]
            .join("; "),
    )
    .await;
    away.resume().await;
    assert_eq!(assert_equal(&mut away, &db, SERVED).await, NONE);
}

fn folded(name: &Value) -> String {
    name.as_str().unwrap().to_lowercase().replace('é', "e")
}

#[tokio::test]
async fn a_clients_cascades_outlast_a_restart_and_those_not_followed_reload() {
    let rows = "insert into team (name) values ('a'), ('b'), ('c'); insert into member select name, 1 from team;
                insert into task (team, number) table member; insert into tag table member";
    let (db, mut master) =
        mastered("", &format!("{SCHEMA}; {rows}"), "--writable team,task,tag").await;
    let (mut ann, mut bob) = (master.subscriber().await, master.member("bob").await);
    let tag = |team: &str| json!({"team": team, "label": 1});
    let taken =
        json!({"type": "UPDATE", "table": "team", "prior": {"name": "a"}, "post": {"name": "B"}});
    assert_eq!(bob.write(&[taken]).await["sqlstate"], "23505");
    bob.accepted(&[
        json!({"type": "UPDATE", "table": "team", "prior": {"name": "a"}, "post": {"name": "z"}}),
        json!({"type": "UPDATE", "table": "tag", "prior": tag("z"), "post": {"label": 2}}),
        delete("team", &json!({"name": "b"})),
        delete("tag", &tag("b")),
    ])
    .await;
    master.start().await;
    ann.resume().await;
    assert_eq!(assert_equal(&mut ann, &db, SERVED).await, NONE);
    assert_eq!(ann.rows("tag"), in_order([tag("c"), json!({"team": "z", "label": 2})]));

    let reloaded: &[&str] =
        if db.logs_cascades().await { &NONE } else { &["tag schema", "task schema"] };
    master.kill().await;
    db.run("delete from team where name = 'c'").await;
    master.start().await;
    ann.resume().await;
    assert_eq!(assert_equal(&mut ann, &db, SERVED).await, reloaded);

    db.run("insert into task (team, number, title) values ('z', 1, repeat('x', 9 << 20))").await;
    db.run("delete from team").await;
    assert_eq!(assert_equal(&mut ann, &db, SERVED).await, reloaded);
}

#[tokio::test]
async fn a_cascade_from_a_table_that_comes_moves_or_is_half_hidden_is_not_missed() {
    let schema = "
        create database other; create table other.account (id int primary key); grant references on other.* to reader;
        create table other.hidden (id int primary key); create table top (id int primary key);
        create table middle (secret int, id int primary key, top int, foreign key (top) references top (id) on delete cascade);
        create table leaf (id int primary key, middle int, account int, foreign key (middle) references middle (id) on delete cascade,
            foreign key (account) references other.account (id) on delete cascade);
        create table tables (id int primary key);
        insert into other.account values (1), (2), (3), (4), (5); insert into top table other.account;
        insert into middle select 0, id, id from top; insert into leaf select id, id, id from top; insert into tables values (1);
        revoke all on shop.* from reader; grant select (id, top) on middle to reader;
        grant select on top to reader; grant select on leaf to reader; grant select on tables to reader";
    let (db, master) = mastered("", schema, "leaf tables").await;
    let mut ann = master.subscriber().await;
    for statements in [
        "delete from top where id = 1; truncate tables",
        "use other; alter table account add first int first; delete from account where id = 2",
        "use other; rename table account to person; delete from person where id = 3",
        "set foreign_key_checks = 0; drop table top",
        "create table top (id int primary key); insert into top values (4), (5); delete from top where id = 4",
    ] {
        db.run(statements).await;
        assert_equal(&mut ann, &db, "leaf tables").await;
    }
    assert_eq!(ann.rows("leaf").len(), 1);
    if !db.logs_cascades().await {
        db.run("revoke references on other.* from reader").await;
        ann.subscribe(json!({})).await;
        assert_eq!(ann.errors(), json!({"leaf": "unsupported"}));
    }
}

#[tokio::test]
async fn many_cascades_among_many_changed_rows_are_followed_under_each_collation() {
    let numbers = "with recursive n (i) as (select 1 union all select i + 1 from n where i < 900)";
    let tables = [
        ("padded", "utf8mb4_unicode_ci"),
        ("plain", "utf8mb4_0900_ai_ci"),
        ("old", "latin1_swedish_ci"),
    ];
    let schema = tables.map(|(name, collation)| format!(
        "create table {name}_parent (id varchar(9) collate {collation} primary key);
         create table {name} (id int auto_increment primary key, parent varchar(9) collate {collation},
             foreign key (parent) references {name}_parent (id) on update cascade on delete cascade);
         insert into {name}_parent {numbers} select concat('k', i) from n; insert ignore into {name}_parent values ('k1 '), (''); "
    ));
    let (db, master) = mastered("", &schema.concat(), "padded plain old").await;
    let mut ann = master.subscriber().await;
    for (name, _) in tables {
        db.run(&format!(
            "begin; insert into {name} (parent) {numbers} select concat('K', i) from n; insert into {name} (parent) values ('k1 '), (''), (null);
             update {name}_parent set id = concat(id, '!') where id not like '% ' and id not like '%9';
             delete from {name}_parent where id like '%2!' or id like '%9'; commit"
        ))
        .await;
        assert_eq!(assert_equal(&mut ann, &db, name).await, NONE);
    }
}
