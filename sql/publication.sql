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
