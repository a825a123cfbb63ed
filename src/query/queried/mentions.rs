//! What a view, a policy or a function may read, by its definition. It errs towards more. No I/O.

use crate::filter::{CLOCKS, has_relative_time, parse};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Span, Token, Tokenizer};
use std::collections::BTreeSet;

/// Of the kinds of `SQLVALUEFUNCTION`, those up to here give a time, and the others a name.
const LAST_CLOCK_OPERATION: u32 = 8;

#[derive(Debug, Default, PartialEq)]
pub struct Mentions {
    pub relations: BTreeSet<u32>,
    pub functions: BTreeSet<u32>,
    /// From text, where a name may be of any schema.
    pub relation_names: BTreeSet<String>,
    pub function_names: BTreeSet<String>,
    pub reads_the_clock: bool,
    /// It runs SQL that it puts together, or cannot be read.
    pub is_dynamic: bool,
}

impl Mentions {
    /// For the text of a `pg_node_tree`, which unlike its SQL can be had without a lock.
    pub fn add_tree(&mut self, tree: &str) {
        let words = Vec::from_iter(tree.split([' ', '{', '}']).filter(|word| !word.is_empty()));
        for (place, pair) in words.windows(2).enumerate() {
            let Ok(number) = pair[1].parse::<u32>() else { continue };
            match pair[0] {
                ":relid" => self.relations.extend([number]),
                ":funcid" | ":opfuncid" | ":aggfnoid" | ":winfnoid" => {
                    self.functions.extend([number])
                }
                ":op" if words[..place].last() == Some(&"SQLVALUEFUNCTION") => {
                    self.reads_the_clock |= number <= LAST_CLOCK_OPERATION;
                }
                // A text follows in brackets: four bytes of length, and then its own.
                ":constvalue" if (7..=13).contains(&number) => {
                    let bytes =
                        words.iter().skip(place + 7).map_while(|byte| byte.parse::<u8>().ok());
                    self.reads_the_clock |=
                        has_relative_time(&String::from_iter(bytes.map(char::from)));
                }
                _ => {}
            }
        }
    }

    /// For a body in SQL or PL/pgSQL.
    pub fn add_body(&mut self, body: &str) {
        let Ok(mut tokens) = Tokenizer::new(&PostgreSqlDialect {}, body).tokenize() else {
            self.is_dynamic = true;
            return;
        };
        tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
        // Whether the statement has had a FROM, and whether a relation may be named here.
        let (mut has_from, mut takes_relation) = (false, false);
        for (place, token) in tokens.iter().enumerate() {
            let next = tokens.get(place + 1);
            takes_relation = match token {
                Token::Word(word) => {
                    let name = parse::name(&word.to_ident(Span::empty()));
                    let keyword = if word.quote_style.is_none() { name.as_str() } else { "" };
                    has_from |= keyword == "from";
                    self.is_dynamic |= ["execute", "do", "fetch"].contains(&keyword)
                        && !matches!(next, Some(Token::Word(next)) if ["first", "next"].contains(&&*next.value.to_lowercase()));
                    self.reads_the_clock |=
                        CLOCKS.contains(&keyword) && keyword.contains(['_', 'l']);
                    let leads = ["from", "join", "only", "table"].contains(&keyword);
                    let is_qualifier = next == Some(&Token::Period);
                    if next == Some(&Token::LParen) && !leads {
                        self.function_names.insert(name.clone());
                    }
                    // `row.f` calls `f(row)`, if there is no such column.
                    if takes_relation && !is_qualifier {
                        self.relation_names.insert(name);
                    } else if place > 0 && tokens[place - 1] == Token::Period {
                        self.function_names.insert(name);
                    }
                    leads || (takes_relation && is_qualifier)
                }
                Token::SingleQuotedString(text) => {
                    self.reads_the_clock |= has_relative_time(text);
                    false
                }
                Token::SemiColon => {
                    has_from = false;
                    false
                }
                Token::Comma => has_from,
                Token::LParen | Token::Period => takes_relation,
                _ => false,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(body: &str) -> Mentions {
        let mut mentions = Mentions::default();
        mentions.add_body(body);
        mentions
    }

    #[test]
    fn relations_are_found_wherever_from_can_have_them() {
        let body = r#"declare r sale%rowtype; begin
            select customer into r from only app."Team" t, (boss join staff on true) where exists (table Flag);
            return allowed(r.id, note); end"#;
        let names = of(body).relation_names;
        for name in ["Team", "boss", "staff", "flag"] {
            assert!(names.contains(name), "{name}");
        }
        for name in ["sale", "customer", "app", "note"] {
            assert!(!names.contains(name), "{name}");
        }
        assert!(of(body).function_names.contains("allowed"));
    }

    #[test]
    fn the_clock_and_dynamic_sql_are_noticed() {
        for (body, reads_the_clock, is_dynamic) in [
            ("select age from person fetch first 1 row only", false, false),
            ("select current_date", true, false),
            ("select localtimestamp", true, false),
            ("select at > 'today'", true, false),
            ("begin return query execute q; end", false, true),
            ("select 'unfinished", false, true),
        ] {
            let found = of(body);
            assert_eq!(
                (found.reads_the_clock, found.is_dynamic),
                (reads_the_clock, is_dynamic),
                "{body}"
            );
        }
    }
}
