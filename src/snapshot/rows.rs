//! What Postgres answers, a row at a time.

use super::CopyDecoder;
use crate::log::Row;
use crate::offload::off_thread_if_large;
use crate::pool::{Lease, Pace};
use crate::postgres::explain;
use crate::postgres::value::RowEncoder;
use anyhow::{Context, Result};
use futures::TryStreamExt;
use std::pin::Pin;
use tokio_postgres::{CopyOutStream, SimpleQueryMessage, SimpleQueryRow, SimpleQueryStream};

/// For clients. `COPY` takes a round trip more than a query, and less for each row.
pub struct JsonRows {
    lines: Pin<Box<CopyOutStream>>,
    decoder: CopyDecoder,
    pace: Pace,
    last_bytes: usize,
}

/// As the log has them.
pub struct Rows {
    messages: Pin<Box<SimpleQueryStream>>,
    encoder: RowEncoder,
    max_bytes: usize,
    encoded: Vec<u8>,
    pace: Pace,
    last_bytes: usize,
}

/// What the statements before a query give, of which only the last row is of use.
pub struct Preamble {
    messages: Pin<Box<SimpleQueryStream>>,
    last: Option<SimpleQueryRow>,
}

impl JsonRows {
    pub(super) async fn of(lease: &Lease, sql: &str, decoder: CopyDecoder) -> Result<JsonRows> {
        let lines = lease.copy_out(&format!("copy ({sql}) to stdout")).await.map_err(explain)?;
        // Only now are the rows of an unfinished earlier query out of the way.
        Ok(JsonRows { lines: Box::pin(lines), decoder, pace: lease.pace(), last_bytes: 0 })
    }

    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        self.pace.used(std::mem::take(&mut self.last_bytes));
        let Some(line) = self.lines.try_next().await.map_err(explain)? else { return Ok(None) };
        self.last_bytes = line.len();
        let decoder = &mut self.decoder;
        Ok(Some(off_thread_if_large(line.len(), move || decoder.decode(&line))?))
    }
}

impl Preamble {
    /// So many of the statements give rows before the query does.
    pub(super) async fn of(lease: &Lease, statements: &str, selects: usize) -> Result<Preamble> {
        let mut messages = Box::pin(lease.simple_query_raw(statements).await.map_err(explain)?);
        let (mut results, mut last) = (0, None);
        while results <= selects {
            match messages.try_next().await.map_err(explain)?.context("a query gave no result")? {
                SimpleQueryMessage::RowDescription(_) => results += 1,
                SimpleQueryMessage::Row(row) => last = Some(row),
                _ => {}
            }
        }
        Ok(Preamble { messages, last })
    }

    pub(super) fn value(&self) -> Result<&str> {
        self.last.as_ref().and_then(|row| row.get(0)).context("Postgres returned no value")
    }

    pub(super) fn rows(self, lease: &Lease, encoder: RowEncoder, max_bytes: usize) -> Rows {
        let (messages, pace) = (self.messages, lease.pace());
        Rows { messages, encoder, max_bytes, encoded: Vec::new(), pace, last_bytes: 0 }
    }
}

impl Rows {
    pub async fn next(&mut self) -> Result<Option<Row<'_>>> {
        self.pace.used(std::mem::take(&mut self.last_bytes));
        let row = loop {
            match self.messages.try_next().await.map_err(explain)? {
                Some(SimpleQueryMessage::Row(row)) => break row,
                Some(_) => {}
                None => return Ok(None),
            }
        };
        let texts = (0..row.len()).map(|at| row.try_get(at)).collect::<Result<Vec<_>, _>>()?;
        // As the message was counted.
        self.last_bytes = 2 + texts.iter().map(|text| 4 + text.map_or(0, str::len)).sum::<usize>();
        let values = texts.into_iter().map(|text| text.map(str::as_bytes));
        let Rows { encoder, max_bytes, encoded, last_bytes, .. } = self;
        encoded.clear();
        off_thread_if_large(*last_bytes, || {
            Row::write_within(*max_bytes, encoder, values, encoded)
        })?;
        Ok(Some(Row::read(&mut self.encoded.as_slice())?))
    }
}
