-- $1: roles. The catalog rows that give each its access, as `RuleRow` describes them. Whatever this
-- reads, checksum.sql and rule_check.sql must cover.
with recursive holder (name, oid) as (
  select rolname, oid from pg_roles where rolname = any ($1::name[])
  union
  select name, roleid from holder join pg_auth_members on member = holder.oid
), roles as (select name, array_agg(oid order by oid) as groups from holder group by name)
select coalesce(json_object_agg(name, json_build_object(
  'groups', groups::bigint[],
  'own', array(
    select json_build_object('content', hashtextextended(content, 0), 'writer', writer::text::bigint)
    from (
      select (to_jsonb(m) - 'oid' - 'grantor')::text, xmin from pg_auth_members m where member = any (groups)
      union all
      -- pg_roles has no xmin.
      select concat(oid, rolsuper, rolinherit, rolbypassrls), '0' from pg_roles where oid = any (groups)
      union all
      select 'database', '0' from pg_database where datname = current_database() and datdba = any (groups)
    ) found (content, writer) order by content, writer::text),
  'tables', (
    select coalesce(json_object_agg(c.oid, array(
      select json_build_object(
        'content', hashtextextended(content, 0), 'writer', writer::text::bigint,
        'shape', hashtextextended(shape, 0), 'has_newer_parts', has_newer_parts)
      from (
        select row(array(select item::text from unnest(c.relacl) item order by 1), c.relowner, c.relrowsecurity,
                   c.relforcerowsecurity, c.relchecks, c.reloptions, c.relreplident, c.relhassubclass)::text,
               c.xmin,
               row(c.relname, c.relnamespace, c.relnatts, c.relfilenode, c.reltoastrelid, c.relhastriggers,
                   c.relhasrules)::text,
               (select min(age(writer)) <= age(c.xmin) from (
                  select xmin from pg_attribute where attrelid = c.oid
                  union all select xmin from pg_type where oid = c.reltype
                  union all select xmin from pg_trigger where tgrelid = c.oid
                  union all select xmin from pg_rewrite where ev_class = c.oid
                  union all select index.xmin from pg_index join pg_class index on index.oid = indexrelid
                            where indrelid = c.oid) part (writer))
        union all
        select row(array(select item::text from unnest(n.nspacl) item order by 1), n.nspowner, n.nspname)::text,
               n.xmin, '', false
        union all
        select row(array(select item::text from unnest(attacl) item order by 1), attname, atttypid, atttypmod,
                   attnotnull, atthasdef)::text, xmin, '', false
        from pg_attribute
        where attrelid = c.oid and attacl is not null and not has_table_privilege(name, c.oid, 'select')
        union all
        -- Such a row goes with a role's last privilege, and is written again with its next.
        select row(classid, objsubid, refobjid)::text, d.xmin, '', false
        from (values (c.tableoid, c.oid), (n.tableoid, n.oid)) object (class, oid)
        join pg_shdepend d on (classid, objid) = (class, object.oid)
        where dbid = (select oid from pg_database where datname = current_database())
          and deptype = 'a' and refobjid = any (groups)
      ) found (content, writer, shape, has_newer_parts) order by content)), '{}')
    from pgwake.enabled join pg_class c on c.oid = relation join pg_namespace n on n.oid = relnamespace)
)), '{}')::text
from roles
