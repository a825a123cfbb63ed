//! Generates screens, each subset with the SELECT that gives its rows.

use super::conditions::Conditions;
use super::data::{self, pick};
use crate::support::*;
use fastrand::Rng;

const ORDERED: &[&str] = &[
    "project", "owner", "flag", "small", "n", "big", "price", "cost", "f4", "f8", "qty", "word",
    "name", "code", "plain", "label", "ref", "mood", "day", "stamp", "at", "born", "clock",
    "zoned", "span", "doc", "rev",
];
const TEXTS: &[&str] = &["owner", "word", "name", "plain"];
const GROUPED: &[&str] = &[
    "project", "owner", "flag", "n", "big", "price", "cost", "word", "code", "mood", "ref", "day",
    "at",
];
const SUMMED: &[&str] = &["small", "n", "big", "price", "cost", "qty", "span"];
const RANKED: &[&str] =
    &["small", "big", "price", "cost", "word", "plain", "mood", "day", "at", "f8"];
/// A parent's table and column, and a child's.
const LINKS: &[(&str, &str, &str, &str)] = &[
    ("item", "project", "project", "id"),
    ("item", "project", "seat", "project"),
    ("item", "owner", "seat", "person"),
    ("item", "n", "item", "small"),
    ("item", "word", "item", "name"),
    ("item", "mood", "item", "mood"),
    ("item", "price", "item", "cost"),
    ("item", "big", "item", "id"),
    ("project", "id", "item", "project"),
    ("project", "id", "staffing", "project"),
    ("seat", "project", "item", "project"),
    ("seat", "person", "item", "owner"),
    ("staffing", "team", "crew", "team"),
];
/// Beyond a window's spare rows.
const MORE_ITEMS: std::ops::Range<i32> = 20..60;

#[derive(Clone)]
pub struct Screen {
    pub members: Vec<Member>,
    /// Of its first member's `where`.
    pub params: Vec<Value>,
    /// What stands for `item` in `FROM`: the table, a view or a function's call.
    items: &'static str,
}

#[derive(Clone)]
pub struct Member {
    pub request: Value,
    pub link: Option<&'static str>,
    /// Those that are compared, each with whether its values are numbers with several spellings.
    pub shown: Vec<(String, bool)>,
    pub is_ordered: bool,
    /// Gives one row for each parent that has some, with a JSON array of them.
    pub sql: String,
}

fn some<T: Copy + PartialEq>(rng: &mut Rng, pool: &[T], most: usize) -> Vec<T> {
    let count = rng.usize(..=most);
    rng.choose_multiple(pool.iter().copied(), count)
}

impl Screen {
    pub fn generate(rng: &mut Rng, id: usize, orders_text: bool, items: &'static str) -> Screen {
        let table = pick(rng, &["item", "item", "item", "item", "project", "seat"]);
        let turn = rng.usize(..1_000);
        let has_condition = table == "item" && rng.u8(..3) == 0;
        let mut conditions = Conditions { rng, params: Some(Vec::new()), orders_text };
        let condition = has_condition.then(|| conditions.condition(turn));
        let mut screen = Screen { members: Vec::new(), params: conditions.params.unwrap(), items };
        let request = json!({"id": id.to_string(), "table": table, "where": condition, "params": screen.params});
        screen.add(rng, request, None, 1);
        screen
    }

