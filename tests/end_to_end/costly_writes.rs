//! No write stops the server, fills the ledger, or holds up another user's.
