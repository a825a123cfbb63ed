//! Reads the PL/pgSQL that is a condition in all but form: variables, `IF` and `RETURN`.

use super::parse::{self, after, is, name};
use crate::protocol::{Code, ProtocolError};
use sqlparser::ast::{DataType, Query};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;

pub struct Block {
    pub conflict: Conflict,
    pub variables: Vec<(String, DataType, Option<Box<Query>>)>,
    pub statements: Vec<Statement>,
    pub reads_found: bool,
}

/// What a name means that is both a variable and a column.
#[derive(Clone, Copy, PartialEq)]
pub enum Conflict {
    Error,
    Variable,
    Column,
}

/// Every expression is held as the query that returns it.
pub enum Statement {
    Assign(String, Box<Query>),
    /// `SELECT … INTO`, or with no variable, `PERFORM`. Both set `FOUND`.
    Fetch(Option<String>, Box<Query>),
    /// `ELSIF` is an `IF` in the `ELSE`.
    If(Box<Query>, Vec<Statement>, Vec<Statement>),
    Return(Box<Query>),
    ReturnQuery(Box<Query>),
    /// `RETURN` with no value.
    Leave,
}

struct Reader<'t>(&'t [Token]);

pub fn block(body: &str) -> Result<Block, ProtocolError> {
    let tokens = parse::tokens(body, parse::MAX_NESTING)?;
    let mut reader = Reader(&tokens);
    let mut conflict = Conflict::Error;
    if reader.take(&Token::Sharp) && reader.word("variable_conflict") {
        conflict = match reader.name()?.as_str() {
            "use_variable" => Conflict::Variable,
            "use_column" => Conflict::Column,
            _ => Conflict::Error,
        };
    }
    let mut variables = Vec::new();
    while !reader.word("begin") {
        if !reader.word("declare") {
            variables.push(reader.declaration()?);
        }
    }
    let statements = reader.statements()?;
    let has_ended = reader.word("end") && reader.0.iter().all(|token| *token == Token::SemiColon);
    let reads_found = tokens.iter().any(|token| is_word(token, "found"));
    let block = Block { conflict, variables, statements, reads_found };
    has_ended.then_some(block).ok_or_else(|| reader.unknown())
}

impl<'t> Reader<'t> {
    fn declaration(&mut self) -> Result<(String, DataType, Option<Box<Query>>), ProtocolError> {
        let variable = self.name()?;
        self.word("constant");
        let rest = self.until(|token| *token == Token::SemiColon)?;
        let is_sign = |token: &Token| {
            matches!(token, Token::Assignment | Token::Eq) || is(token, Keyword::DEFAULT)
        };
        let mut parts = rest.splitn(2, is_sign);
        let data_type = parts.next().unwrap_or_default().to_vec();
        let data_type = parse::whole(data_type, |parser| parser.parse_data_type());
        let data_type = data_type.map_err(|_| Reader(rest).unknown())?;
        Ok((variable, data_type, parts.next().map(parse::value).transpose()?))
    }

    fn statements(&mut self) -> Result<Vec<Statement>, ProtocolError> {
        let ends = |token: &Token| {
            ["end", "else", "elsif", "elseif"].iter().any(|word| is_word(token, word))
        };
        let mut statements = Vec::new();
        while !self.0.first().is_none_or(ends) {
            if self.word("if") {
                statements.push(self.branches()?);
                if !(self.word("end") && self.word("if") && self.take(&Token::SemiColon)) {
                    return Err(self.unknown());
                }
            } else {
                statements.push(simple(self.until(|token| *token == Token::SemiColon)?)?);
            }
        }
        Ok(statements)
    }

    fn branches(&mut self) -> Result<Statement, ProtocolError> {
        let condition = parse::value(self.until(|token| is(token, Keyword::THEN))?)?;
        let then = super::with_stack(|| self.statements())?;
        let otherwise = if self.word("elsif") || self.word("elseif") {
            vec![self.branches()?]
        } else if self.word("else") {
            self.statements()?
        } else {
            Vec::new()
        };
        Ok(Statement::If(condition, then, otherwise))
    }

    /// Takes the tokens before the first such one that is in no parentheses, and that one.
    fn until(&mut self, is_last: impl Fn(&Token) -> bool) -> Result<&'t [Token], ProtocolError> {
        let end = outermost(self.0, is_last).ok_or_else(|| self.unknown())?;
        let taken = &self.0[..end];
        self.0 = &self.0[end + 1..];
        Ok(taken)
    }

    fn name(&mut self) -> Result<String, ProtocolError> {
        let [Token::Word(word), rest @ ..] = self.0 else { return Err(self.unknown()) };
        self.0 = rest;
        Ok(name(&word.clone().into_ident(sqlparser::tokenizer::Span::empty())))
    }

    fn word(&mut self, expected: &str) -> bool {
        self.0.first().is_some_and(|first| is_word(first, expected) && self.take(first))
    }

    fn take(&mut self, expected: &Token) -> bool {
        let is_next = self.0.first() == Some(expected);
        self.0 = &self.0[usize::from(is_next)..];
        is_next
    }

    fn unknown(&self) -> ProtocolError {
        let start = Vec::from_iter(self.0.iter().take(4).map(Token::to_string)).join(" ");
        Code::Unsupported.because(format!(
            "`{start:.80} …` cannot be followed; a body may have variables, assignments, \
             SELECT INTO one variable, PERFORM, IF and RETURN"
        ))
    }
}

fn simple(tokens: &[Token]) -> Result<Statement, ProtocolError> {
    let mut reader = Reader(tokens);
    if let Some(returned) = after(tokens, Keyword::RETURN) {
        return Ok(match after(returned, Keyword::QUERY) {
            Some(query) => Statement::ReturnQuery(parse::query(query.to_vec())?),
            None if returned.is_empty() => Statement::Leave,
            None => Statement::Return(parse::value(returned)?),
        });
    }
    if reader.word("perform") {
        return Ok(Statement::Fetch(None, parse::value(reader.0)?));
    }
    if let Some(into) =
        outermost(tokens, |token| is(token, Keyword::INTO)).filter(|_| reader.word("select"))
    {
        let mut target = Reader(&tokens[into + 1..]);
        let variable = target.name()?;
        if variable == "strict" || matches!(target.0.first(), Some(Token::Comma | Token::Period)) {
            return Err(Reader(&tokens[into..]).unknown());
        }
        return Ok(Statement::Fetch(
            Some(variable),
            parse::query([&tokens[..into], target.0].concat())?,
        ));
    }
    match reader.name() {
        Ok(variable) if reader.take(&Token::Assignment) || reader.take(&Token::Eq) => {
            Ok(Statement::Assign(variable, parse::value(reader.0)?))
        }
        _ => Err(Reader(tokens).unknown()),
    }
}

fn outermost(tokens: &[Token], is_sought: impl Fn(&Token) -> bool) -> Option<usize> {
    let mut depth = 0;
    tokens.iter().position(|token| {
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        depth == 0 && is_sought(token)
    })
}

fn is_word(token: &Token, expected: &str) -> bool {
    let Token::Word(word) = token else { return false };
    word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected)
}
