-- A table and its partitions. Unlike pg_partition_tree, it waits for no lock.
create or replace function pgwake.parts(target oid) returns setof oid language sql stable rows 1 as $$
    with recursive tree (part) as (
        select target
        union all
        select inhrelid from tree join pg_catalog.pg_inherits on inhparent = part
        where (select relispartition from pg_catalog.pg_class where oid = inhrelid))
    select part from tree
$$;

create or replace function pgwake.is_published(target oid) returns boolean
language sql stable set search_path = pg_catalog as $$
    select exists (select from pg_publication_rel join pg_publication p on p.oid = prpubid
                   where p.pubname = 'pgwake' and prrelid = target)
$$;

-- The publications besides pgwake's for which the table's replica identity matters.
create or replace function pgwake.other_publications(target oid)
returns table (name name, has_row_filter boolean, omits_columns boolean)
language plpgsql stable set search_path = pg_catalog as $$
begin
    -- In plpgsql, which keeps its plan, since each reading of the catalog calls it for each table.
    return query
    with recursive lineage (relation) as (
        select target
        union all
        select inhparent from lineage join pg_inherits on inhrelid = relation
        where (select relispartition from pg_class where oid = inhrelid))
    select pubname, bool_or(member.prqual is not null),
           bool_or(member.prattrs is not null or exists (
               select from pg_attribute where attrelid = target and not attisdropped
                 and (attgenerated = 'v' or attgenerated = 's' and to_jsonb(p) ->> 'pubgencols' <> 's')))
    from pg_publication p
    cross join lineage join pg_class c on c.oid = relation
    left join pg_publication_rel member on member.prpubid = p.oid and member.prrelid = c.oid
    where pubname <> 'pgwake' and (pubupdate or pubdelete)
      and (puballtables or member.oid is not null
           or exists (select from pg_publication_namespace where pnpubid = p.oid and pnnspid = c.relnamespace))
    group by pubname;
end $$;

-- Whether every write to the table, through any partition, gets its stamp.
create or replace function pgwake.is_stamped(target oid) returns boolean
language plpgsql stable set search_path = pg_catalog as $$
begin
    return not exists (
        select from pgwake.parts(target) part
        where not exists (select from pg_trigger
                          where tgrelid = part and tgname = 'zz_pgwake_stamp' and tgenabled in ('A', 'O')));
end $$;

-- The key columns of an index, in its order.
create or replace function pgwake.index_columns(index oid) returns name[]
language plpgsql stable set search_path = pg_catalog as $$
begin
    return array(select attname from pg_index cross join unnest(indkey[0:indnkeyatts - 1]) with ordinality part (number, place)
                 join pg_attribute on (attrelid, attnum) = (indrelid, number)
                 where indexrelid = index order by place);
end $$;

-- The unique indexes that could be the table's primary key.
create or replace function pgwake.candidate_keys(target oid) returns setof oid
language sql stable set search_path = pg_catalog as $$
    select indexrelid from pg_index
    where indrelid = target and indisunique and indimmediate and indisvalid and indpred is null and indexprs is null
      and not exists (select from pg_attribute
                      where attrelid = target and attnum = any (indkey[0:indnkeyatts - 1]) and not attnotnull)
$$;

-- That of the primary key, or else one on just the columns of `key`.
create or replace function pgwake.key_index(target oid, key name[]) returns oid
language plpgsql stable set search_path = pg_catalog as $$
begin
    return coalesce(
        (select indexrelid from pg_index where indrelid = target and indisprimary),
        (select min(index) from pgwake.candidate_keys(target) index, pgwake.index_columns(index) columns
         where columns @> key and columns <@ key));
end $$;

