BEGIN IMMEDIATE;

CREATE TABLE pgwake_state (
  format INTEGER NOT NULL,
  -- 1 only inside the connector's own transactions.
  applying INTEGER NOT NULL DEFAULT 0,
  subject TEXT,
  -- The position, and the last transaction that was applied.
  lsn INTEGER,
  last_lsn INTEGER,
  last_time TEXT,
  -- When the position was last the server's, in seconds since 1970.
  synced_at INTEGER
);
INSERT INTO pgwake_state (format) VALUES (2);

CREATE TABLE pgwake_tables (
  name TEXT PRIMARY KEY,
  description TEXT NOT NULL,
  definition TEXT NOT NULL,
  triggers INTEGER NOT NULL,
  handle TEXT,
  -- Its own position, while syncs leave it out.
  parked_at INTEGER
);

-- The writes that have been sent, or are about to be, and have no answer.
CREATE TABLE pgwake_outbox (write TEXT NOT NULL, sent TEXT NOT NULL);

-- Accepted writes that the position may not have reached, in order. In tables without versions, each is
-- followed by the rows that it was the last to write.
CREATE TABLE pgwake_accepted (id TEXT PRIMARY KEY);

CREATE TABLE pgwake_keys (
  table_name TEXT NOT NULL,
  provisional INTEGER NOT NULL,
  -- NULL until the row is accepted, for a key that is not in the usual range.
  assigned INTEGER,
  PRIMARY KEY (table_name, provisional)
);

CREATE TABLE pgwake_conflicts (
  id INTEGER PRIMARY KEY,
  at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%f+00:00', 'now')),
  table_name TEXT NOT NULL,
  action TEXT NOT NULL,
  key TEXT NOT NULL,
  local_row TEXT,
  base_row TEXT,
  code TEXT NOT NULL,
  reason TEXT NOT NULL
);

COMMIT;
