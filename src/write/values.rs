//! Some columns of a row, as text for Postgres. Packed, since one write can have a million.

use crate::catalog::Column;
use std::sync::Arc;

#[derive(Default)]
pub struct Values {
    texts: String,
    /// With the length of its text, unless it is NULL.
    columns: Vec<(Arc<Column>, Option<u32>)>,
}

impl Values {
    pub fn push(&mut self, column: &Arc<Column>, text: Option<&str>) {
        self.texts += text.unwrap_or_default();
        self.columns.push((column.clone(), text.map(|text| text.len() as u32)));
    }

    pub fn packed(mut self) -> Values {
        self.texts.shrink_to_fit();
        self.columns.shrink_to_fit();
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Column, Option<&str>)> {
        let mut rest = self.texts.as_str();
        self.columns.iter().map(move |(column, length)| {
            let (text, after) = rest.split_at(length.unwrap_or_default() as usize);
            rest = after;
            (&**column, length.and(Some(text)))
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|(column, _)| column.name == name)
    }

    /// Returns the other columns.
    pub fn retain(&mut self, keeps: impl Fn(&Column) -> bool) -> Vec<Arc<Column>> {
        let (all, mut others) = (std::mem::take(self), Vec::new());
        for ((column, _), (_, text)) in all.columns.iter().zip(all.iter()) {
            if keeps(column) {
                self.push(column, text);
            } else {
                others.push(column.clone());
            }
        }
        others
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.texts.len()
    }
}
