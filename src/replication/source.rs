//! What connections read from.

use crate::access::Signer;
use crate::catalog::CatalogSnapshot;
use crate::fanout::Fanout;
use crate::filter::Directory;
use crate::log::Log;
use std::sync::Arc;

/// One unbroken log of one history, in one epoch. When it ends, its connections end with it.
pub struct LogSource {
    pub log: Log,
    pub fanout: Fanout,
    pub signer: Signer,
    pub directory: Directory,
}

impl LogSource {
    pub fn new(log: Log, fanout: Fanout, signer: Signer) -> Arc<LogSource> {
        Arc::new(LogSource { log, fanout, signer, directory: Directory::default() })
    }

    /// A query can reach a database that was restarted or restored before the log tells of that.
    pub fn describes(&self, reading: &CatalogSnapshot) -> bool {
        reading.server.identity == Some(self.signer.identity())
    }
}
