-- $1: the roles whose grants are wanted. Whatever this reads, fingerprint.sql must cover.
select coalesce(json_agg(entry order by entry.oid), '[]')::text
from (
    select
        c.oid::bigint,
        n.nspname as schema,
        c.relname as relation,
        attributes.columns,
        array(select attname from unnest(k.conkey) with ordinality part (attnum, place)
              join pg_attribute a on a.attrelid = c.oid and a.attnum = part.attnum
              order by place) as key,
        k.conname as key_constraint,
        c.relkind = 'p' as partitioned,
        parts.whole_priors,
        e.writable and attributes.versions = 2 and exists (
            select from pg_trigger
            where tgrelid = c.oid and tgname = 'zz_pgwake_stamp' and tgenabled in ('A', 'O')) as writable,
        e.exposed,
        c.relrowsecurity as row_security,
        coalesce(pgwake.obstacle(c.oid), case
            when publication.version is null or member.oid is null
                then 'is no longer published; run `pgwake init`, then enable it again'
            when member.prqual is not null or member.prattrs is not null
                then 'is published only in part; disable it, then enable it again'
            when c.relreplident <> 'f'
                then 'has lost REPLICA IDENTITY FULL; enable it again'
            when not has_table_privilege(c.oid, 'select')
                then format('cannot be read by %I, which pgwake logs in as; make that role its owner', current_user)
        end) as obstacle,
        concat_ws(' ', e.enrolment, c.oid, member.oid, publication.version) as enrolment,
        -- A column's xmin also tells of a rewrite by ALTER COLUMN TYPE, and VACUUM FULL leaves it alone.
        concat_ws(' ', attributes.revision, parts.revision) as revision,
        (select coalesce(json_object_agg(r.rolname, json_build_object(
            'readable', case when not has_table_privilege(r.oid, c.oid, 'select') then array(
                select attname from pg_attribute
                where attrelid = c.oid and attnum > 0 and has_column_privilege(r.oid, c.oid, attnum, 'select')
                order by attnum) end,
            'touchable', (
                select attname from pg_attribute
                where attrelid = c.oid and attnum > 0 and attgenerated = '' and attidentity <> 'a'
                  and has_column_privilege(r.oid, c.oid, attnum, 'update')
                  and has_column_privilege(r.oid, c.oid, attnum, 'select')
                order by attname <> 'curTxnId', attnum limit 1)) order by r.rolname), '{}')
         from pg_roles r
         where r.rolname = any ($1::name[]) and has_schema_privilege(r.oid, n.oid, 'usage')) as grants,
        array(select pgwake.upkeep(c.oid, e.writable)) as upkeep
    from pgwake.enabled e
    join pg_class c on c.oid = e.relation
    join pg_namespace n on n.oid = c.relnamespace
    left join pg_constraint k on k.conrelid = c.oid and k.contype = 'p'
    left join pg_publication_rel member
        on member.prrelid = c.oid and member.prpubid = (select oid from pg_publication where pubname = 'pgwake')
    cross join (select (select pgwake.publication_version()) as version) publication
    cross join lateral (
        select
            coalesce(json_agg(json_build_object(
                'name', attname,
                'type_oid', atttypid::bigint,
                'type_modifier', atttypmod,
                'type_name', format_type(atttypid, atttypmod),
                'encoding', 'text', -- set from types.sql
                'nullable', not attnotnull,
                'generated', attgenerated <> '' or attidentity = 'a') order by attnum), '[]') as columns,
            md5(string_agg(concat(attnum, ':', a.xmin), ' ' order by attnum)) as revision,
            count(*) filter (where attname in ('curTxnId', 'prvTxnId')) as versions
        from pg_attribute a
        where attrelid = c.oid and attnum > 0 and not attisdropped
          and (attgenerated = '' or current_setting('server_version_num')::integer >= 180000)
    ) attributes
    cross join lateral (
        select
            coalesce(bool_and(part.relreplident = 'f'), true) as whole_priors,
            -- Truncating one partition shows only in its file's number.
            md5(string_agg(concat(part.oid, ':', part.relfilenode), ' ' order by part.oid)) as revision
        from pg_class part
        where c.relkind = 'p' and part.oid = any (array(select pgwake.parts(c.oid))) and part.relispartition
    ) parts
) entry
