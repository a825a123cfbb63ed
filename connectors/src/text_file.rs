//! Files that users write.

use anyhow::{Context, Error, Result, anyhow, ensure};
use pgwake_serving::secrets::read_utf8;
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

fn read(path: &Path) -> Result<String> {
    read_utf8(path).with_context(|| format!("cannot read {}", path.display()))
}

/// A secret without the byte-order mark and the line end that editors add. Anything else around it would
/// silently make it another.
pub fn bare(text: &str) -> Result<&str> {
    let secret = text.trim_start_matches('\u{feff}').trim();
    let is_named = secret.split_once('=').is_some_and(|(name, _)| name.contains("PGWAKE_"));
    ensure!(!secret.is_empty(), "it is empty");
    ensure!(!secret.contains(char::is_control), "it has several lines; keep only the value");
    ensure!(!secret.starts_with(['"', '\'', '“', '‘']), "it is in quotes; remove them");
    ensure!(!is_named, "it has the form NAME=value; keep only the value");
    Ok(secret)
}

pub fn secret(path: &Path) -> Result<String> {
    Ok(bare(&read(path)?).with_context(|| format!("cannot use {}", path.display()))?.into())
}

/// A configuration file. Its errors name the line, but do not show it, since it may have a secret.
pub struct Toml {
    name: String,
    text: String,
}

impl Toml {
    pub fn read(path: &Path) -> Result<Toml> {
        Ok(Toml { name: path.display().to_string(), text: read(path)? })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = self.text.lines().nth(self.line_of(&span) - 1).unwrap_or_default();
            match pasting_fault(line) {
                Some(cause) => self.error(span, format_args!("{}; {cause}", error.message())),
                None => self.error(span, error.message()),
            }
        })
    }

    fn line_of(&self, span: &Range<usize>) -> usize {
        1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count()
    }

    pub fn error(&self, span: Range<usize>, message: impl Display) -> Error {
        anyhow!("{}, line {}: {message:#}", self.name, self.line_of(&span))
    }
}

/// What a web page, a chat or a word processor leaves in a line, and an editor hardly shows.
fn pasting_fault(line: &str) -> Option<String> {
    if ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence)) {
        return Some("this line is a Markdown code fence, so remove it".into());
    }
    line.chars().find_map(|character| {
        let (what, cure) = match character {
            '“' | '”' | '„' | '‘' | '’' => ("a curly quote", "type a straight one"),
            '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' | '\u{ad}' => {
                ("an invisible character", "remove it")
            }
            _ if character.is_whitespace() && !character.is_ascii() => {
                ("a no-break or other special space", "type a plain one")
            }
            _ => return None,
        };
        Some(format!("the line has {what} (U+{:04X}), so {cure}", u32::from(character)))
    })
}
