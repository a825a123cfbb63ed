//! One user's subsets, what Postgres says that they hold at each step, and what the user was sent.

use crate::support::*;
use pgwake::postgres::{Session, Text};
use std::collections::BTreeSet;

/// Each row's id and revision.
type Rows = BTreeSet<(i64, i64)>;

pub struct Case {
    pub condition: Option<String>,
    pub params: Vec<Value>,
    /// For each step. `None` if Postgres raised an error.
    truths: Vec<Option<Rows>>,
    /// What has been sent since the subset was last checked, and the step of that check.
    sent: Vec<Value>,
    checked_at: usize,
}

pub struct User {
    pub role: &'static str,
    pub claims: Value,
    pub cases: Vec<Case>,
    pub replica: Replica,
    /// Each subset's rows at each position that the replica has been at.
    trail: Vec<(u64, usize, Rows, Vec<Value>)>,
}

#[derive(Default, Debug)]
pub struct Tally {
    pub cases: usize,
    /// Those whose rows changed along the way.
    pub lively: usize,
    /// Those on which Postgres itself raised an error.
    pub erring: usize,
    pub positions: usize,
    pub amendments: usize,
}

impl Case {
    pub fn new(condition: Option<String>, params: Vec<Value>) -> Case {
        Case { condition, params, truths: Vec::new(), sent: Vec::new(), checked_at: 0 }
    }
}

fn version(row: &Value) -> (i64, i64) {
    (row["id"].as_i64().unwrap(), row["rev"].as_i64().unwrap())
}

/// With the claims that Postgres gets.
pub async fn sign_in(wake: &Sidecar, role: &str, claims: Value) -> (Value, Replica) {
    let claims = if role == "web" { json!({}) } else { merged(&claims, json!({"role": role})) };
    let replica =
        Replica::connect(wake.url(), (role != "web").then(|| token(claims.clone()))).await;
    (claims, replica)
}

/// `None` if Postgres raises an error.
pub async fn ask(
    session: &Session,
    (role, claims): (&str, &Value),
    sql: &str,
    params: &[Value],
) -> Option<Vec<tokio_postgres::Row>> {
    let params = Vec::from_iter(params.iter().map(|param| match param {
        Value::String(text) => Text::of(text),
        Value::Array(texts) => Text::array(texts.iter().map(|text| text.as_str().unwrap())),
        other => Text::of(other),
    }));
    let claims = claims.to_string();
    let (_, acting, rows, _) = futures::join!(
        session.run("begin"),
        session.act_as(pgwake::postgres::Actor { role, claims: &claims, settings: &[] }),
        session.rows(sql, &params),
        session.run("rollback")
    );
    acting.unwrap();
    rows.ok()
}

impl User {
    pub async fn connect(
        wake: &Sidecar,
        role: &'static str,
        claims: Value,
        cases: Vec<Case>,
    ) -> User {
        let (claims, replica) = sign_in(wake, role, claims).await;
        User { role, claims, cases, replica, trail: Vec::new() }
    }

    pub async fn ask_postgres(&mut self, session: &Session) {
        for case in &mut self.cases {
            let condition = case.condition.as_deref().unwrap_or("true");
            let sql = format!("select id::int8, rev::int8 from item where {condition}");
            let rows = ask(session, (self.role, &self.claims), &sql, &case.params).await;
            case.truths
                .push(rows.map(|rows| rows.iter().map(|row| (row.get(0), row.get(1))).collect()));
        }
    }

    /// Returns once the replica has all that was committed before.
    pub async fn subscribe(&mut self, resumes: bool) {
        let live = |index: &usize| self.replica.errors().get(index.to_string()).is_none();
        let subsets = (0..self.cases.len()).filter(live).map(|index| {
            let Case { condition, params, .. } = &self.cases[index];
            json!({"id": index.to_string(), "table": "item", "where": condition, "params": params,
                   "columns": (index % 2 == 0).then_some(["rev"])})
        });
        let subsets = Vec::from_iter(subsets);
        let reference = self.replica.ask_for(subsets, resumes).await;
        loop {
            let message = self.replica.read().await.expect("the connection closed");
            self.note(&message);
            if message["ref"] == reference {
                return;
            }
        }
    }

