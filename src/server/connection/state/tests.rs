//! The state against a log in memory. The test plays the driver and the jobs, and calls each tick.

mod rig;

use super::Command;
use crate::log::{Commit, Cut};
use crate::protocol::{Lsn, Response, TxnId, Xid};
use crate::server::subset::job::{Outcome, Report, Work};
use crate::server::subset::subscription::Phase;
use rig::{Rig, identity};

#[test]
fn changes_and_answers_pass_a_load_which_then_gets_what_it_missed() {
    let mut rig = Rig::with_live(&["a"]);
    rig.subscribe(&["a", "b"], true);
    let job = rig.job();
    let (ticket, cut) = (rig.begin(&job, 0), rig.now());
    assert_eq!(rig.heard(), ["RESET b"]);

    let lsn = rig.commit(&[("a", 1), ("b", 2)]);
    rig.accept_write(lsn);
    rig.state.on_command(Command::Reply(Box::new(Response::Pong {})), Lsn(0));
    assert_eq!(rig.heard(), ["TXN a:1", "TXN_ACCEPTED", "PONG"]);

    rig.finish(&job, ticket, cut);
    assert_eq!(rig.heard(), ["SNAPSHOT b:2", "READY a b, asked"]);
}

#[test]
fn a_writes_answer_waits_for_its_transaction() {
    let mut rig = Rig::with_live(&["a"]);
    rig.accept_write(Lsn(rig.now().end().0 + 10));
    assert!(rig.heard().is_empty() && rig.state.awaits_a_position());
    rig.commit(&[("a", 1)]);
    assert_eq!(rig.heard(), ["TXN a:1", "TXN_ACCEPTED"]);
}

#[test]
fn a_subset_behind_a_slow_one_gets_its_own_job_and_an_early_ready_if_the_client_can_tell() {
    for (has_ref, early) in [(true, vec!["READY b"]), (false, vec![])] {
        let mut rig = Rig::new();
        rig.subscribe(&["a", "b"], has_ref);
        let slow = rig.job();
        let (ticket, cut) = (rig.begin(&slow, 0), rig.now());
        rig.tick();
        assert!(!slow.work.tickets()[1].take(), "the first job would load it too");
        rig.run_job();
        assert_eq!(rig.heard(), ["RESET a", "RESET b"]);
        rig.tick();
        assert_eq!(rig.heard(), early);
        rig.finish(&slow, ticket, cut);
        assert_eq!(rig.heard(), [if has_ref { "READY a b, asked" } else { "READY a b" }]);
    }
}

#[test]
fn a_locked_subset_is_announced_once_and_tried_each_second() {
    let mut rig = Rig::with_live(&["a"]);
    rig.subscribe(&["a", "b"], true);
    for _ in 0..3 {
        let job = rig.job();
        rig.report(Report::Done(job.work.tickets().remove(0), Box::new(Outcome::Locked)));
        rig.report(Report::Ended(job.id));
        for _ in 0..4 {
            assert!(!rig.has_a_job());
            rig.tick();
        }
    }
    rig.commit(&[("a", 1)]);
    assert_eq!(rig.heard(), ["RESET b", "TXN a:1"]);
    rig.run_job();
    assert_eq!(rig.heard(), ["READY a b, asked"]);
}

#[test]
fn no_later_position_is_sent_before_the_reset_of_a_subset_that_was_live() {
    let mut rig = Rig::with_live(&["a", "b"]);
    rig.rewrite("b");
    rig.commit(&[("a", 1), ("b", 2)]);
    rig.state.on_heartbeat();
    assert!(rig.heard().is_empty());
    rig.tick();
    assert_eq!(rig.heard(), ["RESET b", "TXN a:1"]);
    rig.run_job();
    assert_eq!(rig.heard(), ["READY a b"]);
}

#[test]
fn an_answer_waits_for_a_reload_until_that_turns_out_slow() {
    let mut rig = Rig::with_live(&["a"]);
    rig.rewrite("a");
    let lsn = rig.commit(&[("a", 1)]);
    rig.accept_write(lsn);
    rig.tick();
    assert_eq!(rig.heard(), ["RESET a"]);
    rig.tick();
    assert_eq!(rig.heard(), ["TXN_ACCEPTED"]);
}

#[test]
fn a_job_is_void_once_its_subset_is_dropped_or_the_user_is_another() {
    let drop_it = |rig: &mut Rig| rig.subscribe(&["a"], true);
    let sign_in =
        |rig: &mut Rig| rig.state.on_command(Command::Authenticated(identity("bob")), Lsn(0));
    for change in [drop_it as fn(&mut Rig), sign_in] {
        let mut rig = Rig::with_live(&["a"]);
        rig.subscribe(&["a", "b"], true);
        let job = rig.job();
        let ticket = rig.begin(&job, 0);
        rig.tick();
        rig.tick();
        assert!(rig.subscriber().takes_frames(&ticket));
        change(&mut rig);
        rig.heard();
        assert!(ticket.is_void() && !rig.subscriber().takes_frames(&ticket));
    }
}

