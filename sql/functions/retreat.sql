-- Undoes those of pgwake's settings that a migration has turned against the application's own statements.

-- The replica identity that the table had before pgwake's, as near as it can have it now. No row if FULL is not pgwake's.
create or replace function pgwake.former_identity(target oid)
returns table (clause text, has_key boolean, publications name[])
language sql stable set search_path = pg_catalog as $$
    select case when usable.relname is not null then format('USING INDEX %I', usable.relname)
                when former.identity = 'n' then 'NOTHING'
                else 'DEFAULT' end,
           usable.relname is not null or (former.identity <> 'n' and exists (
               select from pg_index where indrelid = target and indisprimary and indimmediate)),
           former.publications
    from pgwake.former_identities former
    join pg_class c on c.oid = target and c.relreplident = 'f'
    left join lateral (
        select relname from pg_index join pg_class i on i.oid = indexrelid
        cross join lateral (
            select array_agg(attname order by attname) as names, bool_and(attnotnull) as are_required
            from pg_attribute where attrelid = target and attnum = any (indkey[0:indnkeyatts - 1])) key
        where indrelid = target and (key.names = former.index_columns or relname = former.index_name)
          and indisunique and indimmediate and indisvalid and indpred is null and indexprs is null and key.are_required
        order by key.names = former.index_columns desc, relname = former.index_name desc, relname limit 1) usable on true
    where former.mark = (select pgwake.mark_of(target))
$$;

create or replace function pgwake.restore_identity(target regclass) returns void
language plpgsql set search_path = pg_catalog as $$
declare
    former text := (select clause from pgwake.former_identity(target));
begin
    if former is not null then
        execute format('alter table %s replica identity %s', target, former);
        delete from pgwake.former_identities where mark = (select pgwake.mark_of(target));
    end if;
end $$;

create or replace function pgwake.unpublish(target regclass) returns void
language plpgsql set search_path = pg_catalog as $$
begin
    if pgwake.is_published(target) then
        execute format('alter publication pgwake drop table only %s', target);
    end if;
    delete from pgwake.joins where relation = target;
end $$;

-- The statements that are due, each with the table that it locks against queries, and a line for the log.
create or replace function pgwake.retreats() returns table (statement text, locks oid, report text)
language sql stable set search_path = pg_catalog as $$
    -- Postgres checks the updates of a published table against its identity. For a table that can be
    -- followed, the server mends the identity or the publication instead.
    select format('select pgwake.unpublish(%s)', relation::oid), null::oid,
           format('table %s %s. Until then it is out of the publication pgwake, so that your updates and deletes work',
                  relation, coalesce(pgwake.why_unpublished(relation), pgwake.why_unstreamed(relation, key)))
    from pgwake.enabled
    where relation = pgwake.marked(mark) and case
        when pgwake.membership(relation) is null or exists (
            select from pg_class part
            where part.oid = any (array(select pgwake.parts(relation)))
              and (relreplident <> 'f'
                   or exists (select from pg_attribute
                              where attrelid = part.oid and attgenerated = 'v' and not attisdropped)))
        then pgwake.is_published(relation) and (pgwake.why_unpublished(relation) is not null
                 or not is_queried and pgwake.why_unstreamed(relation, key) is not null) end
    union all
    -- Also for tables that were disabled or detached since.
    select format('select pgwake.restore_identity(%s)', c.oid), c.oid,
           format('table %s has its former replica identity again, since with FULL the publication %I '
                  'made Postgres refuse your updates and deletes', c.oid::regclass, narrow.name)
    from pgwake.former_identities
    join pg_class c on c.oid = pgwake.marked(mark) and relreplident = 'f'
    cross join lateral (
        select name from pgwake.other_publications(c.oid) where omits_columns order by name limit 1) narrow
    union all
    select format('drop trigger if exists zz_pgwake_stamp on %s', tgrelid::regclass), tgrelid,
           format('a version column of table %s was renamed, so the trigger zz_pgwake_stamp failed your inserts and '
                  'updates, and is dropped; to let clients write again, run `pgwake enable --writable`', tgrelid::regclass)
    from pg_trigger
    where tgname = 'zz_pgwake_stamp' and tgfoid = 'pgwake.stamp'::regproc and tgparentid = 0
      and (select count(*) from pg_attribute where attrelid = tgrelid and attname in ('curTxnId', 'prvTxnId')) < 2
$$;
