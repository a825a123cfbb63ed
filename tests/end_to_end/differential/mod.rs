//! Generates policies, conditions, rows and changes, and compares each client with Postgres's own
//! SELECT under its role and claims: at every position, and for every row and key that it was sent.
//!
//! A case is one subset or one screen of one user, followed through a round of transactions. `PGWAKE_TEST_CASES`
//! and `PGWAKE_TEST_SEED` explore further.

mod case;
mod conditions;
mod data;
mod kept;
mod policies;
mod queried;
mod screens;
mod viewer;

use crate::support::*;
use case::{Case, Tally, User};
use conditions::Conditions;
use data::pick;
use fastrand::Rng;
use futures::future::join_all;
use nix::sys::signal::Signal;
use pgwake::postgres::Session;

const STEPS: usize = 10;
/// A connection with one subset is woken only through the index.
const SUBSETS_PER_USER: [usize; 8] = [1, 1, 1, 1, 1, 2, 5, 8];
const CASES_PER_ROUND: usize = 20;
const ROLES: [&str; 8] = ["member", "member", "member", "staff", "guest", "web", "app", "auditor"];

struct Bench {
    wake: Sidecar,
    session: Session,
    orders_text: bool,
    tally: Tally,
    _db: Postgres,
}

impl Bench {
    async fn start(locale: &str) -> Bench {
        let db = Postgres::start_in(locale, "").await;
        db.run(include_str!("schema.sql")).await;
        let mut wake = Sidecar::new(&db.url_for("wake"));
        wake.flags.extend(["--role", "staff,guest,app,auditor"]);
        // One of the two runs looks parents up, and the other holds them.
        wake.flags.extend(["--max-held-parents", if locale == C_LOCALE { "1000" } else { "1" }]);
        wake.succeeds(&["init"]).await;
        wake.succeeds(&["enable", "--all"]).await;
        wake.start().await;
        let session = db.session().await;
        Bench { wake, session, orders_text: locale == C_LOCALE, tally: Tally::default(), _db: db }
    }

    async fn generated_round(&mut self, rng: &mut Rng, turn: usize) -> Vec<String> {
        let policies = policies::policies(rng, turn, self.orders_text);
        let cases = Vec::from_iter((0..CASES_PER_ROUND).map(|index| {
            let mut conditions =
                Conditions { rng, params: Some(Vec::new()), orders_text: self.orders_text };
            let condition =
                (index >= 3).then(|| conditions.condition(turn * (CASES_PER_ROUND - 3) + index));
            Case::new(condition, conditions.params.unwrap())
        }));
        self.round(rng, &policies, cases).await
    }

    async fn set_up(&mut self, rows: &str, policies: &str) {
        self.session.run(&(policies::clear() + rows)).await.unwrap();
        // Postgres may find that a generated condition has no type. The first policy is a fixed one.
        if self.session.run(policies).await.is_err() {
            self.session.run(&policies.lines().take(2).collect::<String>()).await.expect(policies);
        }
    }

    /// It hears of each step, and so knows their LSNs.
    async fn observer(&self) -> Replica {
        self.wake.visitor().await.subscribed(json!({"subsets": [{"table": "clock"}]})).await
    }

    /// Returns whether it may reload subsets.
    async fn commit(&self, changes: &str, step: usize) -> bool {
        let truncates = changes.starts_with("truncate");
        if truncates {
            // The server may have been stopped with a snapshot's lock.
            self.wake.signal(Signal::SIGCONT);
        }
        let sql = format!("{changes}; delete from clock; insert into clock values ({step})");
        self.session.run(&sql).await.expect(&sql);
        truncates
    }

    async fn round(&mut self, rng: &mut Rng, policies: &str, mut cases: Vec<Case>) -> Vec<String> {
        self.set_up(&data::first_rows(rng), policies).await;
        let mut users = Vec::new();
        for count in SUBSETS_PER_USER.into_iter().cycle() {
            let claims = claims(rng);
            let own = cases.drain(..count.min(cases.len())).collect();
            users.push(User::connect(&self.wake, pick(rng, &ROLES), claims, own).await);
            if cases.is_empty() {
                break;
            }
        }
        let observer = self.observer().await;

        // While the server is stopped a backlog builds up, which it then meets all at once.
        let pause = rng.usize(1..STEPS * 2);
        let (latecomer, traveller, mut may_reload) =
            (rng.usize(..users.len()), rng.usize(..users.len()), false);
        for step in 0..=STEPS {
            if step > 0 {
                may_reload |= self.commit(&data::transaction(rng, step), step).await;
            }
            for user in &mut users {
                user.ask_postgres(&self.session).await;
            }
            let arrival = |index| if index == latecomer { pause.min(STEPS) / 2 } else { 0 };
            let arriving =
                users.iter_mut().enumerate().filter(|(index, _)| arrival(*index) == step);
            join_all(arriving.map(|(_, user)| user.subscribe(false))).await;
            if step == pause {
                self.wake.signal(Signal::SIGSTOP);
            }
        }
        self.wake.signal(Signal::SIGCONT);

        let commits = commits(observer).await;
        may_reload |= policies.contains("force") || policies.contains("iso::");
        let mut faults = Vec::new();
        join_all(
            users.iter_mut().enumerate().map(|(index, user)| user.subscribe(index == traveller)),
        )
        .await;
        for (index, user) in users.iter_mut().enumerate() {
            faults.extend(user.check(&commits, may_reload || index == traveller, &mut self.tally));
        }
        faults.into_iter().map(|fault| format!("{fault}\n{policies}")).collect()
    }
}

