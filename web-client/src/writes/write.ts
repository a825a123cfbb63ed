// A write, as it is queued, stored and passed between tabs. These types are a stored format.

import type { ChangeRequest, Request, Row } from "../protocol.js";
import type { Failure } from "../types.js";

/** Its own fields are never sent. */
export interface Change extends ChangeRequest {
  /** The row that it started from. For an INSERT, the key that Postgres made. */
  base?: Row;
  /** The row was in no subset, so `base` is not to bring it into one. */
  unheld?: boolean;
  /** If the version that it names is a pending write's, the index of that write's change. */
  follows?: number;
}

export interface Write {
  id: string;
  /** The client that made it. */
  author?: string;
  /** Its place in the queue, and roughly the time at which it was made. */
  order: number;
  changes: Change[];
  /** The pending writes whose values it read or replaced. It fails if one of them does. */
  after: string[];
  /**
   * The writes that must be answered before it is sent: those in `after` whose failure the server would
   * not notice, and others whose version it names, which it must then replace.
   */
  waits: string[];
  /** It read values of those, which its own may be made from. */
  isComputed?: boolean;
  /** Its function stopped at a missing row, so its changes may not be all that it meant. */
  isPartial?: boolean;
  /** The first of the numbers that stand in for keys which the database will make. */
  placeholder: number;
  since?: number;
}

export interface FailedWrite {
  write: Write;
  failure: Failure;
}

export interface AcceptedWrite {
  write: Write;
  lsn: number;
}

export const toRequest = ({ id, changes, since }: Write): Request => ({
  type: "TXN",
  payload: {
    id,
    changes: changes.map(({ type, table, prior, post, check }) => ({
      type,
      table,
      prior,
      post,
      check,
    })),
    since,
  },
});
