//! Connection strings, for the query connections and the replication connection alike.

use crate::support::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use std::os::unix::fs::PermissionsExt;

const PASSWORD: &str = "a:b@c/d+e %'s3cret";
const IN_URL: &str = "app:a:b%40c%2Fd+e%20%25's3cret";
const SERIAL: u64 = 7;

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key.
fn issue(issuer: &CertifiedIssuer<'_, KeyPair>, name: &str) -> (String, String) {
    let (mut parameters, key) =
        (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.serial_number = Some(SERIAL.into());
    (parameters.signed_by(&key, issuer).unwrap().pem(), key.serialize_pem())
}

fn revoke(issuer: &CertifiedIssuer<'_, KeyPair>, serial: u64) -> String {
    let (past, future) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2200, 1, 1));
    let revoked = rcgen::RevokedCertParams {
        serial_number: serial.into(),
        revocation_time: past,
        reason_code: None,
        invalidity_date: None,
    };
    let list = rcgen::CertificateRevocationListParams {
        this_update: past,
        next_update: future,
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: rcgen::KeyIdMethod::Sha256,
    };
    list.signed_by(issuer).unwrap().pem().unwrap()
}

/// As managed hosts allow: `app` has REPLICATION and owns its tables, but is no superuser.
async fn managed(rules: &str) -> Postgres {
    let db = Postgres::start().await;
    db.run(&format!(
        "create role app login replication noinherit password $p${PASSWORD}$p$ in role web, member;
         grant create on database postgres to app; {NOTE}; alter table note owner to app"
    ))
    .await;
    let admin = Sidecar::new(&db.url_for("app"));
    admin.succeeds(&["init"]).await;
    admin.succeeds(&["enable", "note", "--writable"]).await;
    db.write("pg_hba.conf", &format!("host all postgres 127.0.0.1/32 trust\n{rules}\n"));
    db
}

async fn use_certificate(db: &Postgres, (certificate, key): (String, String)) {
    db.write("server.crt", &certificate);
    db.write("server.key", &key);
    db.run("alter system set ssl = on").await;
    db.control("restart");
}

/// A write comes back only if both kinds of connection work.
async fn works(connection_string: &str) {
    eprintln!("trying {connection_string}");
    let mut wake = Sidecar::new(connection_string);
    wake.start().await;
    let mut client = wake.subscriber().await;
    client.accepted(&[insert("note", json!({"id": client.rows("note").len()}))]).await;
    wake.stop().await;
    assert!(!wake.printed().contains("s3cret"));
}

async fn fails(connection_string: &str, cause: &str) {
    let printed = Sidecar::new(connection_string).fails(&["serve", "--anon-role", "web"]).await;
    assert_mentions(&printed, cause);
    assert!(!printed.contains("s3cret"), "{printed}");
}

#[tokio::test]
async fn passwords_work_in_both_forms_over_tcp_and_unix_sockets() {
    let db = managed("local all app scram-sha-256\nhost all app 127.0.0.1/32 password").await;
    db.control("restart");
    let (port, home, closed) = (db.port, db.home().display(), free_port());
    works(&db.url_for(IN_URL)).await;
    works(&format!(
        r"host={home} port={port} user=app dbname=postgres password='a:b@c/d+e %\'s3cret'"
    ))
    .await;
    works(&format!("postgresql://{IN_URL}@/postgres?host={home}&port={port}&sslmode=require"))
        .await;
    works(&format!("postgres://{IN_URL}@127.0.0.1:{closed},127.0.0.1:{port}/postgres")).await;
    fails(&db.url_for("app:wrong-s3cret"), "password authentication failed").await;
    // It is not waited for, although the other host is down.
    fails(
        &format!("postgres://app:x@127.0.0.1:{port},127.0.0.1:{closed}/postgres"),
        "authentication failed",
    )
    .await;
    let socket = format!("postgres://{IN_URL}@/postgres?host={home}&port={port}");
    let owner = std::os::unix::fs::MetadataExt::uid(&db.home().metadata().unwrap());
    let owner = nix::unistd::User::from_uid(owner.into()).unwrap().unwrap().name;
    works(&format!("{socket}&require_auth=md5,scram-sha-256&requirepeer={owner}")).await;
    fails(&format!("{socket}&requirepeer=stranger"), "requirepeer").await;
    for methods in ["scram-sha-256", "!password,!md5"] {
        fails(&format!("{}?require_auth={methods}", db.url_for(IN_URL)), "require_auth allows")
            .await;
    }
    for options in ["ssl=1", "sslmode=no-verify", "sslaccept=strict"] {
        fails(&format!("{}?{options}", db.url_for(IN_URL)), "offers no TLS").await;
    }
    fails(&format!("{}?sslmode=require", db.url_for(IN_URL)), "offers no TLS").await;
    fails(&format!("{}?channel_binding=require", db.url_for(IN_URL)), "channel binding").await;

    db.run(r"alter role app password U&'\2168\00ADs3cret'").await;
    works(&format!("host={home} port={port} user=app dbname=postgres password=IXs3cret")).await;
    db.write(
        "pg_hba.conf",
        "host all postgres 127.0.0.1/32 trust\nhost all app 127.0.0.1/32 md5\n",
    );
    db.run("set password_encryption = md5; alter role app password 's3cret'").await;
    db.control("restart");
    works(&db.url_for("app:s3cret")).await;
}

