-- Records name a table by its mark, since a number can come to mean another table, and a name can change.
--
-- A mark is a statistics object in this schema, with a random name, that gathers nothing. Postgres drops it with
-- its table and dumps it by the table's name. Unlike a trigger, a policy or a constraint, it takes no lock that
-- stops queries, and changes none of the catalog rows that handles depend on.

-- The oldest first. It has several only where a dump was restored over an installation, and then the first counts.
create or replace function pgwake.marks_of(target oid) returns name[]
language plpgsql stable set search_path = pg_catalog as $$
begin
    return array(select stxname from pg_statistic_ext
                 where stxrelid = target and stxnamespace = 'pgwake'::regnamespace and starts_with(stxname, 'mark_')
                 order by oid);
end $$;

create or replace function pgwake.mark_of(target oid) returns name language sql stable as $$
    select (pgwake.marks_of(target))[1]
$$;

-- Null once the table is dropped.
create or replace function pgwake.marked(mark name) returns regclass
language plpgsql stable set search_path = pg_catalog as $$
declare
    target oid := (select stxrelid from pg_statistic_ext where stxname = mark and stxnamespace = 'pgwake'::regnamespace);
begin
    return case when pgwake.mark_of(target) = mark then target end;
end $$;

-- To the schema's owner. Otherwise the mark would go with the role that happened to run `enable`.
create or replace function pgwake.hand_over(mark name) returns void
language plpgsql set search_path = pg_catalog as $$
declare
    heir regrole := (select nspowner from pg_namespace where nspname = 'pgwake');
begin
    if pg_has_role(heir, case when current_setting('server_version_num')::integer < 160000 then 'member' else 'set' end) then
        execute format('alter statistics pgwake.%I owner to %s', mark, heir);
    end if;
end $$;

-- Leaves the table with one mark, and returns it.
create or replace function pgwake.ensure_mark(target regclass) returns name
language plpgsql set search_path = pg_catalog as $$
declare
    mark name;
begin
    if pgwake.mark_of(target) is null then
        -- Whoever marks it at the same time has committed by the second look.
        execute format('lock table only %s in share update exclusive mode', target);
    end if;
    if pgwake.mark_of(target) is null then
        mark := 'mark_' || replace(gen_random_uuid()::text, '-', '');
        execute format('create statistics pgwake.%I on (''pgwake mark''::text) from %s', mark, target);
        execute format('alter statistics pgwake.%I set statistics 0', mark);
        perform pgwake.hand_over(mark);
    end if;
    foreach mark in array (pgwake.marks_of(target))[2:] loop
        execute format('drop statistics pgwake.%I', mark);
    end loop;
    return pgwake.mark_of(target);
end $$;

-- Takes the number from each entry whose table is gone. It deletes none, since a server may run it
-- during a restore, which brings the rows before the marks.
create or replace function pgwake.renumber_entries() returns void language sql set search_path = pg_catalog as $$
    update pgwake.enabled set relation = coalesce(pgwake.marked(mark), 0)
    where relation <> coalesce(pgwake.marked(mark), 0)
$$;

create or replace function pgwake.forget_dropped() returns void language sql set search_path = pg_catalog as $$
    delete from pgwake.enabled where mark not in (select stxname from pg_statistic_ext);
    delete from pgwake.former_identities where mark not in (select stxname from pg_statistic_ext);
    delete from pgwake.added_columns where mark not in (select stxname from pg_statistic_ext);
    delete from pgwake.added_grants where mark not in (select stxname from pg_statistic_ext);
    delete from pgwake.joins where not exists (select from pg_class where oid = relation);
    delete from pgwake.partitions where relation not in (select relation from pgwake.enabled);
$$;
