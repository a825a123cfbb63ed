//! Follows users' screens through a round, beside what Postgres says that they hold at each step.

use super::case::{Tally, ask, sign_in};
use super::data::pick;
use super::screens::{self, Member, Screen};
use super::{Bench, CASES_PER_ROUND, ROLES, STEPS, claims, commits, policies};
use crate::support::*;
use fastrand::Rng;
use futures::future::join_all;
use nix::sys::signal::Signal;
use pgwake::postgres::Session;
use std::collections::{BTreeMap, HashMap};

const VIEWERS: usize = 5;

/// Each parent's rows, as JSON.
type Lists = Vec<Vec<String>>;

struct Viewer {
    role: &'static str,
    claims: Value,
    replica: Replica,
    screens: Vec<Screen>,
    may_be_queried: bool,
    /// By subset, for each step. `None` if Postgres raised an error.
    truths: HashMap<String, Vec<Option<Lists>>>,
    /// Each subset's rows at each position, and the ids that it was sent since the one before.
    trail: Vec<(u64, String, Lists, Vec<Value>)>,
    sent: HashMap<String, Vec<Value>>,
}

impl Member {
    fn id(&self) -> &str {
        self.request["id"].as_str().unwrap()
    }

    fn has_totals(&self) -> bool {
        self.request["aggregates"].is_object()
    }

    /// Postgres may give another spelling of its extremes each time, so it cannot resume.
    fn is_unrepeatable(&self) -> bool {
        ["min(price)", "max(price)", "min(f8)", "max(f8)"]
            .iter()
            .any(|call| self.sql.contains(call))
    }

    fn lists(&self, lists: impl Iterator<Item = Vec<Vec<Value>>>) -> Lists {
        let spelt_alike = |(value, (_, varies)): (Value, &(String, bool))| match value {
            Value::String(text) if *varies && text.contains('.') => {
                json!(text.trim_end_matches('0').trim_end_matches('.'))
            }
            Value::Number(number) => json!(number.as_f64().unwrap() + 0.0),
            other => other,
        };
        let text = |row: Vec<Value>| {
            Value::from_iter(row.into_iter().zip(&self.shown).map(spelt_alike)).to_string()
        };
        let mut lists =
            Vec::from_iter(lists.map(|rows| Vec::from_iter(rows.into_iter().map(text))));
        lists.iter_mut().filter(|_| !self.is_ordered).for_each(|rows| rows.sort());
        lists.sort();
        lists
    }
}

impl Viewer {
    async fn ask_postgres(&mut self, session: &Session) {
        for Screen { members, params, .. } in &self.screens {
            for member in members {
                let rows = ask(session, (self.role, &self.claims), &member.sql, params).await;
                let parse = |row: tokio_postgres::Row| {
                    serde_json::from_str(row.get::<_, Option<&str>>(0)?).ok()
                };
                let lists = rows.map(|rows| member.lists(rows.into_iter().filter_map(parse)));
                self.truths.entry(member.id().into()).or_default().push(lists);
            }
        }
    }

    /// Returns once the replica has all that was committed before.
    async fn subscribe(&mut self, resumes: bool) {
        let members = self.screens.iter().flat_map(|screen| &screen.members);
        let subsets = Vec::from_iter(members.map(|member| member.request.clone()));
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
        assert!(message["type"] != "ERROR" || message["subset"].is_string(), "{message}");
        let list = |field: &str| message[field].as_array().into_iter().flatten();
        let rows = list("rows").map(|row| (&message["subset"], row));
        for (subset, row) in rows.chain(list("changes").map(|it| (&it["subset"], &it["post"]))) {
            let version = row
                .get("id")
                .zip(row.get("rev"))
                .map(|(id, rev)| json!([id.as_f64(), rev.as_f64()]));
            self.sent.entry(subset.as_str().unwrap().into()).or_default().extend(version);
        }
        if !message["lsn"].is_u64() || message["more"] == true {
            return;
        }
        for Screen { members, .. } in &self.screens {
            let is_live = |member: &&Member| self.replica.handles.contains_key(member.id());
            let has_ended = |member: &Member| self.replica.errors().get(member.id()).is_some();
            let live = Vec::from_iter(members.iter().filter(is_live));
            assert!(
                live.is_empty() || live.len() == members.len() || members.iter().any(has_ended),
                "it is torn"
            );
            for member in live {
                let mut lists = BTreeMap::<_, Vec<_>>::new();
                for row in self.replica.ordered(member.id()) {
                    let values = member.shown.iter().map(|(name, _)| row[name].clone()).collect();
                    lists
                        .entry(member.link.map(|column| row[column].to_string()))
                        .or_default()
                        .push(values);
                }
                let sent = self.sent.remove(member.id()).unwrap_or_default();
                self.trail.push((
                    self.replica.lsn,
                    member.id().into(),
                    member.lists(lists.into_values()),
                    sent,
                ));
            }
        }
    }