-- Why a table cannot be in the publication, or null if it can.
create or replace function pgwake.why_unpublished(target regclass) returns text
language plpgsql stable set search_path = pg_catalog as $$
begin
    return case
        when c.relnamespace = 'pgwake'::regnamespace or c.oid < 16384 then 'is internal'
        when c.relkind in ('v', 'm') then 'is a view'
        when c.relkind not in ('r', 'p', 'f') then 'is neither a table nor a view'
        when c.relispartition then format('is a partition; enable %s instead', pg_partition_root(c.oid))
        when exists (select from pg_class part where part.oid = any (array(select pgwake.parts(c.oid)))
                     and (part.relpersistence <> 'p' or part.relkind = 'f'))
            then 'is unlogged, temporary or partly foreign, so its changes are not in the WAL; '
                 'make it an ordinary logged table'
        when exists (select from pg_attribute where attrelid = c.oid and attgenerated = 'v' and not attisdropped)
            then 'has a virtual generated column, with which Postgres refuses updates to a '
                 'published table; drop the column, and add it again with STORED'
        else (select format('is in the publication %I, which has a column list or leaves out generated columns, so '
                            'Postgres would refuse updates under REPLICA IDENTITY FULL; publish every column there', name)
              from pg_class part, pgwake.other_publications(part.oid)
              where exists (select from pg_publication where pubname <> 'pgwake')
                and part.oid = any (array(select pgwake.parts(c.oid)))
                -- A FULL of the owner's own is no reason to refuse the table.
                and case when omits_columns then part.relreplident <> 'f' or exists (
                    select from pgwake.former_identities where mark = (select pgwake.mark_of(part.oid))) end
              order by name limit 1)
    end
    from pg_class c where c.oid = target;
end $$;

-- Why the changes of a published table do not tell its rows, or null if they do.
create or replace function pgwake.why_unstreamed(target regclass, key name[]) returns text
language plpgsql stable set search_path = pg_catalog as $$
declare
    index oid := pgwake.key_index(target, key);
    -- Only its own session sees the rows of a temporary one.
    heir regclass := (select min(inhrelid) from pg_inherits join pg_class on oid = inhrelid
                      where inhparent = target and not relispartition and relpersistence <> 't');
begin
    return case
        when heir is not null
            then format('has INHERITS children, such as %s, whose rows a SELECT gives but its stream lacks; '
                        'enable its children and subscribe to those, or make it a partitioned table', heir)
        when index is null and key is not null
            then 'has no primary key, and no unique index on its key with NOT NULL columns; add either'
        when index is null then 'has no primary key; add one'
        when not (select indimmediate from pg_index where indexrelid = index)
            then 'has a deferrable primary key; make it not deferrable'
        when current_setting('server_version_num')::integer < 180000 and exists (
            select from pg_attribute
            where attrelid = target and attgenerated <> '' and attname = any (pgwake.index_columns(index)))
            then 'has a generated column in its primary key, which Postgres streams only from version 18'
    end;
end $$;

-- Changes whenever the publication's settings do. Null unless they are what pgwake needs.
create or replace function pgwake.publication_version() returns text
language sql stable set search_path = pg_catalog as $$
    select p.xmin::text from pg_publication p
    where pubname = 'pgwake' and pubinsert and pubupdate and pubdelete and pubtruncate and pubviaroot
      and coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's'
      and pgwake.is_published('pgwake.enabled'::regclass) and pgwake.is_published('pgwake.writes'::regclass)
      and pgwake.is_published('pgwake.announcement'::regclass)
$$;

-- Changes whenever the table may have been out of the stream. Null unless all of it is published.
create or replace function pgwake.membership(target oid) returns text
language sql stable set search_path = pg_catalog as $$
    select concat(member.oid, ' ', p.xmin) from pg_publication p join pg_publication_rel member on prpubid = p.oid
    where pubname = 'pgwake' and prrelid = target and prqual is null and prattrs is null
$$;

create or replace function pgwake.has_joined(target oid) returns boolean
language sql stable set search_path = pg_catalog as $$
    select exists (select from pgwake.joins where relation = target and membership = pgwake.membership(target))
$$;

-- The id of this run of the server, for pgwake.eras.
create or replace function pgwake.era(lineage text) returns bigint language sql stable set search_path = pg_catalog as $$
    select hashtextextended(concat(lineage, pg_postmaster_start_time()), 0)
$$;
