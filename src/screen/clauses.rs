//! What a subset of a screen asks for besides its `where`, and the SQL in that.

use crate::filter::parse;
use crate::protocol::{Code, MAX_CLAUSE_BYTES, MAX_TERMS, MAX_WINDOW, ProtocolError, Subset};
use serde::Serialize;
use sqlparser::ast::{Expr, OrderByExpr, OrderBySort};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;
use std::collections::BTreeMap;

#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct Clauses {
    pub order_by: Option<String>,
    pub limit: Option<usize>,
    pub offset: usize,
    /// From a column of its own to one of its parent's.
    pub on: Option<BTreeMap<String, String>>,
    pub group_by: Vec<String>,
    pub aggregates: BTreeMap<String, String>,
}

/// One entry of `orderBy`.
#[derive(Debug, PartialEq)]
pub struct Sorting {
    pub column: String,
    pub is_descending: bool,
    pub has_nulls_first: bool,
    /// Its schema, if one is given, and its name.
    pub collation: Option<(Option<String>, String)>,
}

impl Clauses {
    /// `None` if it has none of them, and no parent.
    pub fn of(subset: &Subset) -> Result<Option<Clauses>, ProtocolError> {
        let count = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
        let clauses = Clauses {
            order_by: subset.order_by.clone(),
            limit: subset.limit.map(count),
            offset: subset.offset.map_or(0, count),
            on: subset.on.clone(),
            group_by: subset.group_by.clone().unwrap_or_default(),
            aggregates: subset.aggregates.clone().unwrap_or_default(),
        };
        if clauses.offset.saturating_add(clauses.limit.unwrap_or(0)) > MAX_WINDOW {
            return Err(Code::TooLarge
                .because(format!("`limit` and `offset` together are at most {MAX_WINDOW}")));
        } else if clauses.text_bytes() > MAX_CLAUSE_BYTES {
            return Err(Code::TooLarge.because(format!(
                "`orderBy`, `on`, `groupBy` and `aggregates` have at most {MAX_CLAUSE_BYTES} bytes"
            )));
        } else if clauses.on.is_some() && subset.parent.is_none() {
            return Err(Code::Invalid.because("`on` needs a `parent`"));
        } else if !clauses.has_totals()
            && (subset.group_by.is_some() || subset.aggregates.is_some())
        {
            return Err(
                Code::Invalid.because("`groupBy` and `aggregates` are empty; leave them out")
            );
        } else if clauses.has_totals() && subset.columns.is_some() {
            return Err(Code::Invalid.because(
                "totals have the columns of `groupBy` and `aggregates`; leave out `columns`",
            ));
        }
        Ok((subset.parent.is_some() || clauses != Clauses::default()).then_some(clauses))
    }

    pub fn has_totals(&self) -> bool {
        !self.group_by.is_empty() || !self.aggregates.is_empty()
    }

    pub fn text_bytes(&self) -> usize {
        let pairs = self.on.iter().flatten().chain(&self.aggregates);
        let texts = pairs.flat_map(|(name, text)| [name, text]);
        texts.chain(&self.order_by).chain(&self.group_by).map(String::len).sum()
    }

    /// A window alone gives an order too, so the result tells whether there was one.
    pub fn without_window(&self) -> Clauses {
        let is_ordered = self.order_by.is_some() || self.limit.is_some() || self.offset > 0;
        Clauses { limit: is_ordered.then_some(0), offset: 0, ..self.clone() }
    }

    pub(super) fn sortings(&self) -> Result<Vec<Sorting>, ProtocolError> {
        self.order_by.as_deref().map_or(Ok(Vec::new()), sortings)
    }
}

fn sortings(sql: &str) -> Result<Vec<Sorting>, ProtocolError> {
    let tokens = parse::tokens(sql, 1)?;
    if tokens.first().is_some_and(|first| parse::is(first, Keyword::ORDER)) && tokens.len() > 2 {
        return Err(Code::Invalid.because("leave out the words ORDER BY themselves"));
    }
    let read = || {
        let entries = parse::whole(tokens, |parser| {
            parser.parse_comma_separated(|parser| parser.parse_order_by_expr())
        })?;
        if entries.len() > MAX_TERMS {
            return Err(Code::TooLarge.because(format!("it has at most {MAX_TERMS} columns")));
        }
        entries.iter().map(sorting).collect()
    };
    parse::with_stack_for(sql, read)
}

fn sorting(entry: &OrderByExpr) -> Result<Sorting, ProtocolError> {
    let (expr, collation) = match &entry.expr {
        Expr::Collate { expr, collation } => (&**expr, Some(parse::qualified_name(collation)?)),
        expr => (expr, None),
    };
    let is_descending = match entry.options.sort {
        None | Some(OrderBySort::Asc) => Some(false),
        Some(OrderBySort::Desc) => Some(true),
        Some(_) => None,
    };
    let (Expr::Identifier(column), Some(is_descending)) = (expr, is_descending) else {
        return Err(Code::Unsupported.because(format!(
            "it takes columns, each with ASC or DESC, NULLS FIRST or LAST, and COLLATE, not `{:.80}`",
            entry.to_string()
        )));
    };
    let has_nulls_first = entry.options.nulls_first.unwrap_or(is_descending);
    Ok(Sorting { column: parse::name(column), is_descending, has_nulls_first, collation })
}

/// A function's name and its column, which is `None` for `*`.
pub(super) fn call(sql: &str) -> Result<(String, Option<String>), ProtocolError> {
    let name = |token: &Token| match token {
        Token::Word(word) => Some(parse::name(&word.to_ident(sqlparser::tokenizer::Span::empty()))),
        _ => None,
    };
    let read = match &parse::tokens(sql, parse::MAX_NESTING)?[..] {
        [function, Token::LParen, Token::Mul, Token::RParen] => name(function).zip(Some(None)),
        [function, Token::LParen, column, Token::RParen] => {
            name(function).zip(name(column).map(Some))
        }
        _ => None,
    };
    read.ok_or_else(|| not_a_call(sql))
}

pub(super) fn not_a_call(sql: &str) -> ProtocolError {
    Code::Unsupported.because(format!(
        "it takes count(*), or count, sum, avg, min or max of one column, not `{sql:.80}`"
    ))
}
