-- $1 and $2: relations and functions. $3 and $4: more of those, by name. $5: policies, besides all those of
-- the relations. $6: relations whose own policies do not count. Gives each object once or more: its kind, OID
-- and version, a tree and a body that it has, the relations that stand in for it, and whether it can change
-- its answer unseen.
with relations as (
    select oid, xmin, relkind, relrowsecurity, relispartition from pg_class
    where oid = any ($1::oid[] || $6::oid[]) or (relname = any ($3::name[]) and relpersistence <> 't' and relkind in ('r', 'p', 'v', 'm', 'f')))
select case when relkind = 'v' then 'view' when relispartition then 'partition' else 'table' end, oid,
       -- A column's grant is not in the relation's own row.
       concat(xmin, array(select a.xmin::text from pg_attribute a where attrelid = c.oid and attnum > 0 order by attnum)),
       (select ev_action::text from pg_rewrite where ev_class = c.oid and rulename = '_RETURN' and relkind = 'v'),
       null::text,
       array(select inhparent from pg_inherits where inhrelid = c.oid and relispartition
             union all
             select inhrelid from pg_inherits join pg_class heir on heir.oid = inhrelid
             where inhparent = c.oid and not heir.relispartition and relpersistence <> 't'),
       false
from relations c
union all
select 'policy', oid, xmin::text, polqual::text, null, '{}', false from pg_policy
where oid = any ($5::oid[])
   or (polcmd in ('r', '*') and polrelid in (select oid from relations where relrowsecurity and oid <> all ($6::oid[])))
union all
select 'function', p.oid, p.xmin::text,
       case when p.oid >= 16384 then concat(prosqlbody::text, ' ', proargdefaults::text, ' ', (
           select format(':funcid %s :funcid %s', aggtransfn::oid, aggfinalfn::oid) from pg_aggregate where aggfnoid = p.oid)) end,
       case when p.oid >= 16384 and lanname in ('sql', 'plpgsql') then prosrc end,
       '{}',
       case when p.oid >= 16384 then lanname not in ('sql', 'plpgsql') and (provolatile <> 'i' or lanname not in ('c', 'internal'))
            else provolatile = 'v' or (provolatile = 's' and proname !~ '^pg_(typeof|column_size|input_)' and proname ~
                 '^(pg_|has_|txid_|to_reg|age$|now$|(statement|transaction)_timestamp$|row_security)|_to_xml|_description$') end
from pg_proc p join pg_language l on l.oid = prolang
where p.oid = any ($2::oid[]) or proname = any ($4::name[])
order by 1, 2
