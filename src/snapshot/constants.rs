//! Compiles a rule for one user, by having Postgres work out its constants.
//!
//! Constants call only Postgres's own pure functions, so they need no role.

use crate::access::Identity;
use crate::catalog::{Collation, SchemaObjects};
use crate::filter::{Answers, CaseMap, Compiled, Program, Question, Rule, too_much_memory};
use crate::offload::offload;
use crate::pool::Pool;
use crate::postgres::value::exponents;
use crate::postgres::{Actor, ServerError, Session, Text};
use crate::protocol::{Code, MAX_FILTER_BYTES_PER_CONNECTION, ProtocolError};
use anyhow::Result;
use std::collections::HashMap;
use std::sync::Arc;
use tokio::sync::Mutex;
use tokio_postgres::error::SqlState;

/// After an error, constants are tried one by one only if they are this few.
const MAX_SINGLE_TRIES: usize = 64;
/// Of answers that are kept for further rules, and what each takes besides its text.
const MAX_KEPT_BYTES: usize = 1 << 20;
const ANSWER_BYTES: usize = 200;
/// Past this, Postgres is spared the printing.
const MAX_ZEROS: usize = 32 << 20;

pub struct Compiler {
    pool: Pool,
    case_maps: Mutex<HashMap<Collation, Arc<CaseMap>>>,
}

type Answer = Result<Option<String>, ProtocolError>;

impl Compiler {
    pub fn new(pool: Pool) -> Compiler {
        Compiler { pool, case_maps: Mutex::default() }
    }

    /// `answers` can be kept for further rules with the same claims. The error may be a [`ProtocolError`].
    pub async fn compile(
        &self,
        rule: &Rule,
        library: &SchemaObjects,
        identity: &Identity,
        answers: &mut Answers,
    ) -> Result<Arc<Program>> {
        rule.require_settings(&identity.settings, library)?;
        let user = identity.user();
        let size = |(question, answer): (&Question, &Answer)| match (question, answer) {
            (Question::ValueOf(sql), Ok(Some(text))) => ANSWER_BYTES + sql.len() + text.len(),
            (Question::ValueOf(sql) | Question::TypeOf(sql), _) => ANSWER_BYTES + sql.len(),
            (Question::CaseMap(_), _) => 0,
        };
        if answers.kept_bytes > MAX_KEPT_BYTES {
            (answers.constants, answers.kept_bytes) = Default::default();
        }
        loop {
            // A connection may bring a thousand rules.
            tokio::task::yield_now().await;
            let compile = || Program::compile(rule, library, answers);
            let questions = match offload(user, rule.text_bytes(), compile).await? {
                // The caller holds them all before any takes its share of the connection's allowance.
                Compiled::Done(program) => {
                    if answers.memory_bytes + program.memory_bytes > MAX_FILTER_BYTES_PER_CONNECTION
                    {
                        return Err(too_much_memory().into());
                    }
                    answers.memory_bytes += program.memory_bytes;
                    return Ok(program);
                }
                Compiled::Asking(questions) => questions,
            };
            let (lease, mut asked, mut texts) =
                (self.pool.lease(user).await?, Vec::new(), Vec::new());
            for question in questions {
                texts.push(match &question {
                    // The CASE keeps it from being evaluated.
                    Question::TypeOf(sql) => format!(
                        "pg_catalog.pg_typeof(case when false then {sql} end)::pg_catalog.oid"
                    ),
                    Question::ValueOf(sql) => sql.clone(),
                    Question::CaseMap(collation) => {
                        answers
                            .case_maps
                            .insert(collation.oid, self.case_map(&lease, collation).await?);
                        continue;
                    }
                });
                asked.push(question);
            }
            let values = answer(&lease, &texts, identity).await?;
            lease.release();
            let values = values.map_err(|ProtocolError { code, message }| {
                code.because(format!("{}: {message}", rule.places()))
            })?;
            answers.kept_bytes += asked.iter().zip(&values).map(size).sum::<usize>();
            answers.constants.extend(asked.into_iter().zip(values));
        }
    }

