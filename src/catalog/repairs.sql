-- The repairs that tables.sql cannot list, since their tables need not be enabled. Whatever this reads,
-- checksum.sql must cover.
select coalesce(json_agg(json_build_object('sql', statement, 'locks', locks::bigint, 'report', report)), '[]')::text
from (
    select * from pgwake.retreats()
    union all
    select 'select pgwake.renumber_entries()', null, null
    where exists (select from pgwake.enabled where relation <> coalesce(pgwake.marked(mark), 0))
) repair
