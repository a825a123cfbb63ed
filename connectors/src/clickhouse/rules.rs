//! What the flags say of each column, and whether that can be done. No I/O.

use super::destination::{Listing, Target, TargetColumn};
use super::mask::{Masks, Treatment};
use super::model::{Column, Kind, Table};
use super::patterns::Patterns;
use super::types::Type;
use anyhow::{Context, Result, ensure};

pub struct Rules {
    pub masks: Masks,
    pub ignored: Patterns,
    pub lossy: Patterns,
}

pub fn path(table: &str, column: &str) -> String {
    format!("{table}.{column}")
}

impl Rules {
    pub fn treatment(
        &self,
        table: &str,
        name: &str,
        source: Option<&Column>,
        target: Option<&Type>,
    ) -> Treatment {
        let is_json = source.is_some_and(|column| *column.kind.element() == Kind::Json);
        self.masks.treatment(path(table, name), is_json, target.is_some_and(Type::is_uint64))
    }

    /// Whether a hash takes the place of the column's values.
    pub fn hashes(&self, treatment: &Treatment, kind: &Kind) -> bool {
        let is_text = matches!(kind.element(), Kind::Text | Kind::Uuid | Kind::Bytes | Kind::Json);
        treatment.is_masked
            && self.masks.hash.as_ref().is_some_and(|hash| is_text || hash.takes_any_type())
    }

    pub fn check_patterns(&self, sources: &[Table], listing: &Listing) -> Result<()> {
        let (mut columns, mut documents) = (Vec::new(), Vec::new());
        for Table { name, columns: all, .. } in sources {
            columns.extend(all.iter().map(|column| path(name, &column.name)));
            let has_paths = |column: &&Column| matches!(column.kind, Kind::Json | Kind::List(_));
            documents.extend(all.iter().filter(has_paths).map(|column| path(name, &column.name)));
        }
        columns.extend(listing.iter().map(|(table, _, column, ..)| path(table, column)));
        let Masks { masked, excepted, yaml, .. } = &self.masks;
        documents.extend(columns.iter().filter(|column| yaml.matches(column)).cloned());
        [yaml, &self.ignored, &self.lossy]
            .iter()
            .try_for_each(|patterns| patterns.require_matches(&columns, &[]))?;
        [masked, excepted]
            .iter()
            .try_for_each(|patterns| patterns.require_matches(&columns, &documents))
    }

    /// Returns warnings.
    pub fn check_columns(&self, source: &Table, target: &Target) -> Result<Vec<String>> {
        let (mut warnings, mut shared) = (Vec::new(), 0);
        for column in &source.columns {
            let Some(own) = target.columns.iter().find(|own| own.name == column.name) else {
                continue;
            };
            let (parsed, type_name) = (supported(&target.name, own)?, &own.type_name);
            let treatment = self.treatment(&source.name, &column.name, Some(column), Some(parsed));
            let (path, is_hashed) = (&treatment.path, self.hashes(&treatment, &column.kind));
            ensure!(
                !is_hashed
                    || parsed.is_uint64()
                    || matches!(parsed.innermost(), Type::String | Type::Json),
                "column \"{path}\" is masked, and {type_name} cannot hold a hash; make it String or UInt64, or name it in --unmask"
            );
            let has_fractions = matches!(column.kind, Kind::Decimal(Some((_, 1..))));
            ensure!(
                is_hashed
                    || !has_fractions
                    || !matches!(parsed.innermost(), Type::Integer { .. })
                    || self.lossy.matches(path),
                "column \"{path}\" is a decimal, which {type_name} cannot hold; make it a Decimal, or name it in --lossy to store it without its point"
            );
            if !is_hashed && self.masks.masked.matches(path) && !self.masks.excepted.matches(path) {
                warnings.push(format!(
                    "column \"{path}\" is not masked, since --cityhash masks only text and bytes"
                ));
            }
            shared += 1;
        }
        ensure!(
            shared > 0,
            "ClickHouse's table \"{}\" has none of the source's columns; names are case-sensitive",
            target.name
        );
        warnings
            .extend(unfed(target, |name| source.columns.iter().any(|column| column.name == name)));
        Ok(warnings)
    }
}

/// A warning for each column that gets neither a value nor a default of its own.
pub fn unfed(target: &Target, is_fed: impl Fn(&str) -> bool) -> impl Iterator<Item = String> {
    target.columns.iter().filter(move |column| !column.has_default && !is_fed(&column.name)).map(|column| {
        format!(
            "the source has no column \"{}\", so it stays empty. If it was renamed, add the new name in ClickHouse and run once with --rewind; if not, give it a DEFAULT",
            path(&target.name, &column.name)
        )
    })
}

pub fn supported<'a>(table: &str, column: &'a TargetColumn) -> Result<&'a Type> {
    let TargetColumn { name, type_name, parsed, .. } = column;
    parsed.as_ref().with_context(|| {
        format!("column \"{table}.{name}\" is {type_name} in ClickHouse, which cannot be written; String holds any value")
    })
}