    async fn case_map(&self, session: &Session, collation: &Collation) -> Result<Arc<CaseMap>> {
        let mut known = self.case_maps.lock().await;
        if let Some(map) = known.get(collation) {
            return Ok(map.clone());
        }
        let clause = format!("collate {}", collation.sql_name());
        let sql = include_str!("case_map.sql").replace("collate COLLATION", &clause);
        let map = serde_json::from_str(session.row(&sql, &[]).await?.try_get(0)?)?;
        Ok(known.entry(collation.clone()).or_insert(map).clone())
    }
}

/// The inner error cannot be pinned on any one of the constants.
async fn answer(
    session: &Session,
    constants: &[String],
    identity: &Identity,
) -> Result<Result<Vec<Answer>, ProtocolError>> {
    match evaluate(session, constants, identity).await? {
        Ok(values) => Ok(Ok(values.into_iter().map(Ok).collect())),
        Err(refusal) if refusal.code == Code::TooLarge || constants.len() > MAX_SINGLE_TRIES => {
            Ok(Err(refusal))
        }
        Err(_) => {
            let tries = constants.chunks(1).map(|constant| evaluate(session, constant, identity));
            let outcomes = futures::future::try_join_all(tries).await?.into_iter();
            Ok(Ok(outcomes
                .map(|outcome| outcome.map(|mut values| values.pop().flatten()))
                .collect()))
        }
    }
}

async fn evaluate(
    session: &Session,
    constants: &[String],
    identity: &Identity,
) -> Result<Result<Vec<Option<String>>, ProtocolError>> {
    if constants.is_empty() {
        return Ok(Ok(Vec::new()));
    }
    let too_large = || Code::TooLarge.because("its constants are too large");
    let with_numbers =
        constants.iter().filter(|sql| sql.contains("json") || sql.contains("numeric"));
    if with_numbers.map(|sql| exponents(sql.bytes())).sum::<usize>() > MAX_ZEROS {
        return Ok(Err(too_large()));
    }
    // `%L` prints a value as the stream does, which `::text` does not, and tells null apart.
    let printed =
        constants.iter().map(|sql| format!("pg_catalog.format('%L', {sql}) collate \"C\""));
    let printed = printed.collect::<Vec<_>>().join(", ");
    // A few bytes such as `1e99999` can stand for a great many.
    let limit = (256 << 10) + 4 * (printed.len() + constants.len() * identity.claims.len());
    let sql = format!(
        "select texts from (select array[{printed}], $1::text offset 0) constants (texts)
         where pg_catalog.pg_column_size(texts) <= {limit}"
    );
    let claims = [Text::ascii_json(&identity.claims)];
    let mut begin = "begin read only; set local statement_timeout = '2s'".to_owned();
    if !identity.settings.is_empty() {
        begin += &format!("; select {}", Actor { role: "none", ..identity.actor() }.sql());
    }
    let rows = session.rows_rolled_back(&begin, &sql, &claims).await?;
    match rows.map(|mut rows| rows.pop()) {
        Ok(Some(row)) => {
            Ok(Ok(row.try_get::<_, Vec<&str>>(0)?.into_iter().map(unquoted).collect()))
        }
        Ok(None) => Ok(Err(too_large())),
        Err(error) => match error.downcast::<ServerError>()? {
            ServerError { code: SqlState::QUERY_CANCELED, .. } => {
                Ok(Err(Code::TooLarge.because("its constants take more than 2 s to work out")))
            }
            error => Ok(Err(super::refusal(&error).ok_or(error)?)),
        },
    }
}

fn unquoted(literal: &str) -> Option<String> {
    let text = literal.trim_start_matches('E').strip_prefix('\'')?.strip_suffix('\'')?;
    Some(text.replace("''", "'").replace("\\\\", "\\"))
}