    /// What is wrong with a subset, given the LSN of each step after the first.
    fn fault_of(&self, member: &Member, commits: &[u64], may_reload: bool) -> Option<String> {
        let about = |kind| {
            Vec::from_iter(
                self.replica.all(kind).into_iter().filter(|it| it["subset"] == member.id()),
            )
        };
        let is_queried = about("RESET").last().is_some_and(|reset| reset["follow"] == "queried");
        if is_queried && !self.may_be_queried {
            return Some("it was not streamed".into());
        }
        let (truths, mut checked_at) = (&self.truths[member.id()], 0);
        let mut trail = self.trail.iter().filter(|(_, id, ..)| id == member.id()).peekable();
        while let Some((lsn, _, lists, sent)) = trail.next() {
            let mut step = commits.iter().filter(|commit| *commit <= lsn).count();
            // A queried subset may be at any step but an earlier one, until the last `READY`.
            if is_queried && trail.peek().is_some() {
                step = (checked_at..truths.len())
                    .find(|step| truths[*step].as_ref() == Some(lists))
                    .unwrap_or(checked_at);
            }
            let since = &truths[std::mem::replace(&mut checked_at, step)..=step];
            let was_shown = |row: &&Value| {
                since.iter().flatten().flatten().flatten().any(|it| *it == row.to_string())
            };
            if truths[step].as_ref() != Some(lists) {
                return Some(format!("at step {step} it had {lists:?}, not {:?}", truths[step]));
            } else if let Some(leaked) =
                sent.iter().find(|row| !member.has_totals() && !was_shown(row))
            {
                return Some(format!("by step {step} it was sent {leaked}"));
            }
        }
        // It may have been announced as streamed, and its server may not know what it had when it left.
        let is_a_reload =
            |it: &Value| !is_queried || (it["follow"] == "queried" && it["reason"] != "expired");
        match (about("ERROR").pop(), about("RESET").into_iter().filter(is_a_reload).nth(1)) {
            (Some(error), _) => Some(format!("it was refused: {}", error["message"])),
            (_, Some(reset)) if !may_reload && !member.is_unrepeatable() => {
                Some(format!("it was reloaded as {}", reset["reason"]))
            }
            _ => (checked_at != commits.len()).then(|| "it fell silent".into()),
        }
    }

    fn check(&self, commits: &[u64], may_reload: bool, tally: &mut Tally) -> Vec<String> {
        tally.positions += self.trail.len();
        tally.amendments +=
            self.replica.all("SNAPSHOT").iter().filter(|it| it["gone"].is_array()).count();
        let faults = self.screens.iter().filter_map(|Screen { members, .. }| {
            let mut truths = members.iter().map(|member| &self.truths[member.id()]);
            let is_erring = truths.clone().any(|truths| truths.contains(&None));
            tally.cases += 1;
            tally.erring += usize::from(is_erring);
            tally.lively +=
                usize::from(truths.any(|truths| truths.windows(2).any(|pair| pair[0] != pair[1])));
            let may_reload = may_reload || members[0].sql.contains("iso::");
            let fault = |member: &Member| {
                Some((member.id().to_owned(), self.fault_of(member, commits, may_reload)?))
            };
            let (id, fault) = members.iter().filter(|_| !is_erring).find_map(fault)?;
            let requests = Value::from_iter(members.iter().map(|member| member.request.clone()));
            Some(format!("{} with {requests}: {id}: {fault}", self.claims))
        });
        faults.collect()
    }
}

impl Bench {
    pub(super) async fn round_of_screens(&mut self, rng: &mut Rng) -> Vec<String> {
        // About one round in five has no policy.
        let turn = if rng.u8(..5) == 0 { policies::SHAPES.len() } else { rng.usize(..1_000) };
        let policies = policies::policies(rng, turn, self.orders_text);
        self.follow_screens(rng, &policies, None).await
    }

    /// `sources` are what may stand for `item`, if the screens are to be queried.
    pub(super) async fn follow_screens(
        &mut self,
        rng: &mut Rng,
        policies: &str,
        sources: Option<&[&'static str]>,
    ) -> Vec<String> {
        self.set_up(&(screens::first_rows(rng) + screens::JSON_OF), policies).await;
        let (may_be_queried, orders_text) =
            (sources.is_some(), self.orders_text || sources.is_some());
        // Fewer than the viewers show, so that they share some.
        let pool = Vec::from_iter((0..12).map(|id| {
            let items = sources.map_or("item", |sources| pick(rng, sources));
            Screen::generate(rng, id, orders_text, items)
        }));
        let mut viewers = Vec::new();
        for _ in 0..VIEWERS {
            let role = pick(rng, &ROLES);
            let (claims, replica) = sign_in(&self.wake, role, claims(rng)).await;
            let screens = rng.choose_multiple(pool.iter().cloned(), CASES_PER_ROUND / VIEWERS);
            let (truths, trail, sent) = Default::default();
            viewers.push(Viewer {
                role,
                claims,
                replica,
                screens,
                may_be_queried,
                truths,
                trail,
                sent,
            });
        }

        // The first comes late, and the second leaves and resumes. A pause makes a backlog.
        let (observer, pause) = (self.observer().await, rng.usize(1..STEPS * 2));
        let (arrival, homecoming) = (pause.min(STEPS) / 2, rng.usize(1..=pause.min(STEPS)));
        let mut may_reload = policies.contains("force") || policies.contains("iso::");
        for step in 0..=STEPS {
            if step > 0 {
                may_reload |= self.commit(&screens::transaction(rng, step), step).await;
            }
            for viewer in &mut viewers {
                viewer.ask_postgres(&self.session).await;
            }
            let due = viewers.iter_mut().enumerate().filter_map(|(index, viewer)| {
                let resumes = index == 1 && step == homecoming;
                (resumes || step == if index == 0 { arrival } else { 0 })
                    .then(|| viewer.subscribe(resumes))
            });
            join_all(due).await;
            if step == pause {
                self.wake.signal(Signal::SIGSTOP);
            } else if step > pause && rng.u8(..3) == 0 {
                self.wake.signal(Signal::SIGCONT);
            }
        }
        self.wake.signal(Signal::SIGCONT);

        let commits = commits(observer).await;
        join_all(viewers.iter_mut().map(|viewer| viewer.subscribe(false))).await;
        let faults =
            viewers.iter().flat_map(|viewer| viewer.check(&commits, may_reload, &mut self.tally));
        faults.map(|fault| format!("{fault}\n{policies}")).collect()
    }
}
