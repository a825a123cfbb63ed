//! JSON and YAML as a tree that keeps every digit.

use saphyr::{ScalarStyle, Yaml, YamlLoader};
use saphyr_parser::Parser;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::fmt;

const MAX_DEPTH: usize = 128;

pub enum Node {
    Object(BTreeMap<String, Node>),
    Array(Vec<Node>),
    Text(String),
    /// A number, a boolean or null, as JSON.
    Literal(String),
}

impl Node {
    pub fn from_json(text: &str) -> Option<Node> {
        Node::nested(serde_json::from_str(text).ok()?, MAX_DEPTH)
    }

    /// Only a mapping, a sequence or nothing, since any text at all is a YAML scalar.
    pub fn from_yaml(text: &str) -> Option<Node> {
        let yaml = || {
            let mut loader = YamlLoader::<Yaml<'_>>::default();
            loader.early_parse(false);
            Parser::new_from_str(text.trim_start_matches('\u{feff}'))
                .load(&mut loader, true)
                .ok()
                .filter(|()| loader.error().is_none())?;
            match &loader.into_documents()[..] {
                [] => Some(Node::Literal("null".into())),
                [document] => Node::of_yaml(document, MAX_DEPTH),
                _ => None,
            }
        };
        Node::from_json(text).or_else(yaml).filter(|node| match node {
            Node::Literal(json) => json == "null",
            other => !matches!(other, Node::Text(_)),
        })
    }

    /// A scalar is a number only if JSON writes it so, and `007` stays text.
    fn of_yaml(yaml: &Yaml<'_>, depth: usize) -> Option<Node> {
        let inner = |yaml| Node::of_yaml(yaml, depth.checked_sub(1)?);
        Some(match yaml {
            Yaml::Representation(text, ScalarStyle::Plain, tag)
                if tag.as_ref().is_none_or(|tag| tag.suffix != "str") =>
            {
                match &**text {
                    "" | "~" | "null" | "Null" | "NULL" => Node::Literal("null".into()),
                    "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => {
                        Node::Literal(text.to_lowercase())
                    }
                    _ => Node::from_json(text)
                        .filter(|node| matches!(node, Node::Literal(_)))
                        .unwrap_or(Node::Text(text.to_string())),
                }
            }
            Yaml::Representation(text, ..) => Node::Text(text.to_string()),
            Yaml::Tagged(_, yaml) => inner(yaml)?,
            Yaml::Sequence(items) => Node::Array(items.iter().map(inner).collect::<Option<_>>()?),
            Yaml::Mapping(pairs) => {
                let (mut fields, mut merged) = (BTreeMap::new(), Vec::new());
                for (key, value) in pairs {
                    let Yaml::Representation(key, ..) = key else { return None };
                    match (&**key, inner(value)?) {
                        ("<<", Node::Array(all)) => merged = all,
                        ("<<", one @ Node::Object(_)) => merged = vec![one],
                        (key, value) => drop(fields.insert(key.to_owned(), value)),
                    }
                }
                for node in merged {
                    let Node::Object(defaults) = node else { return None };
                    defaults
                        .into_iter()
                        .for_each(|(key, value)| _ = fields.entry(key).or_insert(value));
                }
                Node::Object(fields)
            }
            Yaml::Value(_) | Yaml::Alias(_) | Yaml::BadValue => return None,
        })
    }

    fn nested(json: &RawValue, depth: usize) -> Option<Node> {
        let (text, inner) = (json.get(), |json| Node::nested(json, depth.checked_sub(1)?));
        Some(match text.as_bytes().first()? {
            b'{' => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
                let fields = fields.into_iter().map(|(key, json)| Some((key, inner(json)?)));
                Node::Object(fields.collect::<Option<_>>()?)
            }
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
                Node::Array(items.into_iter().map(inner).collect::<Option<_>>()?)
            }
            b'"' => Node::Text(serde_json::from_str(text).ok()?),
            _ => Node::Literal(text.into()),
        })
    }

    /// Itself first, then all that it has.
    pub fn visit(&mut self, visitor: &impl Fn(&mut Node)) {
        visitor(self);
        match self {
            Node::Object(fields) => fields.values_mut().for_each(|field| field.visit(visitor)),
            Node::Array(items) => items.iter_mut().for_each(|item| item.visit(visitor)),
            Node::Text(_) | Node::Literal(_) => {}
        }
    }

    /// Ruby writes a symbol as `:name`. It keeps its colon only beside a key without one.
    pub fn cut_colons(&mut self) {
        let Node::Object(fields) = self else { return };
        for key in Vec::from_iter(fields.keys().filter(|key| key.starts_with(':')).cloned()) {
            if !fields.contains_key(&key[1..]) {
                let value = fields.remove(&key);
                fields.extend(value.map(|value| (key[1..].to_owned(), value)));
            }
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |place: usize| if place > 0 { "," } else { "" };
        let quoted = |text: &str| serde_json::to_string(text).map_err(|_| fmt::Error);
        match self {
            Node::Object(fields) => {
                out.write_str("{")?;
                for (place, (key, value)) in fields.iter().enumerate() {
                    write!(out, "{}{}:{value}", comma(place), quoted(key)?)?;
                }
                out.write_str("}")
            }
            Node::Array(items) => {
                out.write_str("[")?;
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(place, item)| write!(out, "{}{item}", comma(place)))?;
                out.write_str("]")
            }
            Node::Text(text) => out.write_str(&quoted(text)?),
            Node::Literal(json) => out.write_str(json),
        }
    }
}
