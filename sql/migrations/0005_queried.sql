alter table pgwake.enabled
    -- Of a table without a primary key.
    add key name[],
    -- It could not be streamed when it was enabled.
    add is_queried boolean not null default false;

-- What no publication can have: views, functions, and unlogged or foreign tables. They go by name, since
-- none but a table takes a mark, and since migrations drop a view in order to change it.
create table pgwake.named (
    schema name,
    name name,
    is_function boolean,
    argument_types text[],
    key name[],
    primary key (schema, name, is_function)
);

drop function if exists pgwake.enable(regclass, boolean, boolean);
drop function if exists pgwake.obstacle(regclass);
