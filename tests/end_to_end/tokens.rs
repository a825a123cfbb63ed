//! A provider's keys, issuers and audiences, secrets in files, and `pgwake token`.

mod key;
mod provider;

use crate::support::*;
use key::{ISSUER, Key, base64url};
use provider::Provider;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, BufReader};

/// A database, and a sidecar for it that is not started yet.
async fn installed() -> (Postgres, Sidecar) {
    let db = Postgres::start().await;
    db.run("create table note (id int primary key, claims text default current_setting('request.jwt.claims', true))").await;
    let wake = Sidecar::new(&db.url());
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "note", "--writable"]).await;
    (db, wake)
}

async fn start(wake: &mut Sidecar, flags: &[&str]) {
    wake.flags = vec!["--role", "member"];
    wake.flags.extend(flags.iter().map(|flag| &*flag.to_string().leak()));
    if flags.contains(&"--jwks-url") && !flags.contains(&"--jwt-issuer") {
        wake.flags.extend(["--jwt-issuer", ISSUER]);
    }
    wake.start().await;
}

async fn serving(flags: &[&str]) -> (Postgres, Sidecar) {
    let (db, mut wake) = installed().await;
    start(&mut wake, flags).await;
    (db, wake)
}

async fn present(wake: &Sidecar, token: &str) -> Replica {
    Replica::connect(wake.url(), Some(token.into())).await
}

async fn signed_in(wake: &Sidecar, token: &str) -> Replica {
    let mut client = present(wake, token).await;
    client.until("AUTH_OK").await;
    client
}

async fn assert_refused(wake: &Sidecar, token: &str, code: &str, cause: &str) {
    let answer = present(wake, token).await.until("AUTH_OK ERROR").await;
    assert_eq!(answer["code"], code, "{cause}: {answer}");
    assert_mentions(answer["message"].as_str().unwrap(), cause);
}

async fn until_logged(wake: &Sidecar, text: &str) {
    eventually(text, async || wake.printed().contains(text)).await;
}

async fn minted(arguments: &[&str]) -> String {
    let output = pgwake(&["token"]).args(arguments).output().await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().strip_suffix('\n').unwrap().into()
}

