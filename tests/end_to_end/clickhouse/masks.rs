use super::{KEY, of_postgres, table};
use crate::support::*;

const PEOPLE: &str = r#"
    create table person (id int primary key, email text, email_kind text, phone bigint, tags text[] not null default '{}', profile jsonb, settings text);
    insert into person values
        (1, 'secret@a', 'work', 5550100, '{secret-tag}', '{"contacts": [{"email": "secret@b", "n": 1.10}], "card": {"pin": 5550101, "brand": "plain"}}',
         e'--- !ruby/hash:ActiveSupport::HashWithIndifferentAccess\n:token: &a secret-token\n:theme: no\nnested: !ruby/object:Thing\n  :email: *a\n  3: null\n'),
        (2, null, null, null, '{}', null, 'token: [secret-token'),
        (3, null, null, null, '{}', null, 'token:secret-token')"#;

#[tokio::test]
async fn columns_and_paths_are_masked_by_a_keyed_hash_with_exceptions() {
    let flags = [
        "--mask-key",
        KEY,
        "--yaml-columns",
        "settings",
        "--mask",
        r"email, phone,tags,person\.profile\.card,settings.token",
        "--unmask",
        "email_kind,profile.card.brand",
    ];
    let (_db, _wake, historian) = of_postgres(PEOPLE, &flags).await;
    historian.create("person").await;
    historian.copy(&[]).await;
    let hash = async |text: &str| {
        historian
            .store
            .query(&format!(
                "select toString(reinterpretAsUInt64(HMAC('sha256', '{text}', '{KEY}')))"
            ))
            .await[0]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let (email, pin, token) =
        (hash("secret@b").await, hash("5550101").await, hash("secret-token").await);
    assert_eq!(
        historian.store.latest("person", "email, email_kind, phone, tags, profile, settings").await,
        json!([
            [
                hash("secret@a").await,
                "work",
                hash("5550100").await,
                [hash("secret-tag").await],
                format!(
                    r#"{{"card":{{"brand":"plain","pin":{pin}}},"contacts":[{{"email":{email},"n":1.10}}]}}"#
                ),
                format!(
                    r#"{{"nested":{{"3":null,"email":{token}}},"theme":"no","token":{token}}}"#
                )
            ],
            [null, null, null, [], null, hash("token: [secret-token").await],
            [null, null, null, [], null, hash("token:secret-token").await]
        ])
    );
    assert_eq!(historian.copy(&["--print-hash", "secret@b"]).await.trim(), email);
    assert!(!(historian.store.everything().await + &historian.printed()).contains("secret"));
}

#[tokio::test]
async fn masks_that_would_not_work_are_refused_and_cityhash_is_clickhouses() {
    let (db, _wake, historian) = of_postgres(PEOPLE, &[]).await;
    historian.store.run(&table("person", "id Int32, email Nullable(UInt64), phone Nullable(Int64), profile Nullable(String), settings Nullable(String)")).await;
    for (flags, message) in [
        ("--mask email", "masks need --mask-key-file"),
        ("--mask email --mask-key short", "16 bytes"),
        ("--cityhash --mask emial", "\"emial\" matches no column"),
        ("--cityhash --mask person.settings.token", "--yaml-columns"),
        ("--cityhash --mask email --unmask Email", "\"Email\" matches no column"),
        ("--cityhash --mask (", "regular expressions"),
        (&format!("--mask-key {KEY} --mask phone"), "cannot hold a hash"),
    ] {
        assert_mentions(&historian.fails(&Vec::from_iter(flags.split(' '))).await, message);
    }
    db.run("insert into person (id, email) select 100 + g, repeat('a', g) from generate_series(0, 200) g").await;
    assert_mentions(
        &historian.copy(&["--cityhash", "--mask", "phone,profile,settings"]).await,
        "\"person.phone\" is not masked",
    );
    let agreeing = "select count() from $db.person where id >= 100 and email = cityHash64(repeat('a', id - 100))";
    assert_eq!(historian.store.query(agreeing).await, json!([201]));
    assert!(!historian.store.everything().await.contains("secret"));

    historian.store.run("truncate table $db.person").await;
    let same = ["--cityhash", "--mask", "phone,profile,settings"];
    for (flags, message) in [
        (&[][..], "had --mask \"phone\""),
        (&[&same[..], &["--unmask", "profile"]].concat(), "did not have --unmask"),
        (
            &["--mask-key", KEY, "--mask", "phone,profile,settings", "--unmask", "phone"],
            "another key",
        ),
        (&["--mask-key", &format!("'{KEY}'")], "in quotes"),
    ] {
        assert_mentions(&historian.fails(flags).await, message);
    }
    db.run(r"insert into person (id, settings) values (4, e'a: &a {zip: 007, n: 123456789012345678901234567890, f: 1.10, i: .inf, s: !!str 1}\nb: {<<: *a, zip: ~}'), (5, ''), (6, repeat('- ', 100000))").await;
    historian
        .copy(&["--cityhash", "--yaml-columns", "settings", "--force-dump", "--accept-masks"])
        .await;
    let rest = r#""f":1.10,"i":".inf","n":123456789012345678901234567890,"s":"1","zip""#;
    let settings = historian.store.latest("person", "settings").await;
    assert_eq!(
        [&settings[3], &settings[4]],
        [&format!(r#"{{"a":{{{rest}:"007"}},"b":{{{rest}:null}}}}"#), ""]
    );
    assert_eq!(
        historian.store.latest("person", "settings").await[2],
        r#"{"rawYaml":"token:secret-token"}"#
    );
}