fn claims(rng: &mut Rng) -> Value {
    let number = rng.u8(1..4);
    json!({"sub": pick(rng, &data::PEOPLE), "number": number, "projects": [number, 4],
           "plan": pick(rng, &["free", "free", "pro"])})
}

async fn commits(mut observer: Replica) -> Vec<u64> {
    let mut commits = Vec::new();
    while commits.len() < STEPS {
        commits.push(observer.until("TXN").await["lsn"].as_u64().unwrap());
    }
    commits
}

#[derive(Clone, Copy)]
enum Subject {
    Conditions,
    Screens,
    Queried,
}

async fn agrees_with_postgres(subject: Subject, locale: &str) {
    let mut bench = Bench::start(locale).await;
    let seed = setting("PGWAKE_TEST_SEED").unwrap_or(1) + locale.len() as u64;
    let usual = match subject {
        Subject::Conditions => policies::SHAPES.len() + 2,
        Subject::Screens => 10,
        Subject::Queried => queried::POLICIES.len(),
    };
    let rounds =
        setting("PGWAKE_TEST_CASES").map_or(usual, |cases| cases as usize / CASES_PER_ROUND);
    let mut faults = Vec::new();
    let first = setting("PGWAKE_TEST_FIRST_ROUND").unwrap_or(0) as usize;
    for turn in first..first + rounds {
        let rng = &mut Rng::with_seed(seed.wrapping_mul(1_000_003) + turn as u64);
        let found = match subject {
            Subject::Conditions => bench.generated_round(rng, turn).await,
            Subject::Screens => bench.round_of_screens(rng).await,
            Subject::Queried => bench.queried_round(rng, turn).await,
        };
        faults.extend(found.into_iter().map(|fault| format!("round {turn}: {fault}")));
    }
    let tally = &bench.tally;
    println!("{locale}: {tally:?}");
    assert!(
        faults.is_empty(),
        "{} faults:\n{}",
        faults.len(),
        faults[..faults.len().min(40)].join("\n")
    );
    assert!(
        tally.lively * 2 > tally.cases && tally.erring * 10 < tally.cases && tally.amendments > 0
    );
}

#[tokio::test]
async fn clients_agree_with_postgres_under_the_c_collation() {
    agrees_with_postgres(Subject::Conditions, C_LOCALE).await;
}

fn a_languages_locale() -> String {
    let english = "--locale=C --locale-provider=icu --icu-locale=en-US";
    std::env::var("PGWAKE_TEST_LOCALE").unwrap_or(english.into())
}

#[tokio::test]
async fn clients_agree_with_postgres_under_a_languages_collation() {
    agrees_with_postgres(Subject::Conditions, &a_languages_locale()).await;
}

#[tokio::test]
async fn screens_agree_with_postgres_under_the_c_collation() {
    agrees_with_postgres(Subject::Screens, C_LOCALE).await;
}

#[tokio::test]
async fn screens_agree_with_postgres_under_a_languages_collation() {
    agrees_with_postgres(Subject::Screens, &a_languages_locale()).await;
}

#[tokio::test]
async fn queried_subsets_agree_with_postgres() {
    agrees_with_postgres(Subject::Queried, &a_languages_locale()).await;
}

#[tokio::test]
async fn cases_that_once_failed_agree_with_postgres() {
    let (mut bench, rng) = (Bench::start(C_LOCALE).await, &mut Rng::with_seed(1));
    let case = |condition: &&str| Case::new(Some(condition.to_string()), Vec::new());
    let mut faults = bench.round(rng, "", kept::CONDITIONS.iter().map(case).collect()).await;
    for condition in kept::POLICIES {
        let policy = format!(
            "alter table item enable row level security;\ncreate policy kept on item using ({condition});"
        );
        faults.extend(
            bench.round(rng, &policy, (0..5).map(|_| Case::new(None, Vec::new())).collect()).await,
        );
    }
    assert_eq!((faults, bench.tally.erring), (Vec::new(), 0));
}
