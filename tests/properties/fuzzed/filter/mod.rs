//! The input is a letter and SQL, and after tabs perhaps a value for one row and `params`.
//!
//! | letter | the SQL is |
//! | --- | --- |
//! | `w`, `h` | a `where` on `item`: alone, or beside a policy that hides rows |
//! | `p` | a policy |
//! | `f`, `F` | the body of `allowed(n, who)`, in SQL or in PL/pgSQL |
//! | `s`, `S` | likewise of `mine()`, which returns a set |
//!
//! What is between backticks is repeated, so that a small input shows work that doubles with depth.

mod database;
mod printed;

use database::{CATALOG, rows};
use pgwake::catalog::{Catalog, Table, TableOid};
use pgwake::filter::{
    Answers, Compiled, Condition, Delta, Fault, Filter, Fuel, Index, IndexKeys, Interests,
    MAX_NESTING, Parents, ParentsAt, Program, Rule, Set, Texts, Transition,
};
use pgwake::log::{Change, Row};
use pgwake::protocol::{ChangeKind, ProtocolError};
use serde_json::json;
use serde_json::value::RawValue;
use std::sync::Arc;

const ITEM: TableOid = TableOid(0);
const SEAT: TableOid = TableOid(1);
/// Each is a query to Postgres.
const MAX_ROUNDS: usize = 100;
const REPEATS: usize = 30;
const MAX_BYTES: usize = 8 << 10;
/// What compiling may allocate: for any `where`, for each byte, and for policies, which inlining
/// can make far larger than their text.
const ALLOCATIONS: usize = 20_000;
const ALLOCATIONS_PER_BYTE: usize = 300;
const POLICY_ALLOCATIONS: usize = 2_000_000;

pub fn check(input: &[u8]) {
    drop(outcome(input));
}

/// An error if the SQL is refused.
pub fn outcome(input: &[u8]) -> Result<(), ProtocolError> {
    let Some((letter, Ok(text))) = input.split_first().map(|(it, rest)| (it, str::from_utf8(rest)))
    else {
        return Ok(());
    };
    let pieces = text.split('`').zip([1, REPEATS].into_iter().cycle());
    let text = String::from_iter(pieces.map(|(piece, times)| piece.repeat(times)));
    if text.len() > MAX_BYTES {
        return Ok(());
    }
    let mut fields = text.splitn(3, '\t');
    let [sql, cell, params] = [(); 3].map(|()| fields.next().unwrap_or_default());
    // Postgres's text has no U+0000.
    let cell = &cell.replace('\0', "");
    let params = serde_json::from_str::<Vec<&RawValue>>(params).unwrap_or_default();
    let params = Texts::from_iter(params.iter().map(|param| param.get()));
    let condition = |sql: String| Condition { sql, params: params.clone(), max_depth: MAX_NESTING };
    let catalog = match letter {
        b'h' => with_policy("owner = 'ann'"),
        b'p' => with_policy(sql),
        b'f' | b'F' => with_body(with_policy("public.allowed(id, word)"), 0, *letter == b'F', sql),
        b's' | b'S' => {
            with_body(with_policy("id in (select public.mine())"), 1, *letter == b'S', sql)
        }
        _ => CATALOG.clone(),
    };
    let own = (!b"pfFsS".contains(letter)).then(|| condition(sql.into()));
    let spare = if own.is_some() { ALLOCATIONS } else { POLICY_ALLOCATIONS };
    let most = spare + ALLOCATIONS_PER_BYTE * text.len();
    let (rule, program) = super::within_allocations(most, sql, || compile(&catalog, own.as_ref()))?;
    let Some(filter) = load(&program, cell, |_| 4) else { return Ok(()) };
    let items = rows(&program.main.source.table, cell);
    assert_index_misses_nothing(&filter, &items);
    assert_sets_follow_an_insert(&filter, cell, &items);
    if *letter == b'h' {
        let are_hidden = items[1..].iter().all(|item| admits(&filter, item) == Ok(false));
        assert!(are_hidden, "a hidden row passes, or makes the `where` fail");
    } else if rule.condition.is_some_and(|condition| !condition.unpack().is_constant()) {
        let others = [format!("not ({sql}\n)"), format!("({sql}\n) is null")]
            .map(|sql| load(&compile(&catalog, Some(&condition(sql))).ok()?.1, cell, |_| 4));
        if let [Some(negated), Some(unknown)] = others {
            assert_each_row_passes_one([filter, negated, unknown], &items);
        }
    }
    Ok(())
}

