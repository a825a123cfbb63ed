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
