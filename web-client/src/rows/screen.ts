// A subset with a window, related rows or totals, and its descendants. All are from one position. No I/O.

import type { Row } from "../protocol.js";
import type { Part } from "./part.js";
import type { LocalSubset } from "./subset.js";
import type { Entries } from "./totals.js";

/** The server's. */
const MAX_LIMIT = 100_000;

export interface ScreenEvents {
  entries: () => Entries;
  /** Its first subset has another `limit`. */
  widened: (first: LocalSubset) => void;
  /** What it shows of this subset depends on others. */
  borrowed: (subset: LocalSubset) => void;
}

export class Screen {
  /** Parents come first. */
  readonly subsets: LocalSubset[] = [];
  readonly events: ScreenEvents;
  /** The app's `limit`. The server is asked for one row more, which tells whether there are more. */
  #pageSize: number | undefined;

  constructor(events: ScreenEvents) {
    this.events = events;
  }

  add(subset: LocalSubset): void {
    const { request } = subset;
    if (!this.subsets.length && request.limit !== undefined) this.#pageSize = request.limit++;
    this.subsets.push(subset);
  }

  /** The store can have its subsets from different moments. */
  get isLoaded(): boolean {
    return this.subsets.every(({ isLoaded, lsn }) => isLoaded && lsn === this.#first.lsn);
  }

  get rows(): readonly Row[] {
    return this.isLoaded ? this.#top.rowsOf({}, this.#size) : [];
  }

  get hasMore(): boolean {
    const { rows, table } = this.#first;
    const mayHavePending = table.edits.size || table.isOfTotals;
    const size = this.#size;
    return this.isLoaded && (rows.size > size || (!!mayHavePending && this.#top.count > size));
  }

  readonly loadMore = (count?: number): void => {
    const { request } = this.#first;
    // It may be given to `onClick` as it is.
    const more = typeof count === "number" ? Math.ceil(count) : this.#pageSize!;
    const limit = Math.min(this.#size + more + 1, MAX_LIMIT - (request.offset ?? 0));
    if (!this.hasMore || !(limit > request.limit!)) return;
    request.limit = limit;
    this.events.widened(this.#first);
  };

  get #first(): LocalSubset {
    return this.subsets[0]!;
  }

  get #top(): Part {
    return this.#first.part!;
  }

  /** How many rows it shows at most. It waits for a wider window only if the server has more. */
  get #size(): number {
    const { limit = Infinity, request, rows } = this.#first;
    return Math.min(rows.size < limit ? Infinity : limit, request.limit ?? Infinity) - 1;
  }
}
