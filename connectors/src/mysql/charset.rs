//! Text in MySQL's character sets.
//!
//! The web's encodings lack some of the older sets, and differ from others in a few characters. So the
//! server is asked what the codes mean in each one that a column has.

use super::connection::Connection;
use anyhow::{Context, Result};
use encoding_rs::Encoding;
use foldhash::HashMap;
use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// Where the web's Japanese encodings follow Windows, and MySQL's `sjis` and `ujis` follow JIS.
const JIS: [(char, char); 7] =
    [('＼', '\\'), ('～', '〜'), ('∥', '‖'), ('－', '−'), ('￠', '¢'), ('￡', '£'), ('￢', '¬')];

/// By their codes, as big-endian numbers.
type Letters = HashMap<u32, char>;
/// By the names of their sets.
pub type Learned = HashMap<String, Arc<Letters>>;

#[derive(Clone)]
pub struct Charset {
    pub name: String,
    letters: Option<Arc<Letters>>,
}

#[derive(Default)]
pub struct Charsets {
    /// By the ids of their collations.
    names: HashMap<u16, String>,
    learned: Learned,
}

impl Charsets {
    pub async fn read(connection: &mut Connection) -> Result<Charsets> {
        let sql = "SELECT id, character_set_name FROM information_schema.collations";
        let names = HashMap::from_iter(connection.rows(sql).await?);
        let sql = "SELECT DISTINCT character_set_name, maxlen
                   FROM information_schema.columns JOIN information_schema.character_sets USING (character_set_name)
                   WHERE table_schema = database() AND character_set_name NOT LIKE 'utf%' AND character_set_name <> 'ucs2'";
        let mut learned = connection.address.charsets.lock().clone();
        for (name, longest) in connection.rows::<(String, u8)>(sql).await? {
            if let Entry::Vacant(entry) = learned.entry(name) {
                let letters = letters(connection, entry.key(), longest).await?;
                entry.insert(letters.into());
            }
        }
        connection.address.charsets.lock().clone_from(&learned);
        Ok(Charsets { names, learned })
    }

    pub fn named(&self, name: &str) -> Charset {
        Charset { name: name.into(), letters: self.learned.get(name).cloned() }
    }

    pub fn of_collation(&self, id: Option<u16>) -> Charset {
        self.named(id.and_then(|id| self.names.get(&id)).map_or("unknown", String::as_str))
    }
}

#[cfg(test)]
impl<const N: usize> From<[(u16, &str); N]> for Charsets {
    fn from(names: [(u16, &str); N]) -> Charsets {
        let names = names.into_iter().map(|(id, name)| (id, name.into())).collect();
        Charsets { names, ..Charsets::default() }
    }
}

/// Of up to three bytes. Only the Japanese sets have codes of three, which all begin alike.
async fn letters(connection: &mut Connection, name: &str, longest: u8) -> Result<Letters> {
    let sql = format!(
        "WITH RECURSIVE byte (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM byte WHERE n < 255),
              pair (n) AS (SELECT a.n * 256 + b.n FROM byte a, byte b WHERE a.n > 128 AND {longest} > 1),
              code (n) AS (TABLE byte UNION ALL TABLE pair UNION ALL SELECT n + 143 * 65536 FROM pair WHERE {longest} = 3)
         SELECT n, letter FROM (SELECT n, CONVERT(CONVERT(CHAR(n) USING {name}) USING utf8mb4) AS letter FROM code) codes
         WHERE char_length(letter) = 1 AND (hex(letter) <> '3F' OR n = 63)"
    );
    let rows = connection.rows::<(u32, String)>(&sql).await?;
    Ok(rows.into_iter().filter_map(|(code, text)| Some((code, text.chars().next()?))).collect())
}

impl Charset {
    pub fn named(name: &str) -> Charset {
        Charset { name: name.into(), letters: None }
    }

    pub fn decode<'a>(&self, mut bytes: &'a [u8]) -> Result<Cow<'a, str>> {
        let Charset { name, letters: Some(letters) } = self else {
            return decoded(&self.name, bytes);
        };
        let mut text = String::with_capacity(bytes.len());
        while !bytes.is_empty() {
            let codes = bytes.iter().take(3).scan(0, |code: &mut u32, byte| {
                *code = *code << 8 | u32::from(*byte);
                Some(*code)
            });
            let found =
                codes.zip(1..).find_map(|(code, length)| Some((*letters.get(&code)?, length)));
            if let Some((letter, length)) = found {
                text.push(letter);
                bytes = &bytes[length..];
            } else {
                // It has a million codes of four bytes, which follow a rule.
                let code = if name == "gb18030" { bytes.split_off(..4) } else { None };
                text += &decoded(name, code.with_context(|| format!("it is not valid {name}"))?)?;
            }
        }
        Ok(text.into())
    }
}

/// By the web's encoding of that name.
fn decoded<'a>(charset: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    let label = match charset {
        "utf8mb4" | "utf8mb3" | "ascii" | "binary" => "utf-8",
        "ucs2" | "utf16" => "utf-16be",
        "utf16le" => "utf-16le",
        "ujis" | "eucjpms" => "euc-jp",
        "cp932" => "sjis",
        "euckr" => "euc-kr",
        "koi8r" => "koi8-r",
        "koi8u" => "koi8-u",
        "latin7" => "iso-8859-13",
        "macroman" => "macintosh",
        "tis620" => "tis-620",
        "utf32" => {
            let letters =
                bytes.as_chunks().0.iter().map(|unit| char::from_u32(u32::from_be_bytes(*unit)));
            return Ok(letters
                .collect::<Option<String>>()
                .context("it is not valid utf32")?
                .into());
        }
        other => other,
    };
    let encoding = Encoding::for_label(label.as_bytes())
        .with_context(|| format!("its character set {charset} is not supported"))?;
    let text = encoding
        .decode_without_bom_handling_and_without_replacement(bytes)
        .with_context(|| format!("it is not valid {charset}"))?;
    let as_jis =
        |letter: char| JIS.iter().find(|pair| pair.0 == letter).map_or(letter, |pair| pair.1);
    Ok(if ["sjis", "ujis"].contains(&charset) { text.chars().map(as_jis).collect() } else { text })
}
