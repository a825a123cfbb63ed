// What a tab holds of one subset.

import { Listeners } from "../listeners.js";
import type { Condition, LastTxn, Row, Subset } from "../protocol.js";
import type { Problem, SubsetState } from "../types.js";
import { rowSets } from "./definition.js";
import { RowSet } from "./listing.js";
import type { Shape, Table } from "./table.js";

/** What must be saved with a subset's rows in order to resume. */
export interface Bookmark {
  shape: Shape;
  condition?: Condition;
  handle?: string;
  /** The rows are exact here. */
  lsn: number;
  last?: LastTxn;
}

/** A `SNAPSHOT`, or with `fill` an `ALTER`. */
export interface LoadPart {
  gone?: Row[];
  rows?: Row[];
  fill?: Row;
}

/** What has come since the last `READY`. It is shown at the next one. */
export interface Load {
  shape?: Shape;
  /** Rows that are not among the `parts` go. */
  isWhole?: boolean;
  parts: LoadPart[];
}

export class LocalSubset {
  /** Its name on the wire. No later subscription gets it, so none is misled by late messages. */
  readonly id: string;
  readonly definition: string;
  readonly request: Subset;
  readonly table: Table;
  /** A list of just itself, which all rows that no other subset has can share. */
  readonly alone: readonly LocalSubset[] = [this];
  readonly listeners = new Listeners<void>();

  /** Confirmed rows, by key. */
  readonly rows = new Map<string, Row>();
  shape: Shape | undefined;
  condition: Condition | undefined;
  /** Whether `rows` is a whole copy. */
  isLoaded = false;
  handle: string | undefined;
  lsn = 0;
  last: LastTxn | undefined;
  /** A stale subset stays at its `lsn`. The others follow the stream. */
  phase: "stale" | "resuming" | "live" = "stale";
  /** The rows include each of our writes up to this LSN. */
  covers = 0;
  load: Load | undefined;

  error: Problem | undefined;
  /** How often it has been refused in a row. */
  refusals = 0;
  /** The timers of its next try, and of its end once no one subscribes to it. */
  retry: ReturnType<typeof setTimeout> | undefined;
  expiry: ReturnType<typeof setTimeout> | undefined;
  /** Whether the present connection has it. */
  isAsked = false;
  /** The server is not asked until the store has said what it has. */
  isRestoring = false;

  /** Keys whose rows the store lacks, once the store has any. */
  unsaved: Set<string> | undefined;
  /** The LSN at which a row last changed. */
  changedAt = 0;

  /** The rows that the app sees in it. */
  readonly shown = new RowSet(() => this.#shownRows());

  #state: SubsetState<Row> | undefined;

  constructor(id: string, definition: string, tableOf: (name: string) => Table) {
    this.id = id;
    this.definition = definition;
    this.request = JSON.parse(definition) as Subset;
    this.table = tableOf(this.request.table);
  }

  /** The same object until `outdate`. Its rows are listed only when they are read. */
  get state(): SubsetState<Row> {
    if (this.#state) return this.#state;
    const { shown } = this;
    let rows: readonly Row[] | undefined;
    this.#state = {
      status: this.error ? "error" : this.phase === "live" ? "live" : "loading",
      loaded: this.isLoaded,
      error: this.error,
      key: this.shape?.key ?? NONE,
      columns: this.shape?.columns ?? NONE,
      get rows() {
        return (rows ??= shown.rows);
      },
    };
    rowSets.set(this.#state, this.shown);
    return this.#state;
  }

  outdate(): void {
    this.#state = undefined;
  }

  /** `undefined` until there is a whole copy. */
  get bookmark(): Bookmark | undefined {
    const { shape, condition, handle, lsn, last } = this;
    return shape && this.isLoaded ? { shape, condition, handle, lsn, last } : undefined;
  }

  #shownRows(): Row[] {
    const { slots, edits } = this.table;
    // Where it has much of its table, going through that is quicker than looking up each key.
    const candidates =
      4 * this.rows.size > slots.size
        ? slots.values()
        : [...new Set([...this.rows.keys(), ...edits.keys()])].map((key) => slots.get(key));
    const rows: Row[] = [];
    for (const slot of candidates) if (slot?.members.includes(this)) rows.push(slot.row!);
    return rows;
  }
}

const NONE: readonly never[] = [];
