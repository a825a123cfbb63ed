//! SQL text to sqlparser's tree: a condition, or the one statement of a function.

use super::dialect::{Exhausted, metered};
use crate::protocol::{Code, ProtocolError};
use sqlparser::ast::{Expr, Ident, ObjectName, Query};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer};

/// Of parentheses and brackets, in a policy or under any setting.
pub const MAX_NESTING: usize = 128;
/// Of a tree, which can have a few levels for each pair of parentheses.
pub const MAX_TREE_DEPTH: usize = 256;
/// Postgres cuts a longer name short too.
const MAX_NAME_CHARS: usize = 63;
/// No parameter can have this name.
pub const VARIADIC: &str = "";

pub fn too_deep() -> ProtocolError {
    Code::TooLarge.because("it has too many levels of nesting")
}

/// A chain such as `a OR b OR …` makes a tree as deep as it is long, and dropping that recurses.
pub fn with_stack_for<T>(sql: &str, work: impl FnOnce() -> T) -> T {
    let needed = (1 << 20) + 256 * sql.len();
    stacker::maybe_grow(needed, 4 * needed, work)
}

pub fn condition(sql: &str, max_nesting: usize) -> Result<Expr, ProtocolError> {
    let tokens = tokens(sql, max_nesting)?;
    match tokens.first() {
        None => Err(Code::Invalid.because("it is empty; leave it out to get every row")),
        Some(first) if is(first, Keyword::WHERE) => {
            Err(Code::Invalid.because("leave out the word WHERE itself"))
        }
        Some(_) => whole(tokens, |parser| parser.parse_expr()),
    }
}

/// The body of a function in SQL.
pub fn statement(sql: &str) -> Result<Box<Query>, ProtocolError> {
    let tokens = tokens(sql, MAX_NESTING)?;
    let mut body = without_semicolons(&tokens);
    if let [begin, atomic, inner @ .., end] = body
        && is(begin, Keyword::BEGIN)
        && is(atomic, Keyword::ATOMIC)
        && is(end, Keyword::END)
    {
        body = without_semicolons(inner);
    }
    if body.contains(&Token::SemiColon) {
        return Err(Code::Unsupported.because("its body must be one statement"));
    }
    after(body, Keyword::RETURN).map_or_else(|| query(body.to_vec()), value)
}

pub fn query(tokens: Vec<Token>) -> Result<Box<Query>, ProtocolError> {
    whole(tokens, |parser| parser.parse_query())
}

/// The query that returns this expression.
pub fn value(expression: &[Token]) -> Result<Box<Query>, ProtocolError> {
    query([&[Token::make_keyword("SELECT")], expression].concat())
}

/// As Postgres reads it: in lower case unless it is quoted.
pub fn name(identifier: &Ident) -> String {
    match identifier.quote_style {
        Some(_) => identifier.value.clone(),
        None => identifier.value.to_ascii_lowercase(),
    }
}

/// The schema, if one is given, and the name.
pub fn qualified_name(object: &ObjectName) -> Result<(Option<String>, String), ProtocolError> {
    let parts: Option<Vec<&Ident>> = object.0.iter().map(|part| part.as_ident()).collect();
    match parts.as_deref() {
        Some([bare]) => Ok((None, name(bare))),
        Some([schema, within]) => Ok((Some(name(schema)), name(within))),
        _ => Err(unsupported(object)),
    }
}

pub fn unsupported(part: impl ToString) -> ProtocolError {
    Code::Unsupported
        .because(format!("`{:.80}` is not among the forms that can be followed", part.to_string()))
}

pub fn tokens(sql: &str, max_nesting: usize) -> Result<Vec<Token>, ProtocolError> {
    if sql.contains('\0') {
        return Err(Code::Invalid.because("text cannot hold the character U+0000"));
    }
    let tokens = Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize();
    let written = tokens.map_err(|error| syntax_error(&error.to_string()))?;
    let mut tokens = Vec::with_capacity(written.len());
    for token in written {
        match token {
            Token::Whitespace(_) => {}
            Token::DoubleEq => return Err(syntax_error("write = instead of ==")),
            // The parser lacks `f(VARIADIC array)`, so it gets a named argument.
            _ if is(&token, Keyword::VARIADIC) => {
                tokens.extend([Token::make_word(VARIADIC, Some('"')), Token::RArrow]);
            }
            Token::Placeholder(name) if name.len() > MAX_NAME_CHARS => {
                return Err(syntax_error(&format!("{name:.20}… is no parameter")));
            }
            Token::Word(mut word) => {
                if let Some((end, _)) = word.value.char_indices().nth(MAX_NAME_CHARS) {
                    word.value.truncate(end);
                }
                tokens.push(Token::Word(word));
            }
            _ => tokens.push(token),
        }
    }
    if nesting(&tokens) > max_nesting {
        return Err(
            Code::TooLarge.because(format!("it has more than {max_nesting} levels of nesting"))
        );
    }
    Ok(tokens)
}

/// Past its own limit, the parser takes a keyword for a name and blames the syntax.
fn nesting(tokens: &[Token]) -> usize {
    let depths = tokens.iter().scan(0_usize, |depth, token| {
        *depth += usize::from(
            matches!(token, Token::LParen | Token::LBracket) || is(token, Keyword::CASE),
        );
        let closes = matches!(token, Token::RParen | Token::RBracket) || is(token, Keyword::END);
        *depth = depth.saturating_sub(closes.into());
        Some(*depth)
    });
    let negations = tokens.split(|token| !is(token, Keyword::NOT)).map(<[Token]>::len);
    let dimensions = tokens
        .split(|token| !matches!(token, Token::LBracket | Token::RBracket | Token::Number(..)));
    depths.chain(negations).chain(dimensions.map(|run| run.len() / 3)).max().unwrap_or(0)
}

pub fn whole<T>(
    tokens: Vec<Token>,
    parse: impl FnOnce(&mut Parser<'_>) -> Result<T, ParserError>,
) -> Result<T, ProtocolError> {
    // The parser checks its stack at each level, but a subquery's frames outgrow its own margin.
    recursive::set_minimum_stack_size(512 << 10);
    let outcome = metered(tokens.len(), |dialect| {
        let mut parser =
            Parser::new(dialect).with_recursion_limit(MAX_TREE_DEPTH).with_tokens(tokens);
        (parse(&mut parser), parser.peek_token().token)
    });
    let (parsed, next) = outcome.map_err(|Exhausted| {
        Code::TooLarge.because("it takes too many steps to parse; nest it less deeply")
    })?;
    let parsed = parsed.map_err(|error| match error {
        ParserError::RecursionLimitExceeded => too_deep(),
        ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => {
            syntax_error(&cause)
        }
    })?;
    match next {
        Token::EOF => Ok(parsed),
        extra => Err(syntax_error(&format!("unexpected {extra}"))),
    }
}

fn syntax_error(cause: &str) -> ProtocolError {
    Code::Invalid.because(format!("syntax error: {cause:.200}"))
}

pub fn is(token: &Token, keyword: Keyword) -> bool {
    matches!(token, Token::Word(word) if word.keyword == keyword)
}

pub fn after(tokens: &[Token], keyword: Keyword) -> Option<&[Token]> {
    tokens.split_first().filter(|(first, _)| is(first, keyword)).map(|(_, rest)| rest)
}

fn without_semicolons(mut tokens: &[Token]) -> &[Token] {
    while let [rest @ .., Token::SemiColon] = tokens {
        tokens = rest;
    }
    tokens
}
