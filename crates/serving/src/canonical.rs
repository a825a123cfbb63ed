//! JSON in one spelling: what `serde_json` prints for its `Value`, without building that tree,
//! which takes up to a hundred times the text's size.

use serde::Serialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

pub fn canonical(json: &str) -> serde_json::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(json.len());
    Printer(&mut text).deserialize(&mut serde_json::Deserializer::from_str(json))?;
    Ok(text)
}

struct Printer<'a>(&'a mut Vec<u8>);

impl Printer<'_> {
    fn print<E: Error>(self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(self.0, &value).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Printer<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Printer<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.print(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.print(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.print(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.print(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.print(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.print(value)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut elements: S) -> Result<(), S::Error> {
        self.0.push(b'[');
        while elements.next_element_seed(Printer(self.0))?.is_some() {
            self.0.push(b',');
        }
        close(self.0, b']');
        Ok(())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut fields: M) -> Result<(), M::Error> {
        let (text, mut names) = (self.0, String::new());
        // Where each field's name begins in `names`, and its value in `text`; then where they end.
        let (start, mut bounds) = (text.len(), vec![(0, 0)]);
        while let Some(name) = fields.next_key::<String>()? {
            names += &name;
            fields.next_value_seed(Printer(text))?;
            bounds.push((names.len() as u32, (text.len() - start) as u32));
        }
        let values = text.split_off(start);
        let field = |place: u32| {
            let (from, to) = (bounds[place as usize], bounds[place as usize + 1]);
            (&names[from.0 as usize..to.0 as usize], &values[from.1 as usize..to.1 as usize])
        };
        // Of two fields with one name, the later counts.
        let mut order = Vec::from_iter((0..bounds.len() as u32 - 1).rev());
        order.sort_by_key(|place| field(*place).0);
        order.dedup_by_key(|place| field(*place).0);
        text.push(b'{');
        for (name, value) in order.into_iter().map(field) {
            Printer(text).print(name)?;
            text.push(b':');
            text.extend_from_slice(value);
            text.push(b',');
        }
        close(text, b'}');
        Ok(())
    }
}

fn close(text: &mut Vec<u8>, bracket: u8) {
    text.pop_if(|last| *last == b',');
    text.push(bracket);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_what_stored_digests_were_made_from() {
        let deep = |levels: usize| "[".repeat(levels) + &"]".repeat(levels);
        for json in [
            r#"{"b": {"z": [], "y": {}}, "a": 1, "\n": 2, "A": 3, "\u0061": [4, {"": null}], "é": ","}"#,
            r#"[true, -0, 0.10, 1e2, 1e21, -1, 18446744073709551616, "\ud83d\ude00\/\u001f"]"#,
            "1e999",
            r#"{"\ud83d": 1}"#,
            &deep(127),
            &deep(128),
        ] {
            let tree = serde_json::from_str::<serde_json::Value>(json).ok();
            let expected = tree.map(|tree| tree.to_string().into_bytes());
            assert_eq!(canonical(json).ok(), expected, "{json}");
        }
    }
}