#[tokio::test]
async fn a_password_file_serves_each_host_of_a_list_while_it_is_private() {
    let db = managed("local all app scram-sha-256\nhost all app 127.0.0.1/32 scram-sha-256").await;
    db.control("restart");
    let (port, home, closed) = (db.port, db.home().display(), free_port());
    let (file, escaped) = (format!("{home}/data/.pgpass"), PASSWORD.replace(':', r"\:"));
    db.write(
        ".pgpass",
        &format!(
            "\u{feff}127.0.0.1:{port}:postgres:app:{escaped}\r\nlocalhost:*:*:app:{escaped}\r\n*:*:*:*:wrong-s3cret \r\n"
        ),
    );
    works(&format!("postgres://app@127.0.0.1:{closed},127.0.0.1:{port}/postgres?passfile={file}"))
        .await;
    works(&format!("host={home} port={port} user=app dbname=postgres passfile={file}")).await;
    for variable in [("PGPASSFILE", file.clone()), ("HOME", format!("{home}/data"))] {
        let mut wake = Sidecar::new(&db.url_for("app"));
        wake.variables.push(variable);
        wake.succeeds(&["init"]).await;
    }
    let url = format!("{}?passfile={file}", db.url_for("app"));
    fails(&format!("{url}&password=given"), "authentication failed").await;
    fails(&format!("{url}&host=db.test&hostaddr=127.0.0.1"), "ends with white space").await;
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    fails(&url, "chmod 600").await;
}

#[tokio::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let db = managed("hostssl all app 127.0.0.1/32 scram-sha-256").await;
    let (ours, theirs) = (authority("ours"), authority("theirs"));
    use_certificate(&db, issue(&ours, "db.test")).await;
    db.write("ours.crt", &ours.pem());
    db.write("theirs.crt", &theirs.pem());
    db.write("others.crl", &revoke(&ours, SERIAL + 1));
    db.write("0a1b2c3d.r0", &revoke(&ours, SERIAL));
    let url = |options: &str| {
        format!(
            "{}?{}",
            db.url_for(IN_URL),
            options
                .replace("ROOT=", "sslrootcert=DATA/")
                .replace("DATA", &format!("{}/data", db.home().display()))
        )
    };

    for options in [
        "",
        "sslmode=allow",
        "sslmode=require&channel_binding=require",
        "sslmode=verify-ca&ROOT=ours.crt",
        "sslmode=verify-ca&ROOT=ours.crt&sslcrl=DATA/others.crl",
        "sslmode=no-verify&ROOT=theirs.crt",
        "ssl=1&ROOT=ours.crt&host=db.test&hostaddr=127.0.0.1",
        "sslaccept=strict&sslcert=DATA/ours.crt&host=db.test&hostaddr=127.0.0.1",
        "sslmode=require&sslaccept=accept_invalid_certs&sslcert=DATA/theirs.crt",
    ] {
        works(&url(options)).await;
    }
    works(&url("sslmode=verify-full&ROOT=ours.crt&host=db.test&hostaddr=127.0.0.1")).await;
    for (options, cause) in [
        ("sslmode=disable", "no encryption"),
        ("ssl=1", "UnknownIssuer"),
        ("sslmode=require&sslaccept=strict&sslcert=DATA/ours.crt", "not valid for name"),
        ("sslmode=verify-ca&ROOT=ours.crt&sslcrldir=DATA", "Revoked"),
        ("sslmode=verify-full&ROOT=ours.crt", "not valid for name"),
        ("sslmode=verify-ca&ROOT=theirs.crt", "UnknownIssuer"),
        ("sslmode=require&ROOT=theirs.crt", "UnknownIssuer"),
        ("sslmode=verify-full&host=db.test&hostaddr=127.0.0.1", "UnknownIssuer"),
        ("sslmode=verify-ca&ROOT=missing.crt", "missing.crt"),
        ("sslmode=verify-ca&ROOT=PG_VERSION", "no certificate"),
    ] {
        fails(&url(options), cause).await;
    }

    // As Postgres's manual makes one: its own authority, and named only in its subject.
    let manual = authority("db.test");
    use_certificate(&db, (manual.pem(), manual.key().serialize_pem())).await;
    works(&url("sslmode=verify-full&ROOT=server.crt&host=db.test&hostaddr=127.0.0.1")).await;
    fails(&url("sslmode=verify-full&ROOT=server.crt"), "not valid for name").await;

    db.run("alter system set ssl_max_protocol_version = 'TLSv1.2'").await;
    db.control("restart");
    works(&url("sslmode=require&ssl_min_protocol_version=TLSv1.2")).await;
    fails(&url("sslmode=require&ssl_min_protocol_version=TLSv1.3"), "ProtocolVersion").await;
}

#[tokio::test]
async fn a_client_certificate_logs_in() {
    let db = managed("hostssl all app 127.0.0.1/32 cert").await;
    let ours = authority("ours");
    let (certificate, key) = issue(&ours, "app");
    for (name, content) in [("ours.crt", &ours.pem()), ("app.crt", &certificate), ("app.key", &key)]
    {
        db.write(name, content);
    }
    db.run("alter system set ssl_ca_file = 'ours.crt'").await;
    use_certificate(&db, issue(&ours, "db.test")).await;
    let data = db.home().join("data");
    let url =
        format!("{0}?sslcert={1}/app.crt&sslkey={1}/app.key", db.url_for("app"), data.display());
    works(&url).await;

    db.write("app.key", &format!("\u{feff}{}", key.replace('\n', "\r\n")));
    works(&url).await;
    db.write("app.key", &key.replace('\n', " "));
    let printed = Sidecar::new(&url).fails(&["init"]).await;
    assert!(printed.contains("line breaks") && printed.len() < 200, "{printed}");
}
