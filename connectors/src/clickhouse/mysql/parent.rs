//! Notes the rows of a table, copied or not, whose changes have cascaded unlogged. No I/O.

use crate::clickhouse::model::{Action, Cell, Shape};
use crate::clickhouse::repair::{Repairs, keys};
use crate::mysql::layout;
use crate::mysql::statement::{Named, Scope};
use anyhow::Result;
use mysql_async::binlog::events::TableMapEvent;
use std::rc::Rc;

#[derive(Clone)]
pub struct Parent {
    /// Places in `Repairs::cascades`.
    cascades: Vec<usize>,
    shape: Rc<Shape>,
}

/// It goes by the text, and a mistake costs a dump.
pub fn may_add_cascade(sql: &str) -> bool {
    let words = Vec::from_iter(sql.split_whitespace().map(str::to_uppercase)).join(" ");
    ["DELETE CASCADE", "UPDATE CASCADE", "DELETE SET NULL", "UPDATE SET NULL"]
        .iter()
        .any(|rule| words.contains(rule))
}

/// For a statement that was logged in the place of its rows.
pub fn note_statement(sql: &str, repairs: &mut Repairs) {
    let sql = sql.to_lowercase();
    if !["delete", "update", "replace"].iter().any(|verb| sql.contains(verb)) {
        return;
    }
    for place in 0..repairs.cascades.len() {
        let table = repairs.cascades[place].parent.rsplit('.').next().unwrap_or_default();
        if sql.contains(&table.to_lowercase()) {
            repairs.note(place, None);
        }
    }
}

impl Parent {
    pub fn of(map: &TableMapEvent<'_>, scope: &Scope, repairs: &Repairs) -> Result<Option<Parent>> {
        let name = scope.qualified(&map.database_name(), &map.table_name());
        let is_of_it = |place: &usize| scope.is_same(&repairs.cascades[*place].parent, &name);
        let cascades = Vec::from_iter((0..repairs.cascades.len()).filter(is_of_it));
        if cascades.is_empty() {
            return Ok(None);
        }
        let unnamed =
            vec![Named { name: String::new(), labels: None }; map.columns_count() as usize];
        Ok(Some(Parent {
            cascades,
            shape: layout::shape(&name, map, Some(&unnamed), &scope.charsets)?,
        }))
    }

    /// `rows` are the one before the change and the one after it, or `None` if the event has only parts of them.
    pub fn note(&self, action: Action, rows: Option<&[Vec<Cell<'_>>; 2]>, repairs: &mut Repairs) {
        for &place in &self.cascades {
            let cascade = &repairs.cascades[place];
            if cascade.is_on_delete != (action == Action::Delete) {
                continue;
            }
            let places = &cascade.places;
            let has_key =
                !places.is_empty() && places.iter().all(|at| *at < self.shape.columns.len());
            let Some([prior, post]) = rows.filter(|_| has_key) else {
                repairs.note(place, None);
                continue;
            };
            if cascade.is_run_by(prior, (action == Action::Update).then_some(post), &None) {
                let part = |at: &usize| keys::part(&self.shape.columns[*at].1(prior[*at]?).ok()?);
                repairs.note(place, places.iter().map(part).collect());
            }
        }
    }
}