/// A `where` on `item`, under a policy if one is given.
pub fn compiled(
    policy: Option<&str>,
    sql: &str,
    params: &[&str],
) -> Result<(Rule, Arc<Program>), ProtocolError> {
    let params = params.iter().copied().collect();
    let condition = Condition { sql: sql.into(), params, max_depth: MAX_NESTING };
    compile(&policy.map_or_else(|| CATALOG.clone(), with_policy), Some(&condition))
}

fn with_policy(sql: &str) -> Catalog {
    let policy =
        json!([[{"oid": 2, "name": "p", "version": "1", "is_permissive": true, "condition": sql}]]);
    let mut item = Table::clone(CATALOG.get(ITEM).unwrap());
    item.grants.get_mut("member").unwrap().policies = serde_json::from_value(policy).unwrap();
    CATALOG.with(ITEM, Some(item.into()))
}

fn with_body(mut catalog: Catalog, routine: usize, is_plpgsql: bool, body: &str) -> Catalog {
    let routine = &mut Arc::make_mut(&mut catalog.library).routines[routine];
    routine.language = if is_plpgsql { "plpgsql" } else { "sql" }.into();
    routine.body = Some(body.into());
    catalog
}

fn compile(
    catalog: &Catalog,
    own: Option<&Condition>,
) -> Result<(Rule, Arc<Program>), ProtocolError> {
    let rule = Rule::bind(catalog, catalog.get(ITEM).unwrap(), "member", own)?.unwrap();
    if let Some(condition) = &rule.condition {
        printed::assert_is_inert(&condition.sql());
        assert!(rule.inner_tables().all(|table| table.exposed), "it reads a hidden table");
    }
    let mut answers = Answers::default();
    for _ in 0..MAX_ROUNDS {
        match Program::compile(&rule, &catalog.library, &answers)? {
            Compiled::Asking(questions) => {
                questions.into_iter().for_each(|it| printed::answer(it, &mut answers))
            }
            Compiled::Done(program) => {
                let levels = program.sets.iter().chain([&program.main]);
                let is_secret = levels
                    .flat_map(|level| level.projection.columns())
                    .any(|column| column.name == "secret");
                assert!(own.is_none() || !is_secret);
                return Ok((rule, program));
            }
        }
    }
    panic!("it never stops asking");
}

fn row(mut bytes: &[u8]) -> Row<'_> {
    Row::read(&mut bytes).unwrap()
}

fn insert(table: TableOid, bytes: &[u8]) -> Change<'_> {
    Change { kind: ChangeKind::Insert, table, prior: None, post: Some(row(bytes)) }
}

fn admits(filter: &Filter, bytes: &[u8]) -> Result<bool, Fault> {
    filter.admits(row(bytes), ParentsAt::none())
}

fn is_within(keys: &IndexKeys, row: Row<'_>) -> bool {
    printed::assert_is_inert(&keys.sql());
    let IndexKeys::Terms(terms) = keys else { return true };
    terms.iter().any(|(route, values)| {
        let mut is_found = false;
        let note = |value| is_found |= values.contains(&value);
        route.read(row, &Parents::default(), &Fuel::new(usize::MAX), note).is_err() || is_found
    })
}

