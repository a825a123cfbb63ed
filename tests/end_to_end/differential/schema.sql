-- `app` owns everything. pgwake logs in as `wake`, which has no more than that.
create role app;
create role wake login replication in role app;
create role staff in role member;
create role guest noinherit in role member;
create role auditor bypassrls;
grant web, member, staff, guest, auditor to wake;
grant create on database postgres to app;
grant all on schema public to app;
create schema auth authorization app;
grant usage on schema auth to public;
set role app;
alter default privileges grant select on tables to public;

create type mood as enum ('low', 'fine', 'High');
create domain quantity as int;
create domain tag as varchar(6);
create domain birthday as date;
create domain token as uuid;

create table item (
    id int primary key, rev int, project int, owner text, flag bool,
    small int2, n int4, big int8, price numeric, cost numeric(8, 2), f4 real, f8 float8, qty quantity,
    word text, name varchar(8), code char(4), plain text collate "C", label tag, digits text, iso text,
    ref uuid, pass token, mood mood,
    day date, stamp timestamp, at timestamptz, born birthday, clock time, zoned timetz, span interval,
    tags text[], nums int[], moods mood[], refs uuid[], codes char(4)[], doc jsonb, facts jsonb);
create table project (id int primary key, rev int, org int, is_public bool, title text);
create table seat (id int primary key, rev int, person text, project bigint, rank text, level int);
create table crew (id int primary key, rev int, person text, team int);
create table staffing (id int primary key, rev int, team int, project int);
create table profile (id int primary key, rev int, person text, org int, is_admin bool, projects int[]);
create table clock (step int primary key);

create function auth.jwt() returns jsonb language sql stable as $$
    select coalesce(nullif(current_setting('request.jwt.claim', true), ''),
                    nullif(current_setting('request.jwt.claims', true), ''))::jsonb
$$;
create function auth.uid() returns text language sql stable as $$ select auth.jwt() ->> 'sub' $$;
create function auth.number() returns int language sql stable return (auth.jwt() ->> 'number')::int;
create function is_member(project bigint) returns bool language sql stable security definer set search_path = '' as $$
    select exists (select 1 from public.seat s where s.project = is_member.project and person = auth.uid());
$$;
create function has_seat(int) returns bool language sql as $$
    select count(*) > 0 from seat where project = $1 and person = auth.uid()
$$;
create function has_rank(p int, wanted text default null) returns bool language plpgsql stable security definer as $$
begin
    return exists (select * from seat where project = p and person = auth.uid() and (rank = wanted or wanted is null));
end $$;
create function is_admin() returns bool language plpgsql security definer as $$
begin
    -- A look-up that is the same for every row.
    return coalesce((select is_admin from public.profile where person = auth.uid()), false);
end;
$$;
create function my_org() returns int language sql stable security definer
begin atomic select org from profile where person = auth.uid() limit 1; end;
create function my_projects() returns setof bigint language sql stable security definer as $$
    select project from seat where person = auth.uid()
$$;
create function my_teams() returns table (team int) language plpgsql stable security definer as $$
begin
    return query select c.team from crew c where c.person = auth.uid();
end $$;
create function my_project_array() returns bigint[] language sql stable security definer as $$
    select coalesce(array_agg(project), '{}') from seat where person = auth.uid()
$$;
create function works_on(p int) returns bool language sql stable strict security definer as $$
    select exists (select from crew join staffing using (team) where project = p and person = auth.uid())
$$;
create function may_see(p int) returns bool language sql stable as $$ select is_admin() or is_member(p) $$;
create function has_any_rank(p int, variadic wanted text[]) returns bool language sql stable security definer as $$
    select exists (select from seat where project = p and person = auth.uid() and rank = any (wanted))
$$;
create function authorize(p int) returns bool language plpgsql stable security definer as $$
#variable_conflict use_variable
declare
    seats int;
    who constant text := auth.uid();
    org int;
begin
    if who is null then
        return false;
    elsif is_admin() then
        return true;
    end if;
    select count(*) into seats from seat where project = p and person = who;
    if seats > 0 then return true; end if;
    select profile.org from profile where person = who into org;
    org := coalesce(org, 2);
    perform from project where id = p and project.org = org and is_public;
    return found;
end $$;
create function is_named(given text) returns bool language sql stable as $$
    select lower(given) = lower(auth.uid())
$$;
create function is_named(given int) returns bool language sql stable as $$ select given = auth.number() $$;
