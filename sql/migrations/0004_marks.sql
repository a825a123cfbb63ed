-- A dump has a dropped table's regclass as a bare number, which a restore gives to some other table.
-- So records now name a table by its mark: see sql/functions/marks.sql.
--
-- This database may itself come from such a dump. Its records may then be about the wrong tables,
-- and its keys may be missing, where two records came to be about one.

-- It is published, so it needs an identity even without its key.
alter table pgwake.enabled replica identity full, drop constraint if exists enabled_pkey, add mark name;
alter table pgwake.former_identities
    drop constraint if exists former_identities_pkey, add mark name, add index_columns name[];
alter table pgwake.added_columns drop constraint if exists added_columns_pkey, add mark name;
alter table pgwake.added_grants drop constraint if exists added_grants_pkey, add mark name;

-- These two describe one cluster's catalog rows. As numbers they stay apart in a restore, and match nothing.
alter table pgwake.joins drop constraint if exists joins_pkey, alter relation type oid;
alter table pgwake.partitions drop constraint if exists partitions_pkey, alter relation type oid;
delete from pgwake.joins where relation in (select relation from pgwake.joins group by 1 having count(*) > 1);
delete from pgwake.partitions where relation in (select relation from pgwake.partitions group by 1 having count(*) > 1);
alter table pgwake.joins add primary key (relation);
alter table pgwake.partitions add primary key (relation);

do $$
declare
    -- Where a server last ran in this very database, numbers mean what they did.
    is_original boolean := false;
    target regclass;
    new_mark name;
begin
    if has_function_privilege('pg_catalog.pg_control_system()', 'execute') then
        is_original := exists (
            select from pgwake.installation, pg_control_system(), pg_database d
            where datname = current_database() and lineage like format('%s/%%/%s', system_identifier, d.oid));
    end if;

    -- The publication lost each table when it was dropped, and a dump has its members by name.
    delete from pgwake.enabled where not exists (
        select from pg_class c
        where c.oid = relation and relkind in ('r', 'p') and relnamespace <> 'pgwake'::regnamespace
          and (is_original and relreplident = 'f' or exists (
              select from pg_publication_rel join pg_publication p on p.oid = prpubid
              where pubname = 'pgwake' and prrelid = c.oid)));

    -- What `uninstall` undoes must show on the table. And where a table has a second entry, a record
    -- that it has only once may be the dropped table's.
    delete from pgwake.former_identities former
    where not exists (select from pg_class where oid = relation and relreplident = 'f')
       or not (is_original
               or coalesce(pg_partition_root(relation), relation) in (select relation from pgwake.enabled)
               or exists (select from pg_trigger where tgrelid = relation and tgname = 'zz_pgwake_stamp'))
       or (select count(*) from pgwake.former_identities twin where twin.relation = former.relation)
          < (select count(*) from pgwake.enabled where relation = former.relation)
       or exists (select from pgwake.former_identities twin where twin.relation = former.relation
                  and (twin.identity, twin.index_name) is distinct from (former.identity, former.index_name));
    delete from pgwake.added_columns added
    where not exists (select from pg_trigger where tgrelid = relation and tgname = 'zz_pgwake_stamp')
       or (select count(*) from pgwake.added_columns twin where (twin.relation, twin.name) = (added.relation, added.name))
          < (select count(*) from pgwake.enabled where relation = added.relation);
    delete from pgwake.added_grants added
    where not exists (select from pg_trigger where tgrelid = relation and tgname = 'zz_pgwake_stamp')
       or (select count(*) from pgwake.added_grants twin
           where (twin.relation, twin.column_name, twin.grantee) = (added.relation, added.column_name, added.grantee))
          < (select count(*) from pgwake.enabled where relation = added.relation);

    -- Nothing tells which of two entries is the table's own, so it gets only what both allow.
    update pgwake.enabled entry set (writable, exposed) = (
        select bool_and(writable), bool_and(exposed) from pgwake.enabled where relation = entry.relation);
    delete from pgwake.enabled a using pgwake.enabled b where a.relation = b.relation and a.ctid > b.ctid;
    delete from pgwake.former_identities a using pgwake.former_identities b
    where a.relation = b.relation and a.ctid > b.ctid;
    delete from pgwake.added_columns a using pgwake.added_columns b
    where (a.relation, a.name) = (b.relation, b.name) and a.ctid > b.ctid;
    delete from pgwake.added_grants a using pgwake.added_grants b
    where (a.relation, a.column_name, a.grantee) = (b.relation, b.column_name, b.grantee) and a.ctid > b.ctid;

    -- An index's number may be another's by now, too. Its columns find it after a rename.
    update pgwake.former_identities former set index_columns = (
        select array(select attname from pg_attribute
                     where attrelid = indrelid and attnum = any (indkey[0:indnkeyatts - 1]) order by 1)
        from pg_index join pg_class i on i.oid = indexrelid
        where indrelid = relation and (relname = index_name or is_original and i.oid = former.index)
        order by relname = index_name desc limit 1);

    for target in
        select relation from pgwake.enabled union select relation from pgwake.former_identities
        union select relation from pgwake.added_columns union select relation from pgwake.added_grants
    loop
        if not (select pg_has_role(relowner, 'usage') from pg_class where oid = target) then
            raise exception 'pgwake keeps records of table %, which % does not own; run `ALTER TABLE % OWNER TO %`',
                target, current_user, target, quote_ident(current_user)
                using errcode = 'object_not_in_prerequisite_state';
        end if;
        new_mark := 'mark_' || replace(gen_random_uuid()::text, '-', '');
        execute format('create statistics pgwake.%I on (''pgwake mark''::text) from %s', new_mark, target);
        execute format('alter statistics pgwake.%I set statistics 0', new_mark);
        update pgwake.enabled set mark = new_mark where relation = target;
        update pgwake.former_identities set mark = new_mark where relation = target;
        update pgwake.added_columns set mark = new_mark where relation = target;
        update pgwake.added_grants set mark = new_mark where relation = target;
    end loop;
end $$;

-- Its `relation` stays, for those who read it, but counts only where the mark agrees.
alter table pgwake.enabled add primary key (mark), replica identity default;
create index on pgwake.enabled (relation);
alter table pgwake.former_identities drop relation, drop index, add primary key (mark);
alter table pgwake.added_columns drop relation, add primary key (mark, name);
alter table pgwake.added_grants drop relation, add primary key (mark, column_name, grantee);
