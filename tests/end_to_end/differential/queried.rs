//! Views, functions and policies that cannot be compiled, under generated screens.

use super::data::pick;
use super::{Bench, policies};
use fastrand::Rng;

pub const POLICIES: &[&str] = &[
    "small * 2 > id % 7 or owner = auth.uid()",
    "owner <> auth.uid() and (at is null or at < now() + interval '5000 years')",
    "project in (select project from seen.seats)",
    "project in (with recursive chain as (select project from seat where person = auth.uid()
         union select s.project from staffing s join chain on s.team = chain.project) select project from chain)",
    "project = (select project from seat where person = auth.uid() order by id desc limit 1)",
    "(select sum(level) from seat where project = item.project) > 2",
    "seen.guarded(project) and flag is not false",
    "seen.counted('seat', project) > 0",
    "id >= (select seen.median())",
    "project = auth.number() and upper(owner) ~ '^[A-C]' or n + 1 > 2",
];

/// Each has the columns of `item`. `{}` is a condition on that table.
const VIEWS: &[&str] = &[
    "select item.* from item where {}",
    "select item.* from item join project p on p.id = item.project where p.is_public or {}",
    "select * from (select distinct on (project) item.* from item order by project, rev desc, id) item",
    "select item.* from item where flag union all select item.* from item where flag is not true and ({})",
    "select item.* from item where project in (select project from seat group by 1 having count(*) > 1)",
    "select item.* from item where {} order by id desc limit 12",
];

const HELPERS: &str = "
    set role app;
    create schema if not exists seen;
    grant usage on schema seen to public;
    create or replace view seen.seats as select project from seat where person = auth.uid();
    create or replace function seen.guarded(p int) returns bool language plpgsql stable as $$
    declare
        place seat%rowtype;
    begin
        select * into place from seat where project = p and person = auth.uid() order by id limit 1;
        if not found then raise exception 'no seat'; end if;
        return place.level > 1;
    exception when raise_exception then
        return p = 1;
    end $$;
    create or replace function seen.counted(name text, p int) returns int language plpgsql stable as $$
    declare
        total int;
    begin
        execute format('select count(*) from %I where project = $1', name) into total using p;
        return total;
    end $$;
    create or replace function seen.median() returns int language sql stable security definer as $$
        select percentile_disc(0.5) within group (order by id) from item
    $$;";

impl Bench {
    pub(super) async fn queried_round(&mut self, rng: &mut Rng, turn: usize) -> Vec<String> {
        let [view, function] = [(); 2].map(|()| {
            pick(rng, VIEWS).replace("{}", &format!("({})", pick(rng, policies::SHAPES)))
        });
        let sources = format!(
            "{HELPERS}
             create or replace view seen.item with (security_invoker = {}) as {view};
             create or replace function seen.item(first int) returns setof item language sql stable security {} as $$
                 select * from ({function}) item where id >= first
             $$;
             reset role;
             select pgwake.enable('seen.item', key => '{{id}}'), pgwake.enable_function('seen.item(int)')",
            rng.bool(),
            pick(rng, &["invoker", "definer"]),
        );
        self.session.run(&sources).await.expect(&sources);

        // The generated ones are on other tables too. Under `FORCE`, a definer would meet its own policy.
        let generated = if rng.bool() { rng.usize(..1_000) } else { policies::SHAPES.len() };
        let policies = format!(
            "alter table item enable row level security;\ncreate policy uncompiled on item {} using ({});\n{}",
            if generated == policies::SHAPES.len() {
                ""
            } else {
                pick(rng, &["", "as restrictive"])
            },
            POLICIES[turn % POLICIES.len()].replace('\n', ""),
            policies::policies(rng, generated, true).replace(", force row level security", ""),
        );
        let faults = self
            .follow_screens(rng, &policies, Some(&["item", "item", "seen.item", "seen.item(1)"]))
            .await;
        faults
            .into_iter()
            .map(|fault| format!("{fault}\nview: {view}\nfunction: {function}"))
            .collect()
    }
}
