//! Parts that read no row, whose types and values come from Postgres.

use super::collation::Derivation;
use super::{Question, Stop, Typed, Typer, require_readable, unsupported};
use crate::filter::bind::{has_relative_time, reads_the_clock};
use crate::filter::expr::Op;
use crate::filter::kind::Kind;
use crate::filter::node::{Form, NODE_BYTES, Node};
use crate::filter::value::Value;
use crate::postgres::value::to_json;
use crate::protocol::{Code, ProtocolError};

/// Reading a number takes time that grows with the square of its length.
const MAX_CONSTANT_DIGITS: usize = 1_000;

impl<'a> Typer<'a> {
    pub(super) fn constant(&mut self, node: &Node) -> Result<Typed, Stop> {
        self.refuse_relative_times(node)?;
        let sql = node.sql();
        self.ask(Question::ValueOf(sql.clone()));
        let kind = self.kind_of(node)?;
        require_readable(&kind)?;
        let is_open = self.answers.has_no_claims && node.reads_claims();
        let expr = match self.ask(Question::ValueOf(sql)) {
            Some(Ok(_) | Err(ProtocolError { code: Code::Invalid, .. })) if is_open => {
                Op::Placeholder.of([])
            }
            Some(Err(ProtocolError { code, message })) => {
                Op::Failed(code.because(format!("{}: {message}", self.place))).of([])
            }
            Some(Ok(Some(text))) => {
                self.spend(text.len() / NODE_BYTES)?;
                self.constants.push(Some(text));
                read(text, &kind)?.into()
            }
            Some(Ok(None)) | None => {
                self.constants.push(None);
                Value::Null.into()
            }
        };
        Ok(Typed::new(expr, kind).under(Derivation::within(node)))
    }

    pub(super) fn kind_of(&mut self, constant: &Node) -> Result<Kind, Stop> {
        if let Some(kind) = constant.evident_kind() {
            return Ok(kind);
        }
        let oid = self.ask(Question::TypeOf(constant.sql())).ok_or(Stop::Asking)?;
        let oid = oid.clone()?.and_then(|oid| oid.parse().ok()).unwrap_or_default();
        Ok(Kind::of(oid, "another type", self.library))
    }

    /// Postgres takes `'now'` and `'today'` for dates, however the text came about.
    fn refuse_relative_times(&mut self, constant: &Node) -> Result<(), ProtocolError> {
        let is_temporal = |kind: &Kind| kind.is_moment() || kind.is_time();
        let casts = constant
            .all()
            .filter(|node| matches!(&node.form, Form::Cast(to) if is_temporal(to.kind.scalar())));
        let mut texts = Vec::new();
        for operand in casts.map(|cast| &cast.args[0]).filter(|operand| operand.is_constant()) {
            self.spend(operand.all().map(Node::weight).sum())?;
            match &operand.form {
                Form::Text(text) => texts.push(text),
                _ => texts.extend(
                    self.ask(Question::ValueOf(operand.sql())).into_iter().flatten().flatten(),
                ),
            }
        }
        let mut words =
            texts.iter().flat_map(|text| text.split(|letter: char| !letter.is_ascii_alphabetic()));
        let word = words.find(|word| has_relative_time(word));
        word.map_or(Ok(()), |word| Err(reads_the_clock(&format!("'{word}'"))))
    }

    fn ask(&mut self, question: Question) -> Option<&'a Result<Option<String>, ProtocolError>> {
        let answer = self.answers.constants.get(&question);
        self.questions.extend(answer.is_none().then_some(question));
        answer
    }
}

fn read(text: &str, kind: &Kind) -> Result<Value, Stop> {
    if *kind.scalar() == Kind::Numeric
        && text.split(',').any(|number| number.len() > MAX_CONSTANT_DIGITS)
    {
        let why = format!("numeric constants have at most {MAX_CONSTANT_DIGITS} digits");
        return Err(Code::TooLarge.because(why).into());
    }
    let mut json = Vec::new();
    let json = to_json(&kind.encoding(), Some(text.as_bytes()), &mut json).ok().map(|()| json);
    let value = json.and_then(|json| Value::from_json(std::str::from_utf8(&json).ok()?, kind).ok());
    let mut value =
        value.ok_or_else(|| unsupported(format!("a constant of type {kind} cannot be read")))?;
    if let Value::Array(elements) = &mut value {
        elements.shrink_to_fit();
    }
    Ok(value)
}
