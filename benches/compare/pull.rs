//! `pgwake-connect pull`, beside downloading the same pages and a `COPY` of the same rows.

use crate::database;
use crate::process::{build_the_connector, timed};
use crate::report::{Row, Target};
use crate::{rounds, support::*};
use std::process::Stdio;
use std::time::Instant;

const RESOURCES: usize = 500_000;
const PAGE: usize = 500;

/// Made beforehand, so that the API costs next to nothing.
fn pages(count: usize) -> Vec<String> {
    let result = |_| {
        let key = uuid::Uuid::new_v4();
        let meta = json!({"permalink": format!("/things/{key}"), "created": "2024-01-01T00:00:00.000Z", "modified": "2024-06-01T12:00:00.123Z", "version": 1, "type": "THING"});
        json!({"href": meta["permalink"], "$$expanded": {"$$meta": meta, "key": key, "name": key.simple().to_string().repeat(3), "size": 12, "owner": {"href": format!("/people/{key}")}}})
    };
    let page = |number: usize| {
        let next =
            ((number + 1) * PAGE < count).then(|| format!("/things?keyOffset={}", number + 1));
        json!({"$$meta": {"count": count, "next": next}, "results": Value::from_iter((0..PAGE).map(result))}).to_string()
    };
    (0..count / PAGE).map(page).collect()
}

async fn serving(db: &Postgres, count: usize) -> (MockApi<impl Service>, Configured) {
    let pages = pages(count);
    let api = MockApi::start(
        move |asked: &Asked| {
            Answer::new(
                200,
                &pages[asked.query.get("keyOffset").map_or(0, |it| it.parse().unwrap())],
            )
        },
        0,
    )
    .await;
    let pull = Configured::new(
        "pull",
        db.url(),
        &format!("table = 'thing'\npath = '/things'\nhttp.url = '{}'", api.url),
    );
    (api, pull)
}

pub async fn run() -> Vec<Row> {
    build_the_connector();
    let db = database::start(database::EVENT).await;
    let ((api, pull), (_small_api, small)) =
        (serving(&db, RESOURCES).await, serving(&db, RESOURCES / 5).await);
    db.run(&pull.succeeds(&["--print-schema"]).await).await;
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let copy = async |direction: &str| {
        let mut psql = tokio::process::Command::new(pg_bin().join("psql"));
        psql.args([
            "-X",
            &db.url(),
            "-c",
            &format!("\\copy thing {direction} '{}'", file.path().display()),
        ]);
        timed(psql.stdout(Stdio::null()).spawn().unwrap()).await.0
    };
    let mut first =
        Row::new("pull 500,000 resources", "s", "download, then COPY", Target::AtMost(1.5));
    let mut again =
        Row::new("pull them again, unchanged", "s", "download, then COPY", Target::None);
    let mut memory = Row::new("pull 500,000 resources", "peak MB", "100,000", Target::AtMost(1.5));
    for _ in 0..rounds() {
        db.run("truncate thing").await;
        let (seconds, peak) = timed(pull.spawn(&[])).await;
        assert_eq!(db.value("select count(*) from thing").await, RESOURCES);
        let (unchanged, _) = timed(pull.spawn(&[])).await;
        copy("to").await;
        db.run("truncate thing").await;
        let (began, client) = (Instant::now(), reqwest::Client::new());
        for page in 0..RESOURCES / PAGE {
            client
                .get(format!("{}/things?keyOffset={page}", api.url))
                .send()
                .await
                .unwrap()
                .bytes()
                .await
                .unwrap();
        }
        let baseline = began.elapsed().as_secs_f64() + copy("from").await;
        first.add(seconds, baseline);
        again.add(unchanged, baseline);
        db.run("truncate thing").await;
        memory.add(peak, timed(small.spawn(&[])).await.1);
    }
    vec![first, again, memory]
}