#[test]
fn a_renewed_token_leaves_a_load_running() {
    let mut rig = Rig::new();
    rig.subscribe(&["a"], true);
    let job = rig.job();
    let ticket = rig.begin(&job, 0);
    rig.state.on_command(Command::Authenticated(identity("ann")), Lsn(0));
    rig.tick();
    assert_eq!(rig.heard(), ["RESET a"]);
    rig.tick();
    assert_eq!((rig.heard(), ticket.is_void()), (vec!["AUTH_OK".into()], false));
}

#[test]
fn progress_is_sent_only_to_a_client_that_has_a_position() {
    let mut rig = Rig::new();
    rig.subscribe(&["a"], true);
    rig.state.on_heartbeat();
    assert!(rig.heard().is_empty());
    rig.run_job();
    rig.heard();
    rig.state.on_heartbeat();
    assert_eq!(rig.heard(), ["PROGRESS"]);
}

#[test]
fn a_subset_that_falls_behind_holds_the_stream_only_the_second_time() {
    let mut rig = Rig::with_live(&["a", "b in c"]);

    let membership = rig.commit(&[("c", 1)]);
    rig.accept_write(membership);
    rig.commit(&[("a", 1)]);
    assert_eq!(rig.heard(), ["SNAPSHOT b in c", "TXN a:1"]);

    let job = rig.job();
    let (ticket, cut) = (rig.begin(&job, 0), Cut::at(membership));
    rig.commit(&[("c", 2)]);
    assert!(rig.heard().is_empty());
    rig.finish(&job, ticket, cut);
    assert_eq!(rig.heard(), ["SNAPSHOT b in c"]);
    rig.commit(&[("a", 2)]);
    assert!(rig.heard().is_empty());
    rig.run_job();
    assert_eq!(rig.heard(), ["TXN a:2", "READY a b in c", "TXN_ACCEPTED"]);
}

#[test]
fn a_subset_that_goes_along_starts_from_where_its_own_rows_are() {
    let mut rig = Rig::with_live(&["b in c", "a in c"]);
    let (early, later) = (rig.now().end(), Lsn(rig.now().end().0 + 100));
    let commit =
        Commit { xid: Xid(1), id: TxnId(Default::default()), lsn: later, time: Default::default() };
    rig.subscriber().feed.subscriptions.edit(|all| {
        (all[0].phase, all[0].setbacks) = (Phase::Loading(Cut::at(early)), 1);
        all[1].phase = Phase::Loading(Cut::at(early));
    });
    rig.fail_step(&commit, "b in c");
    let Work::Amend(tasks, _) = rig.job().work else { panic!("it is a load") };
    assert_eq!(
        Vec::from_iter(tasks.iter().map(|(.., from)| from.end())),
        [commit.just_before(), early]
    );
}

#[test]
fn a_subset_that_is_ahead_of_the_streams_catalog_waits_without_spinning() {
    let mut rig = Rig::with_live(&["a"]);
    rig.rewrite("b");
    rig.subscribe(&["a", "b"], true);
    let job = rig.job();
    let (ticket, ahead) = (rig.begin(&job, 0), Cut::at(Lsn(rig.now().end().0 + 10)));
    rig.finish(&job, ticket, ahead);
    assert_eq!(rig.heard(), ["RESET b"]);
    rig.commit(&[]);
    assert_eq!(rig.heard(), ["READY a b, asked"]);
}

/// A job's snapshot sees some transactions, and the feed is anywhere by the time that it is done.
#[test]
fn each_row_comes_once_however_loads_and_commits_interleave() {
    for seed in 0..300 {
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut begun, mut ids, mut missed) = (Vec::new(), 0.., Vec::new());
        let (mut heard, mut has_begun) = (Vec::new(), Vec::new());
        rig.subscribe(&["a", "b", "c"], true);
        while !heard.contains(&"READY a b c, asked".to_owned()) {
            match rng.u8(..6) {
                0 | 1 => {
                    let row = (rng.choice(["a", "b", "c"]).unwrap(), ids.next().unwrap());
                    rig.commit(&[row]);
                    missed.extend(has_begun.contains(&row.0.to_owned()).then_some(row));
                }
                2 => rig.tick(),
                3 if rig.has_a_job() => {
                    let job = rig.job();
                    if !job.work.tickets()[0].is_void() {
                        has_begun.push(rig::first_id(&job));
                        begun.push((rig.begin(&job, 0), rig.now(), job));
                    } else {
                        rig.report(Report::Ended(job.id));
                    }
                }
                4 if !begun.is_empty() => {
                    let (ticket, cut, job) = begun.swap_remove(rng.usize(..begun.len()));
                    rig.finish(&job, ticket, cut);
                }
                _ => heard.extend(rig.heard()),
            }
        }
        heard.extend(rig.heard());
        let rows =
            heard.iter().flat_map(|message| message.split(' ')).filter(|word| word.contains(':'));
        let (mut sent, mut due) = (
            Vec::from_iter(rows),
            Vec::from_iter(missed.iter().map(|(table, id)| format!("{table}:{id}"))),
        );
        sent.sort();
        due.sort();
        assert_eq!(sent, due, "seed {seed}");
    }
}
