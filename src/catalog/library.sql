-- $1: roles. $2: names that policies and their routines mention. $3: the search path of sessions.
-- Whatever this reads, checksum.sql must cover.
with roles as (select oid, rolname from pg_roles where rolname = any ($1::name[])),
plain_types as not materialized (
    select unnest(array[oid, typarray]) as oid from pg_type
    where typtype in ('d', 'e') or (oid < 16384 and typcategory in ('B', 'D', 'N', 'S', 'T'))
       or oid in ('uuid'::regtype, 'jsonb'::regtype))
select json_build_object(
    'search_path', $3::text,
    'encoding', current_setting('server_encoding'),
    'roles', (select coalesce(json_object_agg(rolname, json_build_object(
        'schemas', array(select nspname from pg_namespace n
                         where nspname !~ '^pg_(toast|temp)' and has_schema_privilege(roles.oid, n.oid, 'usage')
                         order by 1),
        'is_assumable', pg_has_role(roles.oid, case
            when current_setting('server_version_num')::integer < 160000 then 'member' else 'set' end))), '{}')
        from roles),
    'namesakes', array(
        select json_build_array(nspname, relname) from pg_class c join pg_namespace n on n.oid = relnamespace
        where relname in (select relname from pg_class join pgwake.enabled on relation = oid)
          and c.oid not in (select relation from pgwake.enabled) and relpersistence <> 't'
        order by c.oid),
    'types', array(
        select json_build_object(
            'oid', t.oid::bigint, 'array_oid', typarray::bigint, 'schema', nspname, 'name', typname,
            'base', case when typtype = 'd' then json_build_array(typbasetype::bigint, typtypmod) end,
            'collation', typcollation::bigint,
            'labels', array(select enumlabel from pg_enum where enumtypid = t.oid order by enumsortorder),
            'is_not_null', typnotnull,
            'checks', array(select pg_get_expr(conbin, 0) from pg_constraint
                            where contypid = t.oid and contype = 'c' order by conname),
            'has_impure_check', exists (
                select from pg_constraint
                where contypid = t.oid and contype = 'c'
                  and (conbin::text ~ '[{](SQLVALUEFUNCTION|COERCETODOMAIN) ' or exists (
                      select from regexp_matches(conbin::text, ':(?:op)?funcid ([0-9]+)', 'g') called (id)
                      join pg_proc p on p.oid = id[1]::oid where p.oid >= 16384 or provolatile <> 'i'))))
        from pg_type t join pg_namespace n on n.oid = typnamespace
        where t.oid >= 16384 and typtype in ('d', 'e') order by t.oid),
    'collations', array(
        select json_build_object(
            'oid', c.oid::bigint, 'schema', nspname, 'name', collname,
            'is_deterministic', collisdeterministic,
            'orders_by_bytes', provider = 'b' or (provider = 'c' and ordering in ('C', 'POSIX')),
            'folds_only_ascii', provider = 'c' and folding in ('C', 'POSIX'))
        from pg_collation c join pg_namespace n on n.oid = collnamespace
        cross join lateral (
            select case when collprovider = 'd' then datlocprovider else collprovider end,
                   case when collprovider = 'd' then datcollate else collcollate end,
                   case when collprovider = 'd' then datctype else collctype end
            from pg_database where datname = current_database()) locale (provider, ordering, folding)
        where collencoding in (-1, pg_char_to_encoding(current_setting('server_encoding')))
          and (c.oid >= 16384
               or collname in ('default', 'C', 'POSIX', 'ucs_basic', 'unicode', 'und-x-icu', 'pg_c_utf8')
               or collname = any ($2::name[])
               or c.oid in (select attcollation from pg_attribute join pgwake.enabled on relation = attrelid)
               or c.oid in (select attcollation from pgwake.named entry
                            join pg_attribute on attrelid = pgwake.object_of(entry) and not is_function)
               or c.oid in (select typcollation from pg_type where oid >= 16384))
        order by c.oid),
    'routines', array(
        select json_build_object(
            'oid', p.oid::bigint, 'schema', nspname, 'name', proname, 'version', p.xmin::text,
            'language', lanname, 'body', case when lanname in ('sql', 'plpgsql') then prosrc else '' end,
            'is_parsed', prosqlbody is not null,
            'inputs', coalesce(parameters.inputs, '[]'),
            'outputs', coalesce(parameters.outputs, json_build_array(json_build_object(
                'type_oid', prorettype::bigint, 'type_name', format_type(prorettype, null)))),
            'returns_set', proretset, 'is_strict', proisstrict, 'is_variadic', provariadic <> 0,
            'definer', case when prosecdef then pg_get_userbyid(proowner) end,
            'settings', coalesce(proconfig, '{}'),
            'executors', array(select rolname from roles
                               where has_function_privilege(roles.oid, p.oid, 'execute') order by 1))
        from pg_proc p join pg_namespace n on n.oid = pronamespace join pg_language l on l.oid = prolang
        cross join lateral (
            select json_agg(entry order by place) filter (where mode in ('i', 'b', 'v')) as inputs,
                   json_agg(entry order by place) filter (where mode in ('o', 'b', 't')) as outputs
            from (select place, coalesce(mode, 'i') as mode, json_build_object(
                      'name', nullif(name, ''), 'type_oid', type::bigint, 'type_name', format_type(type, null),
                      'default', pg_get_function_arg_default(p.oid, place::integer)) as entry
                  from unnest(coalesce(proallargtypes, proargtypes::oid[]), proargmodes, proargnames)
                      with ordinality u (type, mode, name, place)) described) parameters
        where proname = any ($2::name[]) and p.oid >= 16384 and prokind <> 'p' order by p.oid),
    'settings', array(
        select lower(name) from unnest($2::name[]::text[]) name
        where case when name ~ '^[[:alnum:]_]+[.]' then
            current_setting(name, true) <> ''
            or exists (select from pg_db_role_setting, unnest(setconfig) entry
                       where starts_with(lower(entry), lower(name) || '=')) end
        order by 1),
    'casts', array(
        select json_build_array(castsource::bigint, casttarget::bigint) from pg_cast
        where oid >= 16384 and castmethod = 'f'
          and castsource in (table plain_types) and casttarget in (table plain_types) order by oid),
    'operators', array(
        select json_build_array(oprname, oprleft::bigint, oprright::bigint) from pg_operator o
        where oid >= 16384 and oprleft in (table plain_types) and oprright in (table plain_types)
          and strpos(concat($3::text, $1::name[]::text, array(select proconfig::text from pg_proc where proname = any ($2::name[]))),
                     (select nspname from pg_namespace where oid = oprnamespace)) > 0 -- may be on a search path
          -- An extension's, such as intarray's, agree with Postgres's own wherever they give an answer.
          and not exists (select from pg_depend where classid = o.tableoid and objid = o.oid and deptype = 'e')
        order by oid),
    'extensions', (select coalesce(json_object_agg(extname, nspname), '{}')
                   from pg_extension join pg_namespace n on n.oid = extnamespace
                   where extname in ('citext', 'pg_trgm', 'unaccent')),
    'builtins', (
        select coalesce(json_object_agg(proname, entry), '{}')
        from (select proname, json_build_object(
                  'is_immutable', bool_and(provolatile = 'i' and prokind = 'f'), 'returns_set', bool_or(proretset))
              from pg_proc where proname = any ($2::name[]) and pronamespace = 'pg_catalog'::regnamespace
              group by proname) builtin (proname, entry))
)::text
