//! How many connections there is room for. Clients never get the files that the log and the database need.

use anyhow::{Result, ensure};
use pgwake_protocol::{Code, ProtocolError};
use std::sync::Arc;
use tokio::sync::{Semaphore, SemaphorePermit};

/// For the log, the spools and the admin listener, besides the connections to the database.
const OWN_FILES: usize = 128;
/// For health checks, and for telling further clients that there is no room.
const SPARE_SOCKETS: usize = 64;

pub struct ConnectionLimit {
    /// A permit for each TCP connection, upgraded or not.
    pub sockets: Arc<Semaphore>,
    free: Semaphore,
    pub count: usize,
}

impl ConnectionLimit {
    pub fn new(wanted: usize, database_connections: usize) -> Result<ConnectionLimit> {
        let reserved = OWN_FILES + database_connections;
        let files = rlimit::increase_nofile_limit((reserved + SPARE_SOCKETS + 2 * wanted) as u64)?;
        let sockets = usize::try_from(files)?.saturating_sub(reserved).min(Semaphore::MAX_PERMITS);
        let count = wanted.min(sockets.saturating_sub(SPARE_SOCKETS));
        ensure!(count > 0, "this process may open only {files} files; raise `ulimit -n`");
        Ok(ConnectionLimit {
            sockets: Arc::new(Semaphore::new(sockets)),
            free: Semaphore::new(count),
            count,
        })
    }

    pub fn take(&self) -> Result<SemaphorePermit<'_>, ProtocolError> {
        self.free.try_acquire().map_err(|_| {
            let count = self.count;
            Code::Unavailable.because(format!("the server has its {count} connections; try later"))
        })
    }

    pub fn taken(&self) -> usize {
        self.count - self.free.available_permits()
    }
}