    fn note(&mut self, message: &Value) {
        let list = |field: &str| message[field].as_array().cloned().unwrap_or_default();
        let mut hear = |about: &Value, rows: Vec<Value>| {
            let index: usize = about["subset"].as_str().unwrap().parse().unwrap();
            self.cases[index].sent.extend(rows.into_iter().filter(Value::is_object));
        };
        match message["type"].as_str().unwrap() {
            "SNAPSHOT" => hear(message, [list("rows"), list("gone")].concat()),
            "TXN" => list("changes")
                .iter()
                .for_each(|it| hear(it, vec![it["prior"].clone(), it["post"].clone()])),
            "ERROR" => assert!(message["subset"].is_string(), "{message}"),
            _ => {}
        }
        if message["lsn"].is_u64() && message["more"] != true {
            for subset in self.replica.handles.keys() {
                let (index, rows) = (subset.parse::<usize>().unwrap(), self.replica.rows(subset));
                let sent = std::mem::take(&mut self.cases[index].sent);
                self.trail.push((
                    self.replica.lsn,
                    index,
                    rows.iter().map(version).collect(),
                    sent,
                ));
            }
        }
    }

    /// `commits` has the LSN of each step after the first. Returns what is wrong.
    pub fn check(&mut self, commits: &[u64], may_reload: bool, tally: &mut Tally) -> Vec<String> {
        let mut faults: Vec<(usize, String)> = Vec::new();
        for (lsn, index, rows, sent) in self.trail.drain(..) {
            let (case, step) =
                (&mut self.cases[index], commits.iter().filter(|commit| **commit <= lsn).count());
            let since =
                &case.truths[std::mem::replace(&mut case.checked_at, step).min(step)..=step];
            let Some(since) = since.iter().map(Option::as_ref).collect::<Option<Vec<&Rows>>>()
            else {
                continue;
            };
            tally.positions += 1;
            if since.last() != Some(&&rows) {
                faults.push((
                    index,
                    format!("at step {step} it had {rows:?}, not {:?}", since.last().unwrap()),
                ));
            }
            let was_readable = |row: &&Value| {
                let is_it = |(id, rev): &(i64, i64)| {
                    row["id"] == *id && row.get("rev").is_none_or(|it| it == rev)
                };
                since.iter().any(|rows| rows.iter().any(is_it))
            };
            if let Some(leaked) = sent.iter().find(|row| !was_readable(row)) {
                faults.push((index, format!("by step {step} it was sent {leaked}")));
            }
        }
        for (index, case) in self.cases.iter().enumerate() {
            let subset = index.to_string();
            let about = |kind| {
                Vec::from_iter(
                    self.replica.all(kind).into_iter().filter(|it| it["subset"] == subset),
                )
            };
            let is_erring = case.truths.contains(&None);
            // A date in a notation that only Postgres reads is left to it, by a reload.
            let reads_odd_dates = case.condition.as_ref().is_some_and(|it| it.contains("iso::"));
            match about("ERROR").pop() {
                _ if is_erring => tally.erring += 1,
                Some(error) => {
                    faults.push((index, format!("it was refused: {}", error["message"])))
                }
                None if about("RESET").iter().any(|it| it["follow"] != "streamed") => {
                    faults.push((index, "it was not streamed".into()))
                }
                None if about("RESET").len() > 1 && !may_reload && !reads_odd_dates => faults
                    .push((index, format!("it was reloaded as {}", about("RESET")[1]["reason"]))),
                None => assert_eq!(case.checked_at, commits.len(), "it fell silent"),
            }
            tally.cases += 1;
            tally.lively += usize::from(case.truths.windows(2).any(|pair| pair[0] != pair[1]));
            tally.amendments += about("SNAPSHOT").iter().filter(|it| it["gone"].is_array()).count();
        }
        faults.dedup_by_key(|(index, _)| *index);
        let describe = |(index, fault): (usize, String)| {
            let Case { condition, params, .. } = &self.cases[index];
            let condition = condition.as_deref().unwrap_or("(none)");
            format!("{} where {condition} with {}: {fault}", self.claims, json!(params))
        };
        faults.into_iter().map(describe).collect()
    }
}
