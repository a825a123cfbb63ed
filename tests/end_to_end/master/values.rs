use crate::support::*;

/// A type, a value in SQL, and its JSON.
const CASES: &[(&str, &str, &str)] = &[
    ("tinyint(1)", "-128", "-128"),
    ("smallint unsigned", "65535", "65535"),
    ("mediumint", "-8388608", "-8388608"),
    ("int unsigned zerofill", "4294967295", r#""4294967295""#),
    ("bigint", "-9223372036854775808", r#""-9223372036854775808""#),
    ("bigint unsigned", "18446744073709551615", r#""18446744073709551615""#),
    ("year", "0", "0"),
    ("bit(10)", "b'1000000001'", "513"),
    ("bit(64)", "~0", r#""18446744073709551615""#),
    ("float", "3.4028234e38", "3.4028235e38"),
    ("float", "0.1", "0.1"),
    ("double", "0.30000000000000004", "0.30000000000000004"),
    ("decimal(10, 2) zerofill", "0.1", r#""0.10""#),
    ("decimal(12, 0)", "-1000000000", r#""-1000000000""#),
    (
        "decimal(65, 30)",
        "-12345678901234567890123456789012345.000000000000000000000000000001",
        r#""-12345678901234567890123456789012345.000000000000000000000000000001""#,
    ),
    ("date", "'1000-01-01'", r#""1000-01-01""#),
    ("date", "'0000-00-00'", r#""0000-00-00""#),
    ("date", "'2024-00-00'", r#""2024-00-00""#),
    ("datetime", "'0000-00-00 00:00:00'", r#""0000-00-00T00:00:00""#),
    ("datetime(6)", "'9999-12-31 23:59:59.999999'", r#""9999-12-31T23:59:59.999999""#),
    ("datetime(3)", "'2024-02-29 23:59:50'", r#""2024-02-29T23:59:50""#),
    ("timestamp(6) null", "'2038-01-18 22:14:07.5'", r#""2038-01-19T03:14:07.5+00:00""#),
    ("timestamp null", "0", r#""0000-00-00T00:00:00+00:00""#),
    ("time(2)", "'-838:59:59'", r#""-838:59:59.00""#),
    ("enum('2', '1', 'it''s') charset latin1", "'1'", r#""1""#),
    ("enum('a', '🐘')", "2", r#""🐘""#),
    ("set('c', 'b', 'a')", "'a,c'", r#""c,a""#),
    ("char(5)", "'🐘 '", r#""🐘""#),
    ("text", r#"'a\0''"\\ '"#, r#""a\u0000'\"\\ ""#),
    ("varchar(9) charset latin1", "'é€'", r#""é€""#),
    ("varchar(9) charset utf16", "'🐘'", r#""🐘""#),
    ("binary(3)", "'a'", r#""\\x610000""#),
    ("blob", "x'00ff'", r#""\\x00ff""#),
    ("varbinary(3)", "''", r#""\\x""#),
    ("point", "point(1, 2)", r#""\\x000000000101000000000000000000f03f0000000000000040""#),
    (
        "json",
        r#"'{"b": [1, -1.5, 18446744073709551615, null], "aa": "é"}'"#,
        r#"{"aa":"é","b":[1,-1.5,18446744073709551615,null]}"#,
    ),
    ("json not null", "'null'", "null"),
    ("json", "null", "null"),
];

#[tokio::test]
async fn every_type_is_the_same_in_a_load_in_the_stream_and_written_back() {
    let each =
        |part: &dyn Fn(usize) -> String| Vec::from_iter((0..CASES.len()).map(part)).join(", ");
    let insert_in_sql = |id: u8| {
        format!(
            "set sql_mode = ''; insert into thing values ({id}, {}, default)",
            each(&|n| CASES[n].1.into())
        )
    };
    let schema = format!(
        "create table thing (id int primary key, {}, twice int as (id * 2)); {}",
        each(&|n| format!("c{n} {}", CASES[n].0)),
        insert_in_sql(1)
    );
    let (db, master) = mastered("--default-time-zone=-05:00", &schema, "--writable thing").await;
    let (mut ann, device) = (master.subscriber().await, master.device().await);
    let values: Value =
        serde_json::from_str(&format!("{{{}}}", each(&|n| format!(r#""c{n}": {}"#, CASES[n].2))))
            .unwrap();
    let row = |id: u8| merged(&values, json!({"id": id, "twice": 2 * id}));
    db.run(&insert_in_sql(2)).await;
    ann.accepted(&[insert("thing", row(3))]).await;
    let names = each(&|n| format!("c{n}"));
    let exact = each(&|n| match device
        .query(&format!(
            "select 1 from pragma_table_info('thing') where name = 'pgwake_exact_c{n}'"
        ))
        .len()
    {
        0 => format!("c{n}"),
        _ => format!("pgwake_exact_c{n}"),
    });
    device.run(&format!("insert into thing (id, {names}) select 4, {exact} from thing"));
    assert_mentions(&device.sync().await, "1 sent, 2 received, 0 conflicts");
    db.run(&format!("set global binlog_row_metadata = full; {}", insert_in_sql(5))).await;
    ann.subscribe(json!({})).await;
    assert_eq!(ann.rows("thing"), in_order((1..=5).map(row)));
    assert_eq!(ann.resets(), ["new"]);
    let stored =
        db.run(&format!("select {} from thing", each(&|n| format!("hex(concat(c{n}))")))).await;
    assert_eq!(Vec::from_iter(stored.lines()), [stored.lines().next().unwrap(); 5]);

    // A delete compares every column.
    device.run("delete from thing where id = 4");
    assert_mentions(&device.sync().await, "0 conflicts");
    ann.accepted(&[delete("thing", &row(1))]).await;
    assert_eq!(db.run("select group_concat(id) from thing").await, "2,3,5");

    for (kind, value) in [
        ("tinyint(1)", json!(128)),
        ("mediumint", json!(1.5)),
        ("bigint unsigned", json!(-1)),
        ("float", json!("NaN")),
        ("decimal(12, 0)", json!("1e12")),
        ("date", json!("2024-02-30")),
        ("timestamp null", json!("2040-01-01T00:00:00Z")),
        ("time(2)", json!("")),
        ("enum('2', '1', 'it''s') charset latin1", json!(3)),
        ("set('c', 'b', 'a')", json!("a,d")),
        ("char(5)", json!("too long")),
        ("varchar(9) charset latin1", json!("🐘")),
        ("blob", json!("plain")),
        ("point", json!("\\x00")),
    ] {
        let column = format!("c{}", CASES.iter().position(|case| case.0 == kind).unwrap());
        let answer = ann.write(&[update("thing", &row(2), json!({column: value}))]).await;
        assert_eq!(answer["code"], "invalid", "{kind}: {answer}");
    }
}

#[tokio::test]
async fn each_character_set_keeps_all_its_characters_both_ways() {
    let db = MySql::start("").await;
    let sets = db.run("select character_set_name from information_schema.character_sets where character_set_name <> 'binary'").await;
    let columns = Vec::from_iter(sets.lines().map(|set| format!("{set} mediumtext charset {set}")))
        .join(", ");
    let all = String::from_iter(('\u{1}'..='\u{ffff}').chain(['🐘']));
    let text =
        format!("_utf8mb4 x'{}'", String::from_iter(all.bytes().map(|byte| format!("{byte:02x}"))));
    let converted =
        Vec::from_iter(sets.lines().map(|set| format!("convert(@all using {set})"))).join(", ");
    db.run(&format!(
        "grant all on shop.* to reader; create table page (id int primary key, {columns})"
    ))
    .await;
    let mut master = Master::new(&db, "--writable page");
    master.start().await;
    let mut ann = master.subscriber().await;
    db.run(&format!("set sql_mode = '', @all = {text}; insert into page values (1, {converted})"))
        .await;
    let fields =
        Vec::from_iter(sets.lines().map(|set| format!("'{set}', convert({set} using utf8mb4)")))
            .join(", ");
    let rows = async || {
        in_order(
            db.values(&format!("select json_object('id', id, {fields}) from page"))
                .await
                .as_array()
                .unwrap()
                .clone(),
        )
    };
    let expected = rows().await;
    ann.until("TXN").await;
    for set in sets.lines() {
        assert!(ann.rows("page")[0][set] == expected[0][set], "{set}");
    }
    assert_eq!(ann.resets(), ["new"]);
    assert!(master.subscriber().await.rows("page") == expected);
    ann.accepted(&[insert("page", merged(&expected[0], json!({"id": 2})))]).await;
    assert!(rows().await == ann.rows("page"));
    assert_eq!(
        db.run(&format!("select count(distinct {}) from page", sets.replace('\n', ", "))).await,
        "1"
    );
}

#[tokio::test]
async fn keys_compare_under_their_collation_and_values_exactly() {
    let schema = "create table person (name varchar(9) primary key, city text); create table code (name varchar(9) collate utf8mb4_bin primary key);
                  insert into person values ('Zoë', 'rome'); insert into code values ('a')";
    let (db, master) = mastered("", schema, "--writable person,code").await;
    let (mut ann, device) = (master.subscriber().await, master.device().await);
    let answer = ann.write(&[insert("person", json!({"name": "ZOE"}))]).await;
    assert_eq!(
        (&answer["code"], &answer["current"]),
        (&json!("conflict"), &json!({"name": "Zoë", "city": "rome"}))
    );
    ann.accepted(&[insert("code", json!({"name": "A"}))]).await;
    let change = update("person", &json!({"name": "zoe", "city": "rome"}), json!({"city": "Rome"}));
    assert_eq!(ann.accepted(&[change]).await["keys"], json!([{"name": "Zoë"}]));

    device.run("update person set city = 'Paris'; insert into person values ('zoe', 'Oslo')");
    device.sync().await;
    assert_eq!(device.conflicts(), ["person insert conflict", "person update conflict"]);
    device.run("update person set name = 'ZOË'");
    device.sync().await;
    assert_eq!(db.rows("person").await, [json!({"name": "ZOË", "city": "Rome"})]);
    device.assert_has("person", db.rows("person").await);
}

#[tokio::test]
async fn defaults_and_numbered_keys_work_offline() {
    let schema = "create table invoice (id serial primary key, code char(36) default (uuid()), made datetime default now(), total decimal(6, 2) default 5,
                      state enum('new', 'paid') default 'new', flags bit(2) default 2, author bigint unsigned default 7, twice int as (total * 2) stored);
                  create table line (id int auto_increment primary key, invoice bigint unsigned, foreign key (invoice) references invoice (id))";
    let (db, master) = mastered("", schema, "--writable invoice,line").await;
    let device = master.device().await;
    device.run("insert into invoice default values; insert into line (invoice) values (last_insert_rowid())");
    assert_eq!(
        device
            .query("select length(code), made > '2000', total, state, flags, author from invoice"),
        [json!([36, 1, 5.0, "new", null, 7])]
    );
    assert_mentions(&device.sync().await, "2 sent, 0 received, 0 conflicts");
    assert_eq!(
        device
            .query("select i.id, flags, twice, line.id from invoice i join line on invoice = i.id"),
        [json!([1, 2, 10, 1])]
    );

    // The sync ends while the line still has its invoice's provisional key, by which its delete must not be checked.
    let mut locker = db.client("mysql");
    let mut locker = locker
        .args(["shop", "-e", "begin; select * from line for update; do sleep(60)"])
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let sleeper = "select id from information_schema.processlist where info = 'do sleep(60)'";
    eventually("the lock", async || !db.run(sleeper).await.is_empty()).await;
    device.run("insert into invoice default values; insert into line (invoice) values (last_insert_rowid())");
    let mut sync = device.spawn(&[]);
    eventually("the line's write", async || {
        !device.query(r#"select 1 from pgwake_outbox where write like '%"line"%'"#).is_empty()
    })
    .await;
    sync.kill().await.unwrap();
    db.run(&format!("kill {}", db.run(sleeper).await)).await;
    locker.wait().await.unwrap();
    device.run("delete from line where id > 1; delete from invoice where id > 1");
    assert_mentions(&device.sync().await, "0 conflicts");
    assert_eq!(db.run("select count(*) from line").await, "1");

    db.run("insert into invoice (id) values (18446744073709551000)").await;
    device.sync().await;
    assert_eq!(
        device.query("select cast(id as text) from invoice order by id"),
        [json!(["1"]), json!(["18446744073709551000"])]
    );
}