#[tokio::test]
async fn each_algorithm_works_with_and_without_a_key_id_and_beside_a_secret() {
    let (rsa, p256, p384, ed) = (Key::rsa(), Key::p256(), Key::p384(), Key::ed25519());
    // Its x starts with a zero byte, which one entry leaves out.
    let p521 = std::iter::repeat_with(Key::p521).find(|key| key.public_bytes()[1] == 0).unwrap();
    let modulus = rsa.entry("")["n"].as_str().unwrap().to_owned();
    let provider = Provider::start(&[
        json!({"kty": "AKP", "kid": "future"}),
        json!({"kty": "RSA", "kid": "broken", "n": "?"}),
        json!("no key at all"),
        Key::p256().entry("decoy"),
        rsa.entry("rsa"),
        merged(&rsa.entry("padded"), json!({"n": format!("AAAA{modulus}==")})),
        merged(&p256.entry("p256"), json!({"alg": "ES256", "use": "sig", "key_ops": ["verify"]})),
        p384.entry("p384"),
        ed.entry("ed"),
        merged(&ed.entry("named"), json!({"alg": "Ed25519"})),
        merged(&p521.entry("p521"), json!({"alg": "ES512"})),
        merged(&p521.entry("short"), json!({"x": base64url(&p521.public_bytes()[2..67])})),
    ])
    .await;
    let (_db, wake) = serving(&["--jwks-url", &provider.url, "--jwt-secret", SECRET]).await;
    until_logged(&wake, r#"skipped "future""#).await;
    let by_rsa = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"].map(|a| (&rsa, a, "rsa"));
    let others = [
        (&p256, "ES256", "p256"),
        (&p384, "ES384", "p384"),
        (&ed, "EdDSA", "ed"),
        (&ed, "Ed25519", "ed"),
        (&ed, "Ed25519", "named"),
        (&ed, "EdDSA", "named"),
        (&p521, "ES512", "p521"),
        (&p521, "ES512", "short"),
    ];
    for (key, algorithm, id) in by_rsa.into_iter().chain(others) {
        signed_in(&wake, &key.token(algorithm, id)).await;
        signed_in(&wake, &key.sign(json!({"alg": algorithm}), json!({}))).await;
    }
    signed_in(&wake, &rsa.token("RS256", "padded")).await;
    assert_refused(&wake, &Key::p521().token("ES512", "p521"), "unauthorized", "not signed").await;
    signed_in(&wake, &token(json!({"iss": ISSUER}))).await;
    assert_eq!(provider.fetches(), 1);
}

#[tokio::test]
async fn a_key_verifies_only_what_it_is_for() {
    let (rsa, p256, for_encryption) = (Key::rsa(), Key::p256(), Key::p256());
    let (shared, confused) = (Key::Hmac(vec![7; 32]), Key::Hmac(rsa.public_bytes().into()));
    let provider = Provider::start(&[
        merged(&rsa.entry("rsa"), json!({"alg": "RS256"})),
        p256.entry("p256"),
        merged(&for_encryption.entry("enc"), json!({"use": "enc"})),
        shared.entry("oct"),
    ])
    .await;
    let (_db, mut wake) = serving(&["--jwks-url", &provider.url, "--jwks-refresh", "1s"]).await;
    let own_key = json!({"alg": "ES256", "jwk": for_encryption.entry("own")});
    let unsigned = [r#"{"alg":"none","kid":"rsa"}"#, r#"{"exp":9999999999}"#, ""].map(base64url);
    for (token, cause) in [
        (confused.token("HS256", "rsa"), "has no --jwt-secret"),
        (shared.token("HS256", "oct"), "has no --jwt-secret"),
        (rsa.token("PS256", "rsa"), "is not for PS256"),
        (rsa.token("RS256", "p256"), "is not for RS256"),
        (p256.token("ES384", "p256"), "is not for ES384"),
        (Key::p256().token("ES256", "p256"), "not signed with the key that it names"),
        (for_encryption.token("ES256", "enc"), "not signed with a key at"),
        (for_encryption.sign(own_key, json!({})), "not signed with a key at"),
        (p256.sign(json!({"alg": "ES256"}), json!({"exp": 1})), "has expired"),
        (p256.token("ES512", "p256"), "is not for ES512"),
        (p256.sign(json!({"alg": "ES256"}), json!({"exp": "9999999999"})), "not a number"),
        (p256.sign(json!({"alg": "ES256", "crit": ["later"], "later": 1}), json!({})), "not a JWT"),
        (unsigned.join("."), "not a JWT"),
    ] {
        assert_refused(&wake, &token, "unauthorized", cause).await;
    }

    wake.stop().await;
    start(&mut wake, &["--jwks-url", &provider.url, "--jwt-secret", SECRET]).await;
    for token in [confused.token("HS256", "rsa"), shared.token("HS256", "oct")] {
        assert_refused(&wake, &token, "unauthorized", "this server's secret").await;
    }
}

#[tokio::test]
async fn a_new_key_works_on_first_use_and_unknown_ones_share_a_fetch() {
    let (old, new) = (Key::p256(), Key::p256());
    let provider = Provider::start(&[old.entry("old")]).await;
    let (_db, wake) = serving(&["--jwks-url", &provider.url]).await;
    let mut renewed = signed_in(&wake, &old.token("ES256", "old")).await;
    provider.publish(&[old.entry("old"), new.entry("new")]);
    renewed.send("AUTH", json!({"token": new.token("ES256", "new")})).await;
    let mut nameless = present(&wake, &new.sign(json!({"alg": "ES256"}), json!({}))).await;
    let mut strangers = Vec::new();
    for number in 0..40 {
        strangers.push(present(&wake, &new.token("ES256", &format!("unknown {number}"))).await);
        signed_in(&wake, &old.token("ES256", "old")).await;
    }
    renewed.until("AUTH_OK").await;
    nameless.until("AUTH_OK").await;
    for stranger in &mut strangers {
        assert_eq!(stranger.until("AUTH_OK ERROR").await["code"], "unauthorized");
    }
    // One at the start and one for all of these, with room for a slow machine.
    assert!(provider.fetches() <= 5, "{} fetches", provider.fetches());
}

#[tokio::test]
async fn keys_outlast_an_outage_but_not_their_withdrawal() {
    let (key, unknown) = (Key::ed25519(), Key::ed25519());
    let provider = Provider::start(&[]).await;
    provider.reply("503 Service Unavailable", "");
    let (_db, wake) = serving(&["--jwks-url", &provider.url, "--jwks-refresh", "1s"]).await;
    let token = key.token("EdDSA", "key");
    assert_refused(&wake, &token, "unavailable", "cannot fetch the keys").await;
    provider.publish(&[key.entry("key")]);
    signed_in(&wake, &token).await;

    provider.reply("500 Internal Server Error", "");
    until_logged(&wake, "the last ones stay: it answered 500").await;
    signed_in(&wake, &token).await;
    assert_refused(&wake, &unknown.token("EdDSA", "unknown"), "unavailable", "cannot fetch").await;

    provider.publish(&[]);
    until_logged(&wake, "no usable key").await;
    assert_refused(&wake, &token, "unauthorized", "not signed with a key at").await;
}

#[tokio::test]
async fn the_operator_is_told_what_is_wrong_with_the_url() {
    let (provider, elsewhere) = (Provider::start(&[]).await, Provider::start(&[]).await);
    let url = format!("{}?key=s3cret", provider.url);
    let (_db, wake) = serving(&["--jwks-url", &url, "--jwks-refresh", "1s"]).await;
    for (status, body, cause) in [
        ("200 OK", json!({"jwks_uri": elsewhere.url}).to_string(), "OpenID discovery document"),
        ("200 OK", "\n<!doctype html>".into(), "an HTML page"),
        ("200 OK", " ".repeat(2 << 20), "more than 1048576 bytes"),
        ("404 Not Found", String::new(), "404 Not Found; check --jwks-url"),
    ] {
        provider.reply(status, &body);
        until_logged(&wake, cause).await;
    }

    // This address is not loopback, yet it would lead to the test's own server.
    let exposed = elsewhere.url.replace("127.0.0.1", "0.0.0.0");
    provider.redirect(&exposed);
    until_logged(&wake, "redirects to an address without https").await;
    let printed = wake.fails(&["serve", "--role", "member", "--jwks-url", &exposed]).await;
    assert_mentions(&printed, "only for loopback");
    assert_eq!(elsewhere.fetches(), 0);
    provider.redirect(&elsewhere.url);
    eventually("the redirect", async || elsewhere.fetches() > 0).await;
    assert!(!wake.printed().contains("s3cret"));
}

/// Only on Linux do the authorities come from `SSL_CERT_FILE`.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn https_needs_a_trusted_certificate_and_is_never_left() {
    let key = Key::p256();
    let (provider, certificate) = Provider::start_with_tls(&[key.entry("key")]).await;
    let (_, another_certificate) = Provider::start_with_tls(&[]).await;
    let plain = Provider::start(&[]).await;
    let (db, mut wake) = installed().await;
    let (trusted, log) = (db.home().join("trusted.crt"), db.home().join("pgwake.log"));
    let start_trusting = async |wake: &mut Sidecar, certificate: &str| {
        std::fs::write(&trusted, certificate).unwrap();
        let mut serve = wake.command(&["serve", "--role", "member", "--jwks-refresh", "1s"]);
        serve.env("PGWAKE_JWT_ISSUER", ISSUER);
        serve.env("PGWAKE_JWKS_URL", &provider.url).env("SSL_CERT_FILE", &trusted);
        wake.process = Some(serve.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap());
        wake.until_ready(true).await;
    };
    let has_logged = |text| std::fs::read_to_string(&log).unwrap().contains(text);

    start_trusting(&mut wake, &another_certificate).await;
    assert_refused(&wake, &key.token("ES256", "key"), "unavailable", "cannot fetch").await;
    eventually("the cause", async || has_logged("certificate")).await;
    wake.stop().await;

    start_trusting(&mut wake, &certificate).await;
    signed_in(&wake, &key.token("ES256", "key")).await;
    provider.redirect(&plain.url);
    eventually("the refusal", async || has_logged("without https")).await;
    assert_eq!(plain.fetches(), 0);
}

#[tokio::test]
async fn a_token_expires_while_its_renewal_waits_for_a_silent_provider() {
    let provider = Provider::start(&[]).await;
    provider.fall_silent();
    let (_db, wake) = serving(&["--jwks-url", &provider.url, "--jwt-secret", SECRET]).await;
    let brief = token(json!({"iss": ISSUER, "exp": jsonwebtoken::get_current_timestamp() + 2}));
    let mut client = present(&wake, &brief).await;
    client.send("AUTH", json!({"token": Key::p256().token("ES256", "new")})).await;
    assert_eq!(client.until("ERROR").await["message"], "the token has expired");
    until_logged(&wake, "no answer within").await;
}

#[tokio::test]
async fn issuer_and_audience_are_required_once_they_are_given() {
    let key = Key::p256();
    let provider = Provider::start(&[key.entry("key")]).await;
    let parties = ["--jwt-issuer", "one/", "--jwt-issuer", "two", "--jwt-audience", "app,api"];
    let (_db, wake) =
        serving(&[&parties[..], &["--jwks-url", &provider.url, "--jwt-secret", SECRET]].concat())
            .await;
    let by_key = |claims| key.sign(json!({"alg": "ES256", "kid": "key"}), claims);
    for sign in [&by_key as &dyn Fn(Value) -> String, &token] {
        signed_in(&wake, &sign(json!({"iss": "one/", "aud": "api"}))).await;
        signed_in(&wake, &sign(json!({"iss": "two", "aud": ["other", "app"]}))).await;
        for (claims, cause) in [
            (json!({"iss": null, "aud": "app"}), "no iss claim"),
            (json!({"iss": "one", "aud": "app"}), r#"iss claim is "one""#),
            (json!({"iss": "two"}), "no aud claim"),
            (json!({"iss": "two", "aud": "other"}), "--jwt-audience"),
            (json!({"iss": "two", "aud": []}), "--jwt-audience"),
        ] {
            assert_refused(&wake, &sign(claims), "unauthorized", cause).await;
        }
    }
    let printed = wake.fails(&["serve", "--anon-role", "web", "--jwt-issuer", "one"]).await;
    assert_mentions(&printed, "need --jwks-url or --jwt-secret");
}

#[tokio::test]
async fn a_providers_token_for_another_app_is_refused_by_default() {
    let key = Key::p256();
    let provider = Provider::start(&[key.entry("key")]).await;
    let (_db, wake) = serving(&["--jwks-url", &provider.url, "--jwt-secret", SECRET]).await;
    let by_key = |claims| key.sign(json!({"alg": "ES256"}), claims);
    signed_in(&wake, &by_key(json!({}))).await;
    for audience in [json!("other"), json!(["other", "more"]), json!([]), json!(""), json!(7)] {
        let claims = json!({"iss": ISSUER, "aud": audience});
        assert_refused(&wake, &by_key(claims.clone()), "unauthorized", "no --jwt-audience").await;
        signed_in(&wake, &token(claims)).await;
    }
    let serve = ["serve", "--role", "member", "--jwks-url", &provider.url, "--jwt-issuer", " "];
    assert_mentions(&wake.fails(&serve).await, "--jwks-url needs --jwt-issuer");
}

#[tokio::test]
async fn the_role_may_come_from_another_claim() {
    let shared = ["--jwt-secret", SECRET, "--role-claim", "app.role", "--role", "web"];
    let (_db, wake) = serving(&shared).await;
    for (token, role) in [
        (token(json!({"role": ["owner", "web"]})), "member"),
        (token(json!({"role": "owner", "app": {"role": "web"}})), "web"),
        (minted(&shared).await, "web"),
    ] {
        assert_eq!(present(&wake, &token).await.until("AUTH_OK").await["role"], role);
    }
}

#[tokio::test]
async fn secret_files_are_read_as_editors_save_them() {
    let (db, mut wake) = installed().await;
    let [secret_file, url_file] =
        ["secret", "url"].map(|name| db.home().join(name).display().to_string());
    std::fs::write(&secret_file, format!("\u{feff}{SECRET}\r\n")).unwrap();
    std::fs::write(&url_file, format!("\u{feff}{}\r\n", db.url())).unwrap();
    wake.database_url = "outranked by the file".into();
    start(&mut wake, &["--jwt-secret-file", &secret_file, "--database-url-file", &url_file]).await;
    signed_in(&wake, &token(json!({}))).await;
    for saved in [SECRET.into(), format!("{SECRET}\n"), format!("{SECRET} \n\n")] {
        std::fs::write(&secret_file, saved).unwrap();
        signed_in(&wake, &minted(&["--jwt-secret-file", &secret_file]).await).await;
    }
}

#[tokio::test]
async fn a_bad_secret_file_is_explained_and_never_repeated() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let assert_explained = async |command: &mut tokio::process::Command, cause| {
        let (succeeded, printed) = outcome(command).await;
        assert!(!succeeded && !printed.contains(SECRET), "{printed}");
        assert_mentions(&printed, cause);
    };
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    for (saved, cause) in [
        (utf16(&format!("\u{feff}{SECRET}\r\n")), "UTF-16"),
        (utf16(SECRET), "UTF-16"),
        ("\n".into(), "empty"),
        (format!("\"{SECRET}\"\n").into(), "quotes"),
        (format!("# production\n{SECRET}\n").into(), "several lines"),
        (format!("export JWT_SECRET={SECRET}\n").into(), "NAME=value"),
    ] {
        std::fs::write(&file, saved).unwrap();
        assert_explained(pgwake(&["token"]).env("PGWAKE_JWT_SECRET_FILE", file.path()), cause)
            .await;
        assert_explained(pgwake(&["init"]).env("PGWAKE_DATABASE_URL_FILE", file.path()), cause)
            .await;
    }
    let mut misplaced = pgwake(&["token", "--jwt-secret-file", SECRET]);
    assert_explained(&mut misplaced, "No such file").await;
    assert_explained(misplaced.env("PGWAKE_JWT_SECRET", SECRET), "keep one").await;
    assert_explained(&mut pgwake(&["token"]), "--jwt-secret-file").await;
}

#[tokio::test]
async fn a_minted_token_carries_its_claims_to_postgres() {
    let shared = ["--jwt-secret", SECRET, "--jwt-issuer", "me", "--jwt-audience", "app"];
    let (db, wake) = serving(&[&shared[..], &["--role", "web"]].concat()).await;
    let own = r#"--sub 42 --role web --expires-in 2h --claim team=7 --claim zip=01234 --claim {"tags":["a"]}"#;
    let token = minted(&shared.into_iter().chain(own.split(' ')).collect::<Vec<_>>()).await;
    signed_in(&wake, &token).await.accepted(&[insert("note", json!({"id": 1}))]).await;
    let claims = db.value("select claims::json from note").await;
    let issued = claims["iat"].as_u64().unwrap();
    assert_eq!(
        claims,
        json!({"sub": "42", "role": "web", "team": 7, "zip": "01234", "tags": ["a"],
               "iss": "me", "aud": "app", "iat": issued, "exp": issued + 7200})
    );
}

#[tokio::test]
async fn the_token_command_that_dev_prints_signs_tail_in_across_restarts() {
    let folder = tempfile::tempdir().unwrap();
    let mut token = None;
    for _ in 0..2 {
        let mut dev = pgwake(&["dev", "--listen", "127.0.0.1:0"]);
        dev.env("HOME", folder.path()).env("PATH", pg_bin());
        let mut dev = dev.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let welcome = read_through(dev.stdout.as_mut().unwrap(), "--jwt-secret-file").await;
        let url = welcome.split_whitespace().find(|word| word.starts_with("ws://")).unwrap();
        if token.is_none() {
            let words = shlex::split(welcome.lines().last().unwrap()).unwrap();
            token = Some(minted(&words[2..].iter().map(String::as_str).collect::<Vec<_>>()).await);
        }
        let mut tail = pgwake(&["tail", "--url", url, "--token", token.as_ref().unwrap()]);
        let mut tail = tail.stderr(Stdio::piped()).spawn().unwrap();
        read_through(tail.stderr.as_mut().unwrap(), "following").await;
        tail.kill().await.unwrap();
        assert!(terminate(&mut dev).await.success());
    }
}

/// The lines up to the first that has `text`.
async fn read_through(output: impl tokio::io::AsyncRead + Unpin, text: &str) -> String {
    let (mut output, mut printed) = (BufReader::new(output), String::new());
    while !printed.contains(text) {
        let read = tokio::time::timeout(TIMEOUT, output.read_line(&mut printed)).await;
        assert!(read.unwrap().unwrap() > 0, "no {text:?} in: {printed}");
    }
    printed
}
