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
    Answers, Compiled, Condition, Delta, Filter, Fuel, Index, MAX_NESTING, Program, Reach, Room,
    Rule, Set, Texts,
};
use pgwake::log::{Change, Row};
use pgwake::protocol::{ChangeKind, Refusal};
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
pub fn outcome(input: &[u8]) -> Result<(), Refusal> {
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
    let items = rows(&program.source.table, cell);
    assert_index_misses_nothing(&filter, &items);
    assert_sets_follow_an_insert(&filter, cell, &items);
    if *letter == b'h' {
        let are_hidden = items[1..].iter().all(|item| filter.admits(row(item)) == Ok(false));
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
) -> Result<(Rule, Arc<Program>), Refusal> {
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

fn compile(catalog: &Catalog, own: Option<&Condition>) -> Result<(Rule, Arc<Program>), Refusal> {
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
                let mut read =
                    program.sets.iter().flat_map(|it| it.fields()).chain(program.fields());
                assert!(own.is_none() || read.all(|field| field.name != "secret"));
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

fn is_within(reach: &Reach, row: Row<'_>) -> bool {
    printed::assert_is_inert(&reach.sql());
    let Reach::Terms(terms) = reach else { return true };
    terms.iter().any(|(probe, values)| {
        let mut is_found = false;
        probe
            .read(row, &Fuel::new(usize::MAX), |value| is_found |= values.contains(&value))
            .is_err()
            || is_found
    })
}

/// With the first so many rows of each table. `None` after a fault.
fn load(program: &Arc<Program>, cell: &str, count: fn(TableOid) -> usize) -> Option<Filter> {
    let mut filter = Filter { program: program.clone(), sets: Vec::new() };
    for plan in &program.sets {
        let (table, reach) = (&plan.source.table, filter.reach_of_set(filter.sets.len()).ok()?);
        let mut delta = Delta::default();
        for bytes in &rows(table, cell)[..count(table.oid)] {
            let before = delta.size.entries;
            delta.count(plan, row(bytes), 1, &filter.sets).ok()?;
            let is_read = delta.size.entries == before || is_within(&reach, row(bytes));
            assert!(is_read, "a set's row would not be read from Postgres");
        }
        filter.sets.push(Set::default().with(&delta));
    }
    Some(filter)
}

fn assert_index_misses_nothing(filter: &Filter, items: &[Vec<u8>]) {
    let Ok(interests) = filter.interests() else { return };
    let mut index = Index::default();
    index.insert(interests.last().unwrap(), ());
    for item in items.iter().filter(|item| filter.admits(row(item)) == Ok(true)) {
        let mut is_woken = false;
        index.concerned(&insert(ITEM, item), usize::MAX, |list| is_woken |= !list.is_empty());
        assert!(is_woken, "the index misses a row that passes");
    }
}

fn assert_sets_follow_an_insert(later: &Filter, cell: &str, items: &[Vec<u8>]) {
    let with_one_seat = || load(&later.program, cell, |table| if table == SEAT { 1 } else { 4 });
    let Some(earlier) = later.reads(SEAT).then(with_one_seat).flatten() else { return };
    let (mut deltas, mut room) = (earlier.no_deltas(), Room::for_deltas());
    for seat in &rows(CATALOG.get(SEAT).unwrap(), cell)[1..] {
        earlier.note(&mut deltas, &insert(SEAT, seat), &mut room);
    }
    assert!(earlier.after(&deltas).is_none_or(|it| it.looks_like(later)), "the sets have drifted");

    let Ok(difference) = earlier.difference(later) else { return };
    for item in items.iter().map(|item| row(item)) {
        let (Ok(before), Ok(after)) = (earlier.admits(item), later.admits(item)) else { continue };
        assert!(before == after || is_within(&difference, item), "a shift would miss a row");
        assert!(after || !before || !earlier.is_widened_by(later), "a row is lost in widening");
    }
}

/// A condition is true, false or null.
fn assert_each_row_passes_one(filters: [Filter; 3], items: &[Vec<u8>]) {
    for item in items {
        let verdicts = filters.each_ref().map(|filter| filter.admits(row(item)));
        let passes = verdicts.iter().filter(|verdict| **verdict == Ok(true)).count();
        assert!(
            passes == 1 || (passes == 0 && verdicts.iter().any(Result::is_err)),
            "{verdicts:?}"
        );
    }
}
