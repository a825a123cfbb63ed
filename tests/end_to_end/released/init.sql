select pg_advisory_xact_lock(hashtext('pgwake init'));

do $init$ declare installed integer := 0; begin
if to_regproc('pgwake.schema_version') is not null then installed := pgwake.schema_version(); end if;
if installed < 1 then execute $step$

create schema pgwake;
revoke all on schema pgwake from public;
comment on schema pgwake is 'Managed by pgwake init';

-- Gets its one row when a server first connects.
create table pgwake.installation (
    only_row boolean primary key default true check (only_row),
    history uuid not null default gen_random_uuid(),
    -- The system, timeline and database that this history belongs to.
    lineage text,
    handle_key bytea not null default uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()),
    -- Outcomes of writes from up to here may have been dropped.
    forgotten_lsn pg_lsn
);

-- regclass, so that a dump and restore finds the same tables again.
create table pgwake.enabled (
    relation regclass primary key,
    writable boolean not null,
    exposed boolean not null,
    -- New each time the table joins the stream, so that the server can tell where that was.
    enrolment uuid not null default gen_random_uuid()
);

-- The ledger: the first outcome of each write.
create table pgwake.writes (
    id uuid primary key,
    -- A hash of the author and the changes.
    digest bytea not null,
    xid xid8 not null default pg_current_xact_id(),
    lsn pg_lsn not null default pg_current_wal_insert_lsn(),
    received timestamptz not null default now(),
    outcome json
);
create index on pgwake.writes (received);

$step$; end if;
if installed < 2 then execute $step$

-- An era is one run of one Postgres server. Any restore or failover begins a new one.
create table pgwake.eras (
    id bigint primary key,
    -- No later position of this era is part of the database as it is now.
    ended pg_lsn
);

-- The partitions that a table was last seen with. The revision stays while only empty ones join.
create table pgwake.partitions (
    relation regclass primary key,
    members text[] not null,
    revision text not null
);

-- How each table was published when it last had no writer. See pgwake.publish.
create table pgwake.joins (relation regclass primary key, membership text not null);

-- The next four tell `pgwake uninstall` what is pgwake's. Their rows outlast `disable`.

-- Postgres does not record who made a slot.
create table pgwake.slots (name name primary key);

create table pgwake.former_identities (
    relation regclass primary key,
    -- As in pg_class.relreplident.
    identity "char" not null,
    -- Both, since a rename changes the one and REINDEX CONCURRENTLY the other. Not a regclass: a
    -- restore loads rows before it makes indexes.
    index_name name,
    index oid,
    -- These did without FULL.
    publications name[] not null
);

create table pgwake.added_columns (relation regclass, name name, primary key (relation, name));

-- The grantee is as SQL spells it. A regrole would fail a restore into a cluster that lacks the role.
create table pgwake.added_grants (
    relation regclass,
    column_name name,
    grantee text,
    primary key (relation, column_name, grantee)
);

$step$; end if;
if installed < 3 then execute $step$

-- Every role that a server has been started with. All instances read the catalog for all of them, so
-- that a log suits any instance, also while a deploy adds a role.
create table pgwake.roles (name name primary key);

-- Published. An instance that reads a new catalog writes its digest here.
create table pgwake.announcement (only_row boolean primary key default true check (only_row), digest text not null);

-- Left to the mending of the publication, this would reload every client.
do $$ begin
    if exists (select from pg_publication where pubname = 'pgwake') then
        alter publication pgwake add table pgwake.announcement;
    end if;
end $$;

$step$; end if;
if installed < 3 then execute $step$

-- Default privileges may have opened pgwake's tables to the very roles that must not see them.
do $$
declare
    grantee text;
begin
    for grantee in
        select distinct case acl.grantee when 0 then 'public' else acl.grantee::regrole::text end
        from pg_class, aclexplode(relacl) acl
        where relnamespace = 'pgwake'::regnamespace and acl.grantee <> relowner
    loop
        execute format('revoke all on all tables in schema pgwake from %s', grantee);
    end loop;
end $$;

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
language sql stable set search_path = pg_catalog as $$
    with recursive lineage (relation) as (
        select target
        union all
        select inhparent from lineage join pg_inherits on inhrelid = relation
        where (select relispartition from pg_class where oid = inhrelid))
    select pubname, bool_or(member.prqual is not null),
           bool_or(member.prattrs is not null or (
               coalesce(to_jsonb(p) ->> 'pubgencols', 's') <> 's' and exists (
                   select from pg_attribute where attrelid = target and attgenerated <> '' and not attisdropped)))
    from pg_publication p
    cross join lineage join pg_class c on c.oid = relation
    left join pg_publication_rel member on member.prpubid = p.oid and member.prrelid = c.oid
    where pubname <> 'pgwake' and (pubupdate or pubdelete)
      and (puballtables or member.oid is not null
           or exists (select from pg_publication_namespace where pnpubid = p.oid and pnnspid = c.relnamespace))
    group by pubname
