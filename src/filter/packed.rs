//! A bound tree in a few bytes a node, which is how a subset keeps it between uses.

use super::node::{Form, Node};
use std::collections::HashMap;

const TEXT: usize = 0;
const NUMBER: usize = 1;
const FIRST_FORM: usize = 2;
/// Roughly what a form keeps on the heap: a column's description, a name or a range.
const FORM_HEAP_BYTES: usize = 128;

#[derive(Debug, PartialEq)]
pub struct Packed {
    /// Each once. Literals are not among them.
    forms: Box<[Form]>,
    /// Two numbers for each node, after those of its arguments: its form, and how many arguments or
    /// bytes of `literals` it takes.
    codes: Box<[u8]>,
    literals: Box<str>,
}

impl Packed {
    pub fn new(tree: &Node) -> Packed {
        let (mut pending, mut nodes) = (vec![tree], Vec::new());
        while let Some(node) = pending.pop() {
            pending.extend(&node.args);
            nodes.push(node);
        }
        let (mut forms, mut places) = (Vec::new(), HashMap::new());
        let (mut codes, mut literals) = (Vec::new(), String::new());
        for node in nodes.into_iter().rev() {
            let (code, count) = match &node.form {
                Form::Text(text) | Form::Number(text) => {
                    literals.push_str(text);
                    (if matches!(node.form, Form::Text(_)) { TEXT } else { NUMBER }, text.len())
                }
                form => {
                    let place = places.entry(form).or_insert_with(|| {
                        forms.push(form.clone());
                        forms.len() - 1
                    });
                    (FIRST_FORM + *place, node.args.len())
                }
            };
            push_number(code, &mut codes);
            push_number(count, &mut codes);
        }
        Packed { forms: forms.into(), codes: codes.into(), literals: literals.into() }
    }

    pub fn unpack(&self) -> Node {
        let (mut numbers, mut literals) = (numbers(&self.codes), &*self.literals);
        let mut nodes = Vec::new();
        while let (Some(code), Some(count)) = (numbers.next(), numbers.next()) {
            let node = if code < FIRST_FORM {
                let (text, rest) = literals.split_at(count);
                literals = rest;
                if code == TEXT { Form::Text(text.into()) } else { Form::Number(text.into()) }
                    .leaf()
            } else {
                let args = Vec::from_iter(nodes.drain(nodes.len() - count..));
                self.forms[code - FIRST_FORM].clone().of(args)
            };
            nodes.push(node);
        }
        nodes.pop().expect("a tree has a root")
    }

    /// All but its literals, each once.
    pub fn forms(&self) -> &[Form] {
        &self.forms
    }

    /// Of the text that it stands for, roughly.
    pub fn text_bytes(&self) -> usize {
        self.codes.len() + self.literals.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.text_bytes() + self.forms.len() * (size_of::<Form>() + FORM_HEAP_BYTES)
    }

    pub fn sql(&self) -> String {
        crate::offload::aside(self.text_bytes(), || self.unpack().sql())
    }
}

/// Seven bits a byte, lowest first. Each byte but the last has its top bit set.
fn push_number(mut number: usize, codes: &mut Vec<u8>) {
    while number >= 0x80 {
        codes.push(number as u8 | 0x80);
        number >>= 7;
    }
    codes.push(number as u8);
}

fn numbers(codes: &[u8]) -> impl Iterator<Item = usize> {
    let read =
        |bytes: &[u8]| bytes.iter().rfold(0, |high, byte| high << 7 | usize::from(byte & 0x7f));
    codes.split_inclusive(|byte| *byte < 0x80).map(read)
}
