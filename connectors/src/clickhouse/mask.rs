//! Puts a stable hash in the place of personal data. No I/O.

use super::model::Value;
use super::patterns::Patterns;
use crate::document::Node;
use aws_lc_rs::hmac;
use std::fmt::Write;

pub enum Hash {
    Keyed(Box<hmac::Key>),
    /// dolosse's, which masks only text and bytes.
    City,
}

impl Hash {
    pub fn keyed(key: &str) -> Hash {
        Hash::Keyed(Box::new(hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes())))
    }

    pub fn of(&self, bytes: &[u8]) -> u64 {
        match self {
            Hash::Keyed(key) => {
                let tag = hmac::sign(key, bytes);
                u64::from_le_bytes(std::array::from_fn(|place| tag.as_ref()[place]))
            }
            Hash::City => naive_cityhash::cityhash64(bytes),
        }
    }

    pub fn takes_any_type(&self) -> bool {
        matches!(self, Hash::Keyed(_))
    }
}

pub struct Masks {
    pub masked: Patterns,
    pub excepted: Patterns,
    pub yaml: Patterns,
    /// There is one if anything is masked.
    pub hash: Option<Hash>,
}

/// What is done to one column.
pub struct Treatment {
    /// `table.column`.
    pub path: String,
    pub is_masked: bool,
    /// Paths inside it may be masked.
    is_searched: bool,
    /// Its text is a document.
    is_parsed: bool,
    pub is_yaml: bool,
    has_exceptions: bool,
}

/// With the colons of Ruby's symbols, and without.
type Paths = [String; 2];

impl Masks {
    /// `is_json` is as the column is today, which need not be as it was.
    pub fn treatment(&self, path: String, is_json: bool, is_for_a_number: bool) -> Treatment {
        let (is_excepted, is_yaml) = (self.excepted.matches(&path), self.yaml.matches(&path));
        let is_implied = is_for_a_number && matches!(self.hash, Some(Hash::City));
        Treatment {
            is_masked: is_implied || (self.masked.matches(&path) && !is_excepted),
            is_searched: !self.masked.is_empty() && !is_excepted,
            is_parsed: is_yaml || is_json,
            is_yaml,
            has_exceptions: self.excepted.reach_into(&path),
            path,
        }
    }

    pub fn apply<'a>(&self, treatment: &Treatment, value: Value<'a>) -> Value<'a> {
        self.apply_at(treatment, &treatment.path, value)
    }

    fn apply_at<'a>(&self, treatment: &Treatment, path: &str, value: Value<'a>) -> Value<'a> {
        let Treatment { is_masked, is_searched, is_parsed, is_yaml, has_exceptions, .. } =
            *treatment;
        let is_document = match &value {
            Value::Json(_) => true,
            Value::Text(_) | Value::Bytes(_) => is_parsed && !value.bytes().is_empty(),
            _ => false,
        };
        match value {
            Value::List(items) if is_masked || is_searched || is_yaml => {
                let item =
                    |(place, item)| self.apply_at(treatment, &format!("{path}.{place}"), item);
                Value::List(items.into_iter().enumerate().map(item).collect())
            }
            _ if is_document && (is_yaml || (is_searched && (!is_masked || has_exceptions))) => {
                self.document(treatment, path, &value)
            }
            _ if is_masked
                || (is_searched && path != treatment.path && self.masked.matches(path)) =>
            {
                self.whole(value)
            }
            _ => value,
        }
    }

    fn whole<'a>(&self, value: Value<'a>) -> Value<'a> {
        let is_text = matches!(value, Value::Text(_) | Value::Bytes(_) | Value::Json(_));
        match &self.hash {
            Some(hash) if is_text || (hash.takes_any_type() && !matches!(value, Value::Null)) => {
                Value::Integer(hash.of(&value.bytes()).into())
            }
            _ => value,
        }
    }

    fn document(&self, treatment: &Treatment, path: &str, value: &Value<'_>) -> Value<'static> {
        let bytes = value.bytes();
        let parse = if matches!(value, Value::Json(_)) { Node::from_json } else { Node::from_yaml };
        let (node, hash) = (str::from_utf8(&bytes).ok().and_then(parse), self.hash.as_ref());
        let mut node = match (node, hash.filter(|_| treatment.is_searched)) {
            (Some(mut node), Some(hash)) => {
                self.search(hash, &mut node, &mut [path.into(), path.into()], treatment.is_masked);
                node
            }
            (Some(node), None) => node,
            (None, Some(hash)) => return Value::Integer(hash.of(&bytes).into()),
            (None, None) => {
                let raw = Node::Text(String::from_utf8_lossy(&bytes).into());
                Node::Object([("rawYaml".to_owned(), raw)].into())
            }
        };
        if treatment.is_yaml {
            node.visit(&Node::cut_colons);
        }
        Value::Json(node.to_string().into())
    }

    fn search(&self, hash: &Hash, node: &mut Node, paths: &mut Paths, is_inside: bool) {
        let is_among = |patterns: &Patterns| {
            patterns.matches(&paths[0]) || (paths[0] != paths[1] && patterns.matches(&paths[1]))
        };
        if is_among(&self.excepted) {
            return;
        }
        let (is_masked, lengths) =
            (is_inside || is_among(&self.masked), paths.each_ref().map(String::len));
        let mut descend = |key: &str, node: &mut Node| {
            let keys = [key, key.strip_prefix(':').unwrap_or(key)];
            for ((path, length), key) in paths.iter_mut().zip(lengths).zip(keys) {
                path.truncate(length);
                let _ = write!(path, ".{key}");
            }
            self.search(hash, node, paths, is_masked);
        };
        match node {
            Node::Object(fields) => fields.iter_mut().for_each(|(key, node)| descend(key, node)),
            Node::Array(items) => items
                .iter_mut()
                .enumerate()
                .for_each(|(place, node)| descend(&place.to_string(), node)),
            Node::Literal(json) if json == "null" || !hash.takes_any_type() => {}
            Node::Text(text) | Node::Literal(text) if is_masked => {
                *node = Node::Literal(hash.of(text.as_bytes()).to_string())
            }
            Node::Text(_) | Node::Literal(_) => {}
        }
    }
}