    /// `parent` is the column that links it, and a SELECT of the values that it may have.
    fn add(
        &mut self,
        rng: &mut Rng,
        mut request: Value,
        parent: Option<(&'static str, String)>,
        depth: usize,
    ) {
        let table = request["table"].as_str().unwrap().to_owned();
        let is_item = table == "item";
        let link = parent.as_ref().map(|(column, _)| *column);
        let mut shown = vec![("id".to_owned(), false), ("rev".to_owned(), false)];
        let (mut selected, mut grouping) = ("*".to_owned(), String::new());
        let (mut key, mut sortable) = (
            vec!["id"],
            Vec::from_iter(
                if is_item { ORDERED } else { &["rev"] }.iter().map(|it| it.to_string()),
            ),
        );

        let has_totals = rng.u8(..3) == 0;
        if has_totals {
            let groups = some(rng, if is_item { GROUPED } else { &["rev"] }, 2);
            key = Vec::from_iter(
                link.into_iter().chain(groups.iter().copied().filter(|it| Some(*it) != link)),
            );
            let mut calls = vec!["count(*)".to_owned()];
            for _ in 0..rng.u8(..4) {
                let function = pick(rng, &["count", "sum", "sum", "avg", "min", "max"]);
                let pool = if function.starts_with('m') { RANKED } else { SUMMED };
                calls
                    .push(format!("{function}({})", if is_item { pick(rng, pool) } else { "rev" }));
            }
            let calls = Vec::from_iter(
                calls.into_iter().enumerate().map(|(at, call)| (format!("a{at}"), call)),
            );
            let varies = |sql: &str| ["price", "min(price)", "max(price)"].contains(&sql);
            shown = Vec::from_iter(key.iter().map(|name| (name.to_string(), varies(name))));
            shown.extend(calls.iter().map(|(name, call)| (name.clone(), varies(call))));
            sortable = Vec::from_iter(shown.iter().map(|(name, _)| name.clone()));
            let outputs = calls.iter().map(|(name, call)| format!("{call} as {name}"));
            selected =
                Vec::from_iter(key.iter().map(|it| it.to_string()).chain(outputs)).join(", ");
            grouping =
                format!("group by {}", if key.is_empty() { "()".into() } else { key.join(", ") });
            request =
                merged(&request, json!({"groupBy": groups, "aggregates": Value::from_iter(calls)}));
        } else if rng.bool() {
            request["columns"] = json!(["rev"]);
        }

        let mut order = Vec::new();
        for _ in 0..rng.u8(..3) {
            let column = &sortable[rng.usize(..sortable.len())];
            let collations = ["", "", " collate \"C\"", " collate \"sv-x-icu\""];
            let collation =
                if TEXTS.contains(&column.as_str()) { pick(rng, &collations) } else { "" };
            let how = pick(rng, &["", " desc", " asc nulls first", " desc nulls last"]);
            order.push(format!("{column}{collation}{how}"));
        }
        let limit = (rng.u8(..4) > 0 || (order.is_empty() && !has_totals && parent.is_none()))
            .then(|| rng.u8(..6));
        let offset = if rng.u8(..4) == 0 { rng.u8(..4) } else { 0 };
        let order_by = (!order.is_empty()).then(|| order.join(", "));
        request = merged(&request, json!({"orderBy": order_by, "limit": limit, "offset": offset}));
        let is_ordered = !order.is_empty() || limit.is_some() || offset > 0;
        order.extend(key.iter().map(|name| name.to_string()));

        let own = format!(
            "select {selected} from {} where ({}) and {} {grouping} order by {} limit {} offset {offset}",
            if is_item { self.items } else { &table },
            request["where"].as_str().unwrap_or("true"),
            link.map_or("true".into(), |column| format!("{column} = parent.value")),
            if order.is_empty() { "1".into() } else { order.join(", ") },
            json!(limit),
        );
        let parents = parent.map_or("select".into(), |(_, sql)| sql);
        let json = shown.iter().map(|(name, _)| format!("pg_temp.json_of({name})"));
        let sql = format!(
            "select (select json_agg(json_build_array({})) from ({own}) own)::text from ({parents}) parent",
            Vec::from_iter(json).join(", ")
        );
        let id = request["id"].clone();
        match self.items.strip_suffix("(1)") {
            Some(function) if is_item => {
                request.as_object_mut().unwrap().remove("table");
                request = merged(&request, json!({"function": function, "args": {"first": 1}}));
            }
            None if is_item => request["table"] = self.items.into(),
            _ => {}
        }
        self.members.push(Member { request, link, shown, is_ordered, sql });

        let is_open =
            |link: &&(&str, &str, _, _)| link.0 == table && (!has_totals || key.contains(&link.1));
        let links = Vec::from_iter(LINKS.iter().filter(is_open));
        for (_, column, table, its_column) in some(rng, &links, if depth < 3 { 2 } else { 0 }) {
            let condition = (*table == "item" && rng.bool())
                .then(|| pick(rng, &["flag", "small < 3", "word <> 'a'"]));
            let request = json!({
                "id": format!("{}.{}", id.as_str().unwrap(), self.members.len()), "parent": id,
                "table": table, "where": condition, "on": {*its_column: column},
            });
            let values = format!(
                "select distinct own.{column} as value from ({parents}) parent, lateral ({own}) own"
            );
            self.add(rng, request, Some((its_column, values)), depth + 1);
        }
    }
}

/// A value in the protocol's JSON.
pub const JSON_OF: &str = "
    create or replace function pg_temp.json_of(value anyelement) returns json language sql as $$
        select case when pg_typeof(value)::text in ('bigint', 'numeric') then to_json(value::text) else to_json(value) end
    $$";

pub fn first_rows(rng: &mut Rng) -> String {
    data::first_rows(rng)
        + &String::from_iter(MORE_ITEMS.map(|id| data::upsert(rng, "item", id, 0)))
}

/// Some empty a window, and its spare rows too.
pub fn transaction(rng: &mut Rng, rev: usize) -> String {
    let count = rng.usize(1..12);
    match rng.u8(..12) {
        0 => format!("delete from item where id % 3 <> {}", rng.u8(..3)),
        1 => format!(
            "delete from item where id in (select id from item order by {}, id limit 20)",
            pick(rng, ORDERED)
        ),
        2..5 => {
            let ids = rng.choose_multiple(MORE_ITEMS, count);
            String::from_iter(ids.into_iter().map(|id| data::upsert(rng, "item", id, rev)))
        }
        _ => data::transaction(rng, rev),
    }
}
