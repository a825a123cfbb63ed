//! Regular expressions that pick columns, as `table.column`, and paths inside them.

use anyhow::{Context, Result, bail};
use regex::{Regex, RegexSet};

pub struct Patterns {
    flag: &'static str,
    all: RegexSet,
    /// For each pattern, its beginnings that end before a dot.
    beginnings: Vec<Vec<Regex>>,
}

impl Patterns {
    pub fn new(flag: &'static str, patterns: &[String]) -> Result<Patterns> {
        let patterns = Vec::from_iter(
            patterns.iter().map(|pattern| pattern.trim()).filter(|pattern| !pattern.is_empty()),
        );
        let beginnings = |pattern: &&str| {
            let texts =
                pattern.match_indices('.').map(|(dot, _)| pattern[..dot].trim_end_matches('\\'));
            texts
                .filter(|text| !text.is_empty())
                .filter_map(|text| Regex::new(&format!("(?:{text})$")).ok())
                .collect()
        };
        let all = RegexSet::new(&patterns).with_context(|| {
            format!(
                "{flag} takes regular expressions, with commas between them and \\x2c for a comma"
            )
        })?;
        Ok(Patterns { flag, all, beginnings: patterns.iter().map(beginnings).collect() })
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn texts(&self) -> &[String] {
        self.all.patterns()
    }

    pub fn matches(&self, path: &str) -> bool {
        self.all.is_match(path)
    }

    /// Whether one names this column, and goes on.
    pub fn reach_into(&self, column: &str) -> bool {
        self.beginnings.iter().flatten().any(|beginning| beginning.is_match(column))
    }

    /// A slip of the pen must not leave a column unmasked. `documents` are the columns that have paths.
    pub fn require_matches(&self, columns: &[String], documents: &[String]) -> Result<()> {
        let matched = Vec::from_iter(columns.iter().map(|column| self.all.matches(column)));
        for (place, (pattern, beginnings)) in
            self.all.patterns().iter().zip(&self.beginnings).enumerate()
        {
            let enters =
                |column: &String| beginnings.iter().any(|beginning| beginning.is_match(column));
            if !matched.iter().any(|matches| matches.matched(place))
                && !documents.iter().any(enters)
            {
                bail!(
                    "{} \"{pattern}\" matches no column. Write TABLE.COLUMN, in the same case, or TABLE.COLUMN.KEY for a column that is JSON or among --yaml-columns",
                    self.flag
                );
            }
        }
        Ok(())
    }
}
