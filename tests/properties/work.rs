//! A text costs what its length does, whatever its form. Work is counted in allocations.

use crate::fuzzed::filter::compiled;
use crate::fuzzed::within_allocations;
use crate::seeded;
use pgwake::filter::MAX_NESTING;
use pgwake::protocol::{Code, Request};
use proptest::prelude::*;
use proptest::sample::select;

/// Each is wrapped around a condition, at its `@`.
const ACCEPTED: [&str; 9] = [
    "(@)",
    "(flag and @)",
    "not (@)",
    "coalesce(@, flag)",
    "case when flag then @ end",
    "cast(@ as bool)",
    "flag in (@, true)",
    "(select @)",
    "exists (select where @)",
];
const OTHERS: [&str; 30] = [
    "a.trim(@)",
    "a.cast(@ as int)",
    "a.(@)",
    "a.substring(@ from 1)",
    "a.case when @ then 1 end",
    "trim(@ from)",
    "position(@)",
    "extract(@)",
    "ceil(@, 1, 2)",
    "convert(@)",
    "interval(@)",
    "struct(@)",
    "array[@]",
    "array(@)",
    "nums[@]",
    "f(a => @)",
    "flag in ((select @), true)",
    "flag in (select @)",
    "flag = any(array(select @ union select true))",
    "(@) between flag and true",
    "case (@) when flag then true when true then false end",
    "nullif(@, true)",
    "(@)::int::positive = 1",
    "exists (select from ((select where @) a join seat on true))",
    "exists (select from seat a left join seat b on @)",
    "exists (select from seat where seat.id = item.id and @)",
    "item.id not in (select id from seat where @)",
    "exists (select from (select @ a) d where a and a)",
    "exists (with a as (select @) select)",
    "(@",
];

fn nested(forms: &[&str], depth: usize, core: &str) -> String {
    forms.iter().cycle().take(depth).fold(core.into(), |inner, form| form.replace('@', &inner))
}

fn list(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(separator)
}

#[track_caller]
fn assert_is_cheap(sql: &str) {
    drop(within_allocations(20_000 + 300 * sql.len(), sql, || compiled(None, sql, &[])));
}

#[test]
fn ordinary_forms_can_be_nested_as_deeply_as_is_allowed() {
    for form in ACCEPTED {
        let outcome = compiled(None, &nested(&[form], 64, "flag"), &[]);
        assert_eq!(outcome.err(), None, "{form}");
    }
    assert_eq!(compiled(None, &nested(&["(@)"], MAX_NESTING, "flag"), &[]).err(), None);
    // Postgres prints a policy's joins like this.
    let first = "(select 1 as n) d".to_owned();
    let joins = (0..16).fold(first, |left, n| format!("({left} join seat s{n} on s{n}.id = d.n)"));
    assert_eq!(compiled(None, &format!("exists (select from {joins})"), &[]).err(), None);
}

#[test]
fn the_parser_gives_up_on_text_that_it_would_read_again_and_again() {
    let sql = nested(&["a.trim(@)"], 30, "word");
    for outcome in [compiled(None, &sql, &[]), compiled(Some(&sql), "flag", &[])] {
        let message = outcome.unwrap_err().message;
        assert!(message.contains("too many steps"), "{message}");
    }
}

#[test]
fn each_nested_form_costs_what_its_length_does() {
    let names = list(1000, ".", |_| "a".into());
    let values = format!("item.id in ({})", list(1000, ",", |n| n.to_string()));
    for form in ACCEPTED.iter().chain(&OTHERS) {
        for core in ["flag", &names, &values] {
            for depth in [8, 40] {
                assert_is_cheap(&nested(&[form], depth, core));
            }
        }
    }
}

#[test]
fn two_long_lists_do_not_multiply() {
    let columns = list(1500, ",", |n| format!("1 c{n}"));
    let tests = list(1500, " and ", |n| format!("c{n}=id"));
    let tables = list(200, ",", |n| format!("seat s{n}"));
    let chain = list(199, " and ", |n| format!("s{n}.id=s{}.item", n + 1));
    let value = format!("coalesce({})", list(1500, ",", |_| "id".into()));
    let ones = list(1500, ",", |_| "1".into());
    let arms = list(500, " union ", |_| "select small".into());
    for sql in [
        format!("exists (select from (select {columns}) d where {tests})"),
        format!("exists (select * from (select {columns}) d)"),
        format!("exists (select from {tables} where {chain})"),
        format!("exists (select from {tables} where {chain} and s199.id = item.id)"),
        format!("{value} = any(array({arms}))"),
        format!("{value} in ({arms})"),
        nested(&["(@) between flag and true"], 12, &format!("id::pg_catalog.int4({ones}) = 1")),
        format!("{value} in ({})", list(1500, ",", |_| "small".into())),
    ] {
        assert_is_cheap(&sql);
    }
}