$$;

-- Whether every write to the table, through any partition, gets its stamp.
create or replace function pgwake.is_stamped(target oid) returns boolean
language plpgsql stable set search_path = pg_catalog as $$
begin
    return not exists (
        select from pgwake.parts(target) part
        where not exists (select from pg_trigger
                          where tgrelid = part and tgname = 'zz_pgwake_stamp' and tgenabled in ('A', 'O')));
end $$;

-- Why a table cannot be followed exactly, or null if it can.
create or replace function pgwake.obstacle(target regclass) returns text
language plpgsql stable set search_path = pg_catalog as $$
begin
    return case
        when c.relkind not in ('r', 'p') then 'is not a table; enable the tables that it reads'
        when c.relnamespace = 'pgwake'::regnamespace or c.oid < 16384 then 'is internal'
        when c.relispartition then format('is a partition; enable %s instead', pg_partition_root(c.oid))
        when exists (select from pg_class part where part.oid = any (array(select pgwake.parts(c.oid)))
                     and (part.relpersistence <> 'p' or part.relkind = 'f'))
            then 'is unlogged, temporary or partly foreign, so its changes are not in the WAL; '
                 'make it an ordinary logged table'
        when k.oid is null then 'has no primary key; add one'
        when k.condeferrable then 'has a deferrable primary key; make it not deferrable'
        when exists (select from pg_attribute where attrelid = c.oid and attgenerated = 'v' and not attisdropped)
            then 'has a virtual generated column, with which Postgres refuses updates to a '
                 'published table; make the column STORED'
        when current_setting('server_version_num')::integer < 180000 and exists (
            select from pg_attribute where attrelid = c.oid and attnum = any (k.conkey) and attgenerated <> '')
            then 'has a generated column in its primary key, which Postgres streams only from version 18'
        else (select format('is in the publication %I, which has a column list or leaves out generated columns, so '
                            'Postgres would refuse updates under REPLICA IDENTITY FULL; publish every column there', name)
              from pg_class part, pgwake.other_publications(part.oid)
              where part.oid = any (array(select pgwake.parts(c.oid))) and part.relreplident <> 'f' and omits_columns
              order by name limit 1)
    end
    from pg_class c left join pg_constraint k on k.conrelid = c.oid and k.contype = 'p'
    where c.oid = target;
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

-- Truncating one partition shows only in its file, and attaching it again in the xmin.
create or replace function pgwake.members(target oid) returns text[] language sql stable set search_path = pg_catalog as $$
    select array(
        select concat_ws(':', part.oid, part.relfilenode, link.xmin)
        from pg_class part join pg_inherits link on inhrelid = part.oid and not inhdetachpending
        where part.oid = any (array(select pgwake.parts(target))) order by part.oid)
$$;

create or replace function pgwake.partitions_revision(target oid) returns text
language sql stable set search_path = pg_catalog as $$
    select case when seen.members = present then seen.revision else md5(concat(seen.revision, present)) end
    from pgwake.members(target) present left join pgwake.partitions seen on relation = target
$$;

-- Whether the partition brought no rows with it, and has not been truncated since.
create or replace function pgwake.joined_empty(target oid) returns boolean
language sql stable set search_path = pg_catalog as $$
    select case
        when c.relkind = 'r' and c.relfilenode <> c.oid then false
        -- ATTACH writes each column's row again, so this finds only what PARTITION OF made.
        when exists (
            select from pg_attribute own join pg_attribute system using (attrelid)
            where attrelid = c.oid and own.attnum > 0 and not own.attisdropped and system.attname = 'ctid'
              and own.xmin = system.xmin and own.cmin = system.cmin) then true
        -- Only a vacuum, which counts the rows, could have shortened the file.
        else c.relkind = 'r' and c.reltuples < 0 and pg_relation_size(c.oid) = 0
    end
    from pg_class c where c.oid = target
$$;

create or replace function pgwake.note_partitions(target oid) returns void language sql set search_path = pg_catalog as $$
    delete from pgwake.partitions where relation not in (select relation from pgwake.enabled);
    insert into pgwake.partitions
    select target, present, case
        when seen.members <@ present and not exists (
            select from (select unnest(present) except select unnest(seen.members)) joined (member)
            where pgwake.joined_empty(split_part(member, ':', 1)::oid) is not true)
        then seen.revision else md5(concat(seen.revision, present)) end
    from pgwake.members(target) present left join pgwake.partitions seen on relation = target
    on conflict (relation) do update set members = excluded.members, revision = excluded.revision;
$$;

