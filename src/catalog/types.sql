-- $1: type OIDs. Describes them and every type that they are built from.
with recursive used (oid) as (
    select unnest($1::oid[])
    union
    select part.oid
    from used join pg_type t on t.oid = used.oid
    cross join lateral (
        select t.typbasetype
        union all select t.typelem
        union all select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0
        union all select rngsubtype from pg_range where t.oid in (rngtypid, rngmultitypid)
    ) part (oid)
    where part.oid <> 0
)
select coalesce(json_object_agg(t.oid, json_build_object(
    'base', nullif(t.typbasetype, 0)::bigint,
    'base_name', format_type(nullif(t.typbasetype, 0), t.typtypmod),
    'element', case when t.typoutput = 'array_out'::regproc then t.typelem::bigint end,
    'is_composite', t.typtype = 'c',
    'delimiter', ascii(t.typdelim::text),
    'members', array(
        select atttypid::bigint from pg_attribute where attrelid = t.typrelid and attnum > 0 order by attnum
    ) || array(select rngsubtype::bigint from pg_range where t.oid in (rngtypid, rngmultitypid)),
    'labels', (select md5(string_agg(concat_ws(':', e.oid, e.xmin, enumlabel), ' ' order by e.oid))
               from pg_enum e where enumtypid = t.oid)
) order by t.oid), '{}')::text
from used join pg_type t on t.oid = used.oid
