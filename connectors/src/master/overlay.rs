//! The changes to child tables that a snapshot may lack, by key and by foreign key.

use super::catalog::Catalog;
use super::entry::Change;
use super::literal::Literal;
use super::table::{Row, Table, bytes_of};
use crate::mysql::connection::Connection;
use anyhow::Result;
use std::collections::{BTreeSet, HashMap};

const ROWS_A_QUERY: usize = 500;

/// JSON, as in a row.
type Values = Vec<String>;

#[derive(Default)]
pub struct Overlay {
    tables: HashMap<String, Changed>,
    pub bytes: usize,
}

#[derive(Default)]
struct Changed {
    /// By their keys. `None` for one that is gone.
    rows: HashMap<Values, Option<Row>>,
    /// By the places of a foreign key. Each is made when it is first needed.
    indexes: HashMap<Vec<usize>, Index>,
}

struct Index {
    /// The keys of rows that have had these sort keys. They may have others now.
    keys: HashMap<Values, BTreeSet<Values>>,
    /// Those of the rows that have changed since the last look-up.
    due: BTreeSet<Values>,
}

impl Overlay {
    /// A change that it has already, or that the snapshot has, does no harm.
    pub fn apply(&mut self, catalog: &Catalog, change: &Change) {
        let is_child = catalog.cascades.all.iter().any(|cascade| cascade.child == change.table);
        let Some(table) = catalog.table(&change.table).filter(|_| is_child) else { return };
        let Changed { rows, indexes } = self.tables.entry(change.table.clone()).or_default();
        let gone = change.prior.iter().map(|prior| (table.key_of(prior), None));
        for (key, row) in
            gone.chain(change.post.iter().map(|post| (table.key_of(post), Some(post.clone()))))
        {
            let bytes = |row: &Option<Row>| bytes_of(&key) + row.as_deref().map_or(0, bytes_of);
            self.bytes += bytes(&row);
            for index in indexes.values_mut() {
                index.due.insert(key.clone());
            }
            self.bytes -= rows.insert(key.clone(), row).as_ref().map_or(0, bytes);
        }
    }

    /// Whether it has replaced or removed this row of the snapshot.
    pub fn has(&self, table: &Table, row: &Row) -> bool {
        self.tables
            .get(&table.name)
            .is_some_and(|changed| changed.rows.contains_key(&table.key_of(row)))
    }

    /// Those of its rows that have these values in these places, under their collations.
    pub async fn rows_with(
        &mut self,
        connection: &mut Connection,
        table: &Table,
        places: &[usize],
        values: &[String],
    ) -> Result<Vec<Row>> {
        let Some(Changed { rows, indexes }) = self.tables.get_mut(&table.name) else {
            return Ok(Vec::new());
        };
        let part = |row: &Row| Vec::from_iter(places.iter().map(|place| row[*place].clone()));
        let Index { keys, due } = indexes
            .entry(places.into())
            .or_insert_with(|| Index { keys: HashMap::new(), due: rows.keys().cloned().collect() });
        let due = Vec::from_iter(
            std::mem::take(due)
                .into_iter()
                .filter_map(|key| Some((part(rows[&key].as_ref()?), key))),
        );
        for some in due.chunks(ROWS_A_QUERY) {
            let sorted =
                sort_keys(connection, table, places, some.iter().map(|(values, _)| &values[..]))
                    .await?;
            for (sort_key, (_, key)) in sorted.into_iter().zip(some) {
                keys.entry(sort_key).or_default().insert(key.clone());
            }
        }
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let sort_key = sort_keys(connection, table, places, [values].into_iter()).await?.remove(0);
        let (mut found, mut answers) = (Vec::new(), HashMap::from([(values.to_vec(), true)]));
        for row in keys.get(&sort_key).into_iter().flatten().filter_map(|key| rows[key].as_ref()) {
            let is_equal = match answers.get(&part(row)) {
                Some(answer) => *answer,
                None => are_equal(connection, table, places, [values, &part(row)]).await?,
            };
            answers.insert(part(row), is_equal);
            found.extend(is_equal.then(|| row.clone()));
        }
        Ok(found)
    }
}

/// As SQL. `None` for a column in which only the same values are equal.
fn collated(table: &Table, place: usize, json: &str) -> Option<String> {
    let source = &table.columns[place].source;
    let (charset, collation) = source.charset.as_ref().zip(source.collation.as_ref())?;
    let text = serde_json::from_str(json).map_or(Literal::Null, Literal::Text);
    Some(format!("CONVERT({text} USING {charset}) COLLATE {collation}"))
}

/// Values that are equal get the same. So do those that differ only in spaces at their end.
async fn sort_keys(
    connection: &mut Connection,
    table: &Table,
    places: &[usize],
    all: impl Iterator<Item = &[String]>,
) -> Result<Vec<Values>> {
    let (mut all, mut texts, mut terms) =
        (Vec::from_iter(all.map(<[String]>::to_vec)), Vec::new(), Vec::new());
    for (value, place) in all.iter_mut().flat_map(|values| values.iter_mut().zip(places)) {
        if let Some((text, space)) =
            collated(table, *place, value).zip(collated(table, *place, r#"" ""#))
        {
            terms.push(format!(
                "ifnull(hex(TRIM(TRAILING weight_string({space}) FROM weight_string({text}))), '')"
            ));
            texts.push(value);
        }
    }
    if !terms.is_empty() {
        let weights =
            connection.value(&format!("SELECT concat_ws(',', {})", terms.join(", "))).await?;
        texts.into_iter().zip(weights.split(',')).for_each(|(text, weight)| *text = weight.into());
    }
    Ok(all)
}

async fn are_equal(
    connection: &mut Connection,
    table: &Table,
    places: &[usize],
    [one, other]: [&[String]; 2],
) -> Result<bool> {
    let term =
        |(place, (one, other)): (&usize, (&String, &String))| match collated(table, *place, one)
            .zip(collated(table, *place, other))
        {
            Some((one, other)) => format!("{one} = {other}"),
            None => (one == other).to_string(),
        };
    let terms = Vec::from_iter(places.iter().zip(one.iter().zip(other)).map(term));
    Ok(connection.value(&format!("SELECT IF({}, 1, 0)", terms.join(" AND "))).await? == "1")
}