-- Runs as whoever writes the row, so it uses nothing else in this schema.
create or replace function pgwake.stamp() returns trigger language plpgsql as $$
declare
    txn_id text := coalesce(
        nullif(pg_catalog.current_setting('pgwake.txn_id', true), ''),
        ('706777616b6580008' || pg_catalog.lpad(
            pg_catalog.to_hex(pg_catalog.pg_current_xact_id()::text::bigint), 15, '0'))::uuid::text);
begin
    if tg_op = 'UPDATE' then
        if old."curTxnId"::text = txn_id then
            new."prvTxnId" := old."prvTxnId";
        else
            new."prvTxnId" := old."curTxnId";
        end if;
    -- A row that moves to another partition is inserted there with its stamps.
    elsif new."curTxnId"::text is distinct from txn_id then
        new."prvTxnId" := null;
    end if;
    new."curTxnId" := txn_id;
    return new;
end $$;

create or replace function pgwake.set_full_identity(target regclass) returns void
language plpgsql set search_path = pg_catalog as $$
begin
    if (select relreplident = 'f' from pg_class where oid = target) then
        return;
    end if;
    delete from pgwake.former_identities
    where relation = target or not exists (select from pg_class where oid = relation);
    insert into pgwake.former_identities
    select target, c.relreplident, index.relname, index.oid, array(select name from pgwake.other_publications(target))
    from pg_class c
    left join pg_index on indrelid = c.oid and indisreplident
    left join pg_class index on index.oid = indexrelid
    where c.oid = target;
    execute format('alter table %s replica identity full', target);
end $$;

create or replace function pgwake.grant_version(target regclass, version_column name, reader oid) returns void
language plpgsql set search_path = pg_catalog as $$
declare
    spelled text := case reader when 0 then 'public' else reader::regrole::text end;
begin
    execute format('grant select (%I) on %s to %s', version_column, target, spelled);
    insert into pgwake.added_grants values (target, version_column, spelled) on conflict do nothing;
end $$;

-- What partitions, triggers and column grants need once they exist. The server runs these as they appear.
create or replace function pgwake.upkeep(target regclass, writable boolean) returns setof text
language plpgsql stable set search_path = pg_catalog as $$
begin
    return query
    select format('select pgwake.set_full_identity(%L)', part.oid::regclass)
    from pg_class part
    where part.oid = any (array(select pgwake.parts(target))) and part.relispartition and part.relreplident <> 'f'
      and not exists (select from pgwake.other_publications(part.oid) where omits_columns)
    union
    -- Otherwise, as after ENABLE TRIGGER ALL, it is off for sessions that act as a replica.
    select format('alter table %s enable always trigger zz_pgwake_stamp', tgrelid::regclass)
    from pg_trigger
    where tgrelid = any (array(select pgwake.parts(target))) and tgname = 'zz_pgwake_stamp' and tgenabled = 'O'
    union
    select format('select pgwake.grant_version(%L, %L, %L)', target, version.attname, acl.grantee)
    from pg_attribute granted, aclexplode(granted.attacl) acl, pg_attribute version
    where writable and granted.attrelid = target and not granted.attisdropped
      and acl.privilege_type = 'SELECT' and granted.attname not in ('curTxnId', 'prvTxnId')
      and version.attrelid = target and version.attname in ('curTxnId', 'prvTxnId')
      and not exists (select from aclexplode(version.attacl) held
                      where held.grantee = acl.grantee and held.privilege_type = 'SELECT')
    union
    select format('revoke select (%I) on %s from %s', version.attname, target,
                  case held.grantee when 0 then 'public' else held.grantee::regrole::text end)
    from pg_attribute version, aclexplode(version.attacl) held
    where version.attrelid = target and version.attname in ('curTxnId', 'prvTxnId')
      and held.privilege_type = 'SELECT' and held.grantor = (select relowner from pg_class where oid = target)
      and not exists (select from pg_attribute granted, aclexplode(granted.attacl) acl
                      where granted.attrelid = target and not granted.attisdropped
                        and granted.attname not in ('curTxnId', 'prvTxnId')
                        and acl.grantee = held.grantee and acl.privilege_type = 'SELECT');
end $$;

-- Also after others have edited the publication. A writer that was under way at the edit would be
-- missing from both snapshot and stream, so the table is followed only once it has been locked since.
create or replace function pgwake.publish(target regclass) returns void
language plpgsql set search_path = pg_catalog as $$
begin
    if pgwake.has_joined(target) then
        return;
    end if;
    execute format('lock table %s in share mode', target);
    if pgwake.membership(target) is null then
        if pgwake.is_published(target) then
            execute format('alter publication pgwake drop table only %s', target);
        end if;
        execute format('alter publication pgwake add table only %s', target);
    end if;
    delete from pgwake.joins where not exists (select from pg_class where oid = relation);
    insert into pgwake.joins values (target, pgwake.membership(target))
    on conflict (relation) do update set membership = excluded.membership;