#[test]
fn nested_subqueries_do_not_each_hold_a_copy_of_what_is_within_them() {
    let core = format!("coalesce({}, item.id) = 1", list(2000, ",", |_| "1".into()));
    let sql = nested(&["true in (select @)"], 60, &core);
    let peak = allocation_counter::measure(|| drop(compiled(None, &sql, &[]))).bytes_max;
    assert!(peak < 8 << 20, "{peak} bytes");
}

#[test]
fn a_parameter_counts_each_time_that_it_is_used() {
    let spaces = format!("[{}]", " ".repeat(100_000));
    let long = format!("\"{}\"", "a".repeat(100_000));
    for param in [&spaces, &long] {
        let sql = list(100, " or ", |_| "word = any($1)".into());
        assert_eq!(compiled(None, &sql, &[param]).unwrap_err().code, Code::TooLarge);
    }
}

#[test]
fn a_list_is_kept_in_a_few_times_its_size() {
    let digits = format!("id in ({})", list(10_000, ",", |n| (n % 10).to_string()));
    let chain = list(2_000, " or ", |n| format!("id = {}", n % 10));
    for sql in [digits, chain] {
        let mut kept = compiled(None, "flag", &[]);
        let bytes = allocation_counter::measure(|| kept = compiled(None, &sql, &[])).bytes_current;
        assert!(kept.is_ok() && bytes < 3 * sql.len() as i64, "{bytes} bytes for {sql:.40}");
    }
}

#[test]
fn what_a_filter_counts_against_the_limit_covers_what_it_keeps() {
    let numbers = format!("{{{}}}", list(20_000, ",", |n| n.to_string()));
    for sql in [
        format!("id = any('{numbers}')"),
        format!("word = any('{numbers}')"),
        format!("price = any('{numbers}')"),
        format!("nums && '{numbers}'"),
        list(2_000, " or ", |n| format!("id < {n}")),
        list(2_000, " or ", |n| format!("word like 'a{n}%'")),
    ] {
        let mut kept = compiled(None, "flag", &[]);
        let bytes = allocation_counter::measure(|| kept = compiled(None, &sql, &[])).bytes_current;
        let counted = kept.unwrap().1.memory_bytes as i64;
        assert!((bytes * 9 / 10..bytes * 3).contains(&counted), "{counted} of {bytes}: {sql:.40}");
    }
}

#[test]
fn reading_a_subscribe_takes_a_few_times_its_size() {
    let ones = list(100_000, ",", |_| "1".into());
    let names = list(100_000, ",", |_| "\"a\"".into());
    let fields = list(100_000, ",", |n| format!("\"{n}\":\"\""));
    for payload in [
        format!(r#""subsets":[{ones}]"#),
        format!(r#""subsets":[{{"table":"t","params":[{ones}]}}]"#),
        format!(r#""subsets":[{{"table":"t","columns":[{names}]}}]"#),
        format!(r#""subsets":[{{"table":"t",{fields}}}]"#),
        format!(r#""from":{{"lsn":1,"handles":{{{fields}}}}}"#),
        format!(r#""from":[1,{{{fields}}},null,null,null]"#),
        format!(r#""ref":[{ones}]"#),
        fields,
    ] {
        let frame = format!(r#"{{"type":"SUBSCRIBE","payload":{{{payload}}}}}"#);
        let read = || {
            if let Ok(Request::Subscribe(mut request)) = Request::parse(&frame, 1000) {
                request.take_subsets(1000, |_| 0).into_iter().flatten().flatten().for_each(drop);
            }
        };
        let peak = allocation_counter::measure(read).bytes_max;
        assert!(peak < 2 * frame.len() as u64, "{peak} bytes for {payload:.60}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_mix_of_nested_forms_costs_what_its_length_does(
        forms in prop::collection::vec(select([&ACCEPTED[..], &OTHERS].concat()), 1..4),
        depth in 1..60_usize,
        core in select(&["flag", "", "1 +", "select", "$1"][..]),
    ) {
        assert_is_cheap(&nested(&forms, depth, core));
    }
}
