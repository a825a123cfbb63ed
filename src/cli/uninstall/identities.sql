-- For each table that pgwake set to REPLICA IDENTITY FULL: the statement that undoes it, and a report.
select case when needed.by is null then format('alter table %s replica identity %s', relation, former.clause) end,
       case when needed.by is null then format('set %s back to REPLICA IDENTITY %s', relation, former.clause)
            else format('kept REPLICA IDENTITY FULL on %s, for the publication %s', relation, needed.by) end
from pgwake.former_identities
cross join pgwake.marked(mark) relation
cross join pgwake.former_identity(relation) former
-- Postgres refuses updates without a key, or with a filter beyond it. And a publication that came
-- later has only ever given its readers whole rows. But with one that omits columns, FULL lets no update through.
cross join lateral (
    select string_agg(quote_ident(name), ', ' order by name) as by from pgwake.other_publications(relation)
    where (not former.has_key or has_row_filter or name <> all (former.publications))
      and not exists (select from pgwake.other_publications(relation) where omits_columns)) needed
order by relation::text
