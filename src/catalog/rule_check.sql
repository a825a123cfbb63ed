-- Runs for each batch of the stream, so it reads only rows that decide who sees what, mostly by index.
-- $1: roles, with their groups. $2: tables' names. $3: their schemas. $4: tables with column grants.
-- $5: routines' names.
select pg_current_snapshot()::text, array(
  select xmin from pg_auth_members where member = any ($1::oid[])
  union all select xmin from pg_class where relname = any ($2::name[])
  union all select xmin from pg_namespace where nspname = any ($3::name[])
  union all select xmin from pg_attribute where attrelid = any ($4::oid[]) and attacl is not null
  union all select xmin from pg_proc where proname = any ($5::name[])
  union all select xmin from pg_policy
  union all select xmin from pg_enum
  union all select xmin from pg_database where datname = current_database()
)::text || array(
  select row(rolsuper, rolinherit, rolbypassrls) from pg_roles where oid = any ($1::oid[])
)::text