end $$;

create or replace function pgwake.enable(target regclass, writable boolean default false, exposed boolean default true)
returns void language plpgsql set search_path = pg_catalog set lock_timeout = '5s'
set client_min_messages = warning as $$
declare
    obstacle text := pgwake.obstacle(target);
    version_column name;
    version_type regtype := coalesce(
        (select min(atttypid) from pg_attribute where attrelid = target and attname in ('curTxnId', 'prvTxnId')),
        'uuid'::regtype);
    adopted record;
    step text;
begin
    if obstacle is not null then
        raise exception 'table % %', target, obstacle using errcode = 'object_not_in_prerequisite_state';
    end if;

    perform pgwake.set_full_identity(target);

    if writable then
        -- Dropping a version column takes the trigger along. Without it, one of that name may be the user's.
        delete from pgwake.added_columns
        where not exists (select from pg_trigger where tgrelid = relation and tgname = 'zz_pgwake_stamp');
        foreach version_column in array array['curTxnId', 'prvTxnId'] loop
            select atttypid, attnotnull, attgenerated into adopted
            from pg_attribute where attrelid = target and attname = version_column;
            if not found then
                execute format('alter table %s add column %I %s', target, version_column, version_type);
                insert into pgwake.added_columns values (target, version_column) on conflict do nothing;
            elsif adopted.atttypid not in ('uuid'::regtype, 'text'::regtype) or adopted.atttypid <> version_type
                  or adopted.attgenerated <> '' or (adopted.attnotnull and version_column = 'prvTxnId') then
                raise exception 'table % has a column "%" that cannot hold versions; make it a plain, '
                                'nullable uuid or text column, like its twin, or rename it', target, version_column
                    using errcode = 'object_not_in_prerequisite_state';
            end if;
        end loop;
        if not pgwake.is_stamped(target) then
            -- Triggers fire in the order of their names, and this one needs the last word. Its
            -- condition only makes Postgres refuse to drop a version column from under it.
            execute format('drop trigger if exists zz_pgwake_stamp on %s', target);
            execute format('create trigger zz_pgwake_stamp before insert or update on %s for each row '
                           'when (true or new."curTxnId" = new."prvTxnId") execute function pgwake.stamp()',
                           target);
        end if;
    end if;

    foreach step in array array(select pgwake.upkeep(target, writable)) loop
        execute step;
    end loop;

    perform pgwake.publish(target);

    delete from pgwake.added_grants where not exists (select from pg_class where oid = relation);
    delete from pgwake.enabled where not exists (select from pg_class where oid = relation);
    insert into pgwake.enabled as entry values (target, writable, exposed)
    on conflict (relation) do update set writable = excluded.writable, exposed = excluded.exposed
    where (entry.writable, entry.exposed) <> (excluded.writable, excluded.exposed);
end $$;

-- Leaves the replica identity, which others may rely on, and the version columns with their trigger:
-- versions that went unkept for a while would let a stale write through later.
create or replace function pgwake.disable(target regclass)
returns void language plpgsql set search_path = pg_catalog set lock_timeout = '5s' as $$
begin
    delete from pgwake.enabled where relation = target;
    if not found then
        return;
    end if;
    if pgwake.is_published(target) then
        execute format('alter publication pgwake drop table only %s', target);
    end if;
end $$;

create or replace function pgwake.schema_version() returns integer return 3;

$step$; end if;
end $init$;

-- Makes the publication, or mends one that was edited. Changes nothing if it is right.
do $$
declare
    settings text := 'publish = ''insert, update, delete, truncate'', publish_via_partition_root = true';
    member text;
begin
    -- Without this, Postgres 18 refuses updates to a published table with a generated column.
    if current_setting('server_version_num')::integer >= 180000 then
        settings := settings || ', publish_generated_columns = stored';
    end if;

    if not exists (select from pg_publication where pubname = 'pgwake') then
        execute format('create publication pgwake with (%s)', settings);
    elsif pgwake.publication_version() is null then
        execute format('alter publication pgwake set (%s)', settings);
    end if;

    for member in
        select wanted.definition
        from (values ('pgwake.enabled'::regclass, 'pgwake.enabled'),
                     ('pgwake.announcement'::regclass, 'pgwake.announcement'),
                     ('pgwake.writes'::regclass, 'pgwake.writes (id)')) wanted (relation, definition)
        where not pgwake.is_published(wanted.relation)
    loop
        execute format('alter publication pgwake add table %s', member);
    end loop;
end $$;

select pgwake.enable(relation, writable, exposed)
from pgwake.enabled join pg_class c on c.oid = relation
where pgwake.obstacle(relation) is null and not pgwake.has_joined(relation);

