//! The labels of enums and sets that MySQL's catalog cannot tell.
//!
//! The catalog is in utf8mb3, and has `?` for any character outside the basic plane. So a label with a
//! `?` counts as unknown until a row shows it.

use super::connection::{Connection, quoted};
use super::statement::Named;
use anyhow::Result;

/// Those with characters outside the basic plane.
pub const WIDE_CHARSETS: [&str; 6] = ["utf8mb4", "utf16", "utf16le", "utf32", "gb18030", "binary"];

impl Named {
    pub fn doubt_labels(&mut self) {
        for label in self.labels.iter_mut().flatten() {
            label.take_if(|label| label.contains('?'));
        }
    }

    pub fn has_unknown_labels(&self) -> bool {
        self.labels.iter().flatten().any(Option::is_none)
    }
}

/// Of the labels that a value has. A set has a bit for each, and an enum counts from 1.
pub fn places(is_set: bool, number: u64) -> Vec<usize> {
    match is_set {
        true => (0..64).filter(|place| number >> place & 1 == 1).collect(),
        false => Vec::from_iter((number as usize).checked_sub(1)),
    }
}

/// Learns those that the table's rows have today.
pub async fn read(
    connection: &mut Connection,
    table: &str,
    column: &mut Named,
    is_set: bool,
) -> Result<()> {
    let name = quoted(&column.name);
    let sql = format!(
        "SELECT DISTINCT CAST({name} AS UNSIGNED), CAST(CONVERT({name} USING utf8mb4) AS BINARY) FROM {} WHERE {name} IS NOT NULL",
        quoted(table)
    );
    for (number, text) in connection.rows::<(u64, Option<String>)>(&sql).await? {
        let texts = text.iter().flat_map(|text| text.split(|letter| is_set && letter == ','));
        let (places, texts) = (places(is_set, number), Vec::from_iter(texts));
        // An empty label in a set leaves out its comma.
        if places.len() != texts.len() {
            continue;
        }
        for (place, text) in places.into_iter().zip(texts) {
            if let Some(label) = column.labels.as_mut().and_then(|labels| labels.get_mut(place)) {
                label.get_or_insert_with(|| text.into());
            }
        }
    }
    Ok(())
}