/// With the first so many rows of each table. `None` after a fault.
fn load(program: &Arc<Program>, cell: &str, count: fn(TableOid) -> usize) -> Option<Filter> {
    let mut filter = Filter::without_sets(program.clone(), usize::MAX);
    for (level, plan) in program.sets.iter().enumerate() {
        let (table, keys) = (&plan.source.table, filter.index_keys(level).ok()?);
        let mut delta = Delta::default();
        for bytes in &rows(table, cell)[..count(table.oid)] {
            let entry = filter.entry(level, row(bytes), ParentsAt::none()).ok()?;
            assert!(
                entry.is_none() || is_within(&keys, row(bytes)),
                "a set's row would not be read"
            );
            delta.add(entry, 1);
        }
        filter.sets.push(Some(Set::default().with(&delta)));
    }
    Some(filter)
}

fn assert_index_misses_nothing(filter: &Filter, items: &[Vec<u8>]) {
    if let Ok(interests) = Interests::of(filter, true) {
        assert_interests_miss_nothing(&interests, filter, items);
    }
}

fn assert_interests_miss_nothing(interests: &Interests, filter: &Filter, items: &[Vec<u8>]) {
    let mut index = Index::default();
    interests.iter().for_each(|interest| index.insert(interest, ()));
    for item in items.iter().filter(|item| admits(filter, item) == Ok(true)) {
        let mut is_woken = false;
        let wake = |list: &[()]| is_woken |= !list.is_empty();
        index.concerned(&insert(ITEM, item), &Parents::default(), usize::MAX, wake);
        assert!(is_woken, "the index misses a row that passes");
    }
}

fn assert_sets_follow_an_insert(later: &Filter, cell: &str, items: &[Vec<u8>]) {
    let with_one_seat = || load(&later.program, cell, |table| if table == SEAT { 1 } else { 4 });
    let Some(earlier) = later.reads(SEAT).then(with_one_seat).flatten() else { return };
    let changes =
        earlier.sets.iter().flatten().zip(later.sets.iter().flatten()).map(|(before, after)| {
            let keys = std::collections::HashSet::<_>::from_iter(before.keys().chain(after.keys()));
            Some(Arc::new(before.changes_to(after, keys.into_iter())))
        });
    let transition =
        Transition { changes: changes.collect(), before: earlier.clone(), after: later.clone() };
    let seats = rows(CATALOG.get(SEAT).unwrap(), cell);
    let is_touched =
        seats[1..].iter().any(|seat| earlier.is_touched_by(&insert(SEAT, seat), ParentsAt::none()));
    let is_same = transition.changes.iter().flatten().all(|changed| changed.keys.is_empty());
    assert!(is_touched || is_same, "a change of the sets would go unnoticed");
    if let Ok(interests) =
        Interests::of(&earlier, true).and_then(|interests| interests.after(&transition))
    {
        assert_interests_miss_nothing(&interests, later, items);
    }

    let difference = transition.difference(later.sets.len());
    difference.iter().for_each(|difference| printed::assert_is_inert(&difference.sql()));
    for item in items {
        let (Ok(before), Ok(after)) = (admits(&earlier, item), admits(later, item)) else {
            continue;
        };
        let is_sought = difference.as_ref().is_none_or(|keys| keys.term_of(row(item)) != Ok(None));
        assert!(before == after || is_sought, "an amendment would miss a row");
        assert!(after || !before || !transition.only_widens(), "a row is lost in widening");
    }
}

/// A condition is true, false or null.
fn assert_each_row_passes_one(filters: [Filter; 3], items: &[Vec<u8>]) {
    for item in items {
        let verdicts = filters.each_ref().map(|filter| admits(filter, item));
        let passes = verdicts.iter().filter(|verdict| **verdict == Ok(true)).count();
        assert!(
            passes == 1 || (passes == 0 && verdicts.iter().any(Result::is_err)),
            "{verdicts:?}"
        );
    }
}
