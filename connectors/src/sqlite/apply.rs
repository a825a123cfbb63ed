//! Writes the server's rows and changes into one table. Those at keys marked dirty are held aside.

use super::decimal;
use super::dirty_rows::{DirtyRows, Edit};
use super::guard::{delete, require_obeyed};
use super::sql::{Names, equal, list, numbered};
use super::table::Table;
use super::value::Row;
use crate::fields::Fields;
use anyhow::Result;
use pgwake_protocol::ChangeKind;
use rusqlite::{CachedStatement, Connection, params_from_iter};

pub struct Applier<'a> {
    db: &'a Connection,
    table: &'a Table,
    dirty_rows: Option<DirtyRows<'a>>,
    /// For the table, and for what is held aside.
    upserts: [CachedStatement<'a>; 2],
    /// Likewise, what follows `FROM` to find a key's row.
    at_key: [String; 2],
    finds_row: CachedStatement<'a>,
    wide: Vec<usize>,
    /// During a reload over earlier rows, it notes the keys that came.
    notes_key: Option<CachedStatement<'a>>,
}

impl<'a> Applier<'a> {
    pub fn new(db: &'a Connection, table: &'a Table) -> Result<Applier<'a>> {
        let (Names { rows, held, .. }, dirty_rows) =
            (Names::of(&table.name), DirtyRows::of(db, table));
        Ok(Applier {
            db,
            table,
            dirty_rows: (!dirty_rows.is_empty()?).then_some(dirty_rows),
            upserts: [db.prepare_cached(&table.upsert())?, db.prepare_cached(&table.holding())?],
            at_key: [&rows, &held].map(|from| format!("{from} WHERE {}", table.key_is("", "?"))),
            finds_row: db.prepare_cached(&table.finding())?,
            wide: table.wide().collect(),
            notes_key: None,
        })
    }

    fn is_dirty(&self, key: &Row) -> Result<bool> {
        Ok(self
            .dirty_rows
            .as_ref()
            .map(|dirty_rows| dirty_rows.find(key))
            .transpose()?
            .flatten()
            .is_some())
    }

    pub fn put(&mut self, row: &Fields<'_>) -> Result<()> {
        let mut is_dirty = false;
        if self.dirty_rows.is_some() || self.notes_key.is_some() {
            let key = self.table.decode_key(row)?;
            is_dirty = self.is_dirty(&key)?;
            self.notes_key
                .as_mut()
                .map(|statement| statement.execute(params_from_iter(&key)))
                .transpose()?;
        }
        let table = self.table;
        let bind = |statement: &mut CachedStatement<'_>| {
            (0..table.columns.len()).try_for_each(|place| {
                anyhow::Ok(statement.raw_bind_parameter(place + 1, table.decode(row, place)?)?)
            })
        };
        let upsert = &mut self.upserts[usize::from(is_dirty)];
        bind(upsert)?;
        if !is_dirty {
            for (parameter, place) in (table.columns.len() + 1..).zip(&self.wide) {
                let number = table.decode(row, *place)?.text().and_then(decimal::nearest);
                upsert.raw_bind_parameter(parameter, number)?;
            }
        }
        if upsert.raw_execute()? == 0 && !is_dirty {
            bind(&mut self.finds_row)?;
            require_obeyed(table, self.finds_row.raw_query().next()?.is_some())?;
        }
        Ok(())
    }

    pub fn remove(&mut self, row: &Fields<'_>) -> Result<()> {
        let key = self.table.decode_key(row)?;
        let is_dirty = self.is_dirty(&key)?;
        delete(self.db, self.table, &self.at_key[usize::from(is_dirty)], params_from_iter(&key))
    }

    /// If one of this file's writes made it, `own` is that write's place in `pgwake_accepted`.
    pub fn change(
        &mut self,
        kind: ChangeKind,
        prior: Option<&Fields<'_>>,
        post: Option<&Fields<'_>>,
        own: Option<i64>,
    ) -> Result<()> {
        if kind == ChangeKind::Truncate {
            return self.remove_all_but(None);
        }
        if let Some(prior) = prior {
            if let Some(write) = own {
                self.follow(prior, post, write)?;
            }
            if post.map(|post| self.table.decode_key(post)).transpose()?
                != Some(self.table.decode_key(prior)?)
            {
                self.remove(prior)?;
            }
        }
        post.map_or(Ok(()), |post| self.put(post))
    }

    /// What our own write's cascades and triggers did to a row is no conflict with our next edit of it.
    fn follow(&self, prior: &Fields<'_>, post: Option<&Fields<'_>>, write: i64) -> Result<()> {
        let (table, Some(dirty_rows)) = (self.table, &self.dirty_rows) else { return Ok(()) };
        let (prior, post) =
            (table.decode_row(prior)?, post.map(|post| table.decode_row(post)).transpose()?);
        let Some(anchor) = dirty_rows.find(&table.key_of(&prior))? else { return Ok(()) };
        let Edit { base, local, .. } = dirty_rows.edit(anchor)?;
        // The base may be from this very write, or from a later one.
        let is_due = |base: &Row| match table.has_versions() {
            true => Ok(table.version_of(base) == table.version_of(&prior)),
            false => {
                let mut later = self
                    .db
                    .prepare_cached("SELECT 1 FROM pgwake_accepted WHERE id = ? AND rowid > ?")?;
                anyhow::Ok(!later.exists((table.row_name(&table.key_of(&prior))?, write))?)
            }
        };
        if !base.as_ref().map_or(Ok(false), is_due)? {
            return Ok(());
        }
        match (base, post) {
            (Some(mut base), Some(post)) => {
                // Without versions, the values that the next edit is checked by must follow too.
                let compared = table.compared(&base, local.as_ref()).into_iter();
                for place in
                    compared.filter(|place| !table.has_versions() && !table.key.contains(place))
                {
                    if prior[place] != post[place]
                        && table.columns[place].agrees(&base[place], &prior[place])
                    {
                        base[place] = post[place].clone();
                    }
                }
                dirty_rows.rebase(
                    anchor,
                    &table.key_of(&post),
                    &table.with_version(base, table.version_of(&post)),
                )
            }
            (Some(_), None) if local.is_none() => dirty_rows.set_base(anchor, None),
            _ => Ok(()),
        }
    }

    /// Rows that are the same afterwards are not touched, so a program's triggers see only changes.
    pub fn begin_reload(&mut self) -> Result<()> {
        let count = self.table.key.len();
        let typed = numbered("k", count)
            .zip(&self.table.key)
            .map(|(name, place)| format!("{name} {}", self.table.columns[*place].form.affinity()));
        let (keys, parameters) = (list(numbered("k", count)), list(numbered("?", count)));
        self.db.execute_batch(&format!(
            "CREATE TEMP TABLE pgwake_loaded ({}, PRIMARY KEY ({keys})) WITHOUT ROWID",
            list(typed)
        ))?;
        self.notes_key = Some(self.db.prepare_cached(&format!(
            "INSERT OR IGNORE INTO pgwake_loaded VALUES ({parameters})"
        ))?);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if self.notes_key.take().is_some() {
            self.remove_all_but(Some("pgwake_loaded"))?;
            self.db.execute_batch("DROP TABLE pgwake_loaded")?;
        }
        Ok(())
    }

    /// `spared` is a table of keys.
    pub fn remove_all_but(&self, spared: Option<&str>) -> Result<()> {
        let Names { rows, dirty_rows, held } = Names::of(&self.table.name);
        for (from, lists) in [(&rows, [Some(dirty_rows.as_str()), spared]), (&held, [None, spared])]
        {
            let is_listed =
                equal(numbered("c.k", self.table.key.len()), self.table.key_columns("r."));
            let conditions = lists
                .into_iter()
                .flatten()
                .map(|list| format!(" AND NOT EXISTS (SELECT 1 FROM {list} c WHERE {is_listed})"));
            let rows = format!("{from} AS r WHERE 1{}", String::from_iter(conditions));
            delete(self.db, self.table, &rows, ())?;
        }
        Ok(())
    }
}
