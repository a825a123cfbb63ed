//! Works out what a change's cascades do, which InnoDB leaves out of the binlog.
//!
//! That takes the child rows as they were just before the change. A write of ours reads them before it
//! runs. For anyone else's, they come from [an older snapshot](super::snapshots).

use super::catalog::Catalog;
use super::column::{Column, Form};
use super::database::BRIEFLY;
use super::entry::Change;
use super::overlay::Overlay;
use super::table::{Row, Table, bytes_of};
use crate::mysql::cascade::{Cascade, Outcome};
use crate::mysql::connection::Connection;
use crate::values::Kind;
use anyhow::{Context, Result, ensure};
use pgwake_serving::digest::short_digest_of;
use serde::{Deserialize, Serialize};

/// What the search may take for one transaction, in bytes of rows. A query counts as bytes too.
const BUDGET: usize = 8 << 20;
const QUERY_COST: usize = 800;

/// A change, and the changes that it has caused. The ledger carries it through the binlog, so it is a
/// stored format.
#[derive(Serialize, Deserialize)]
pub struct Cascaded {
    /// Of the tables that it may reach.
    definitions: u64,
    cause: Change,
    pub changes: Vec<Change>,
}

pub struct Search<'a> {
    pub catalog: &'a Catalog,
    pub connection: &'a mut Connection,
    pub overlay: &'a mut Overlay,
    /// What follows each query.
    pub ending: &'a str,
    /// Of the transaction's budget.
    pub spent: &'a mut usize,
}

pub fn run_by<'a>(catalog: &'a Catalog, change: &'a Change) -> impl Iterator<Item = &'a Cascade> {
    let null = String::from("null");
    catalog.cascades_from(&change.table).filter(move |cascade| {
        change
            .prior
            .as_ref()
            .is_some_and(|prior| cascade.is_run_by(prior, change.post.as_deref(), &null))
    })
}

fn definitions_below(catalog: &Catalog, table: &str) -> u64 {
    let fingerprint = |name: &String| catalog.table(name).map(|table| table.fingerprint);
    short_digest_of(&Vec::from_iter(catalog.below(table).into_iter().map(fingerprint)))
}

impl Cascaded {
    pub fn is_of(&self, change: &Change, catalog: &Catalog) -> bool {
        let keys = |change: &Change| {
            let places = catalog.cascades_from(&change.table).flat_map(|cascade| &cascade.places);
            let value = |row: &Option<Row>, place: usize| row.as_ref()?.get(place).cloned();
            Vec::from_iter(
                places.map(|place| [value(&change.prior, *place), value(&change.post, *place)]),
            )
        };
        self.cause.table == change.table
            && self.definitions == definitions_below(catalog, &change.table)
            && keys(&self.cause) == keys(change)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Cascaded>()
            + self.changes.iter().chain([&self.cause]).map(Change::bytes).sum::<usize>()
    }
}

impl Search<'_> {
    /// Fails where the result would not be certain.
    pub async fn run(mut self, cause: &Change) -> Result<Cascaded> {
        let (catalog, mut changes, mut due) = (self.catalog, Vec::new(), vec![cause.clone()]);
        self.overlay.apply(catalog, cause);
        while let Some(parent) = due.pop() {
            for cascade in run_by(catalog, &parent) {
                let (child, places) =
                    child_of(catalog, cascade).context("its foreign key is too unusual")?;
                let values = |row: &Option<Row>| {
                    let value = |place: &usize| {
                        row.as_ref().map_or("null".into(), |row| row[*place].clone())
                    };
                    Vec::from_iter(cascade.places.iter().map(value))
                };
                let new =
                    values(if cascade.outcome == Outcome::Updated { &parent.post } else { &None });
                for prior in self.children(child, &places, &values(&parent.prior)).await? {
                    let post = (cascade.outcome != Outcome::Deleted).then(|| {
                        let mut post = prior.to_vec();
                        places
                            .iter()
                            .zip(&new)
                            .for_each(|(place, value)| post[*place].clone_from(value));
                        post.into()
                    });
                    let change = Change { table: child.name.clone(), prior: Some(prior), post };
                    spend(self.spent, change.bytes())?;
                    self.overlay.apply(catalog, &change);
                    due.push(change.clone());
                    changes.push(change);
                }
            }
        }
        Ok(Cascaded {
            definitions: definitions_below(catalog, &cause.table),
            cause: cause.clone(),
            changes,
        })
    }

    async fn children(
        &mut self,
        child: &Table,
        places: &[usize],
        key: &[String],
    ) -> Result<Vec<Row>> {
        spend(self.spent, QUERY_COST)?;
        let condition = child.matching(places, key)?;
        let sql = child.select_all(
            BRIEFLY,
            &format!("{condition} LIMIT {} {}", BUDGET / QUERY_COST, self.ending),
        );
        let (mut rows, mut count, mut bytes) = (Vec::new(), 0, *self.spent);
        self.connection
            .each_row(&sql, async |cells| {
                let row = child.row(cells, &child.readings)?;
                spend(&mut bytes, bytes_of(&row))?;
                rows.extend((!self.overlay.has(child, &row)).then_some(row));
                count += 1;
                Ok(())
            })
            .await?;
        ensure!(count < BUDGET / QUERY_COST, "it has too many rows");
        rows.extend(self.overlay.rows_with(self.connection, child, places, key).await?);
        Ok(rows)
    }
}

fn spend(spent: &mut usize, cost: usize) -> Result<()> {
    *spent += cost;
    ensure!(*spent <= BUDGET, "it has too many rows");
    Ok(())
}

/// With the places of its foreign key. `None` where InnoDB would do more than copy values.
fn child_of<'a>(catalog: &'a Catalog, cascade: &Cascade) -> Option<(&'a Table, Vec<usize>)> {
    let (parent, child) = (catalog.table(&cascade.parent)?, catalog.table(&cascade.child)?);
    let places: Vec<usize> =
        cascade.columns.iter().map(|name| child.place(name)).collect::<Option<_>>()?;
    let is_alike = |(own, other): (&usize, &usize)| {
        let (own, other) = (&child.columns[*own], &parent.columns[*other]);
        // An enum refers by its number, and a fixed width brings its padding along.
        let is_text = own.form == Form::Text && own.source.named.labels.is_none();
        own.source.definition == other.source.definition
            || matches!(own.source.kind, Kind::Integer { .. })
            || (is_text && own.source.data_type == other.source.data_type)
            || (is_text && cascade.outcome != Outcome::Updated)
    };
    let generates =
        cascade.outcome != Outcome::Deleted && child.columns.iter().any(Column::is_generated);
    // Which of two keys on one column runs first would then matter.
    let is_rival = |other: &Cascade| {
        other.child == cascade.child
            && (&other.parent, &other.columns) != (&cascade.parent, &cascade.columns)
            && other.changes_any(&cascade.columns)
    };
    let has_rival =
        cascade.outcome == Outcome::SetNull && catalog.cascades.all.iter().any(is_rival);
    (places.iter().zip(&cascade.places).all(is_alike) && !generates && !has_rival)
        .then_some((child, places))
}
