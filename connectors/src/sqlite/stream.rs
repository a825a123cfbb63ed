//! The subscription's socket, and what has arrived on it but is not saved yet.

use crate::progress::Progress;
use crate::spool::Spool;
use anyhow::Result;
use pgwake_protocol::{Reset, TableName};
use std::collections::BTreeMap;
use std::path::Path;

pub struct Stream {
    pub link: pgwake_client::Connection,
    pub loads: BTreeMap<TableName, Load>,
    pub transactions: Option<Spool>,
    pub is_inside_a_transaction: bool,
    pub progress: Option<Progress>,
}

pub struct Load {
    /// Without one, the frames amend the rows that are there.
    pub reset: Option<Reset>,
    pub frames: Spool,
    pub rows: usize,
}

impl Stream {
    pub async fn frame(&mut self) -> Result<pgwake_client::Frame> {
        Ok(self.link.frame().await?)
    }
}

impl Load {
    pub fn new(reset: Option<Reset>, folder: &Path) -> Load {
        Load { reset, frames: Spool::new(folder), rows: 0 }
    }
}
