// A subset with a window, related rows or totals, as the app sees it: in order, nested, and under the
// pending writes. Each part has its own confirmed rows, and all are from one position. No I/O.

import { isEqual } from "../json.js";
import type { Row } from "../protocol.js";
import { getOrAdd } from "../util.js";
import { type Entry, shownAt } from "../writes/edits.js";
import { originals } from "../writes/reads.js";
import { TARGET } from "./definition.js";
import { keyOf, omit } from "./keys.js";
import { earlierIfSame } from "./listing.js";
import { byTerms, placeFor } from "./order.js";
import type { LocalSubset } from "./subset.js";
import { noTotals, pendingTotals } from "./totals.js";
import { verdictOn } from "./view.js";

const NO_ROWS: readonly Row[] = [];

export interface ScreenEvents {
  /** The writes that some subset does not include yet. */
  entries: () => Iterable<Entry>;
  /** Its first subset has another `limit`. */
  widened: (first: LocalSubset) => void;
}

export class Part {
  readonly subset: LocalSubset;
  readonly parent: Part | undefined;
  readonly children = new Map<string, Part>();
  /** By the values of `on`. `undefined` until they are needed again. */
  lists: Map<string, Row[]> | undefined;
  /** What the app was last given for each of those, with whether that still holds. */
  results = new Map<string, { rows: readonly Row[]; version: number }>();
  /** What it was given for each row. */
  readonly nested = new WeakMap<Row, Row>();
  /** Counts the changes to it and to its descendants. */
  version = 0;

  constructor(subset: LocalSubset, parent?: Part) {
    this.subset = subset;
    this.parent = parent;
  }
}

export class Screen {
  /** Parents come first. */
  readonly subsets: LocalSubset[] = [];
  readonly #parts = new Map<LocalSubset, Part>();
  readonly #events: ScreenEvents;
  /** The app's `limit`. The server is asked for one row more, which tells whether there are more. */
  #pageSize: number | undefined;

  constructor(events: ScreenEvents) {
    this.#events = events;
  }

  add(subset: LocalSubset, parent?: Part): Part {
    const part = new Part(subset, parent);
    const { request } = subset;
    if (!parent && request.limit !== undefined) this.#pageSize = request.limit++;
    request.parent = parent?.subset.id;
    subset.screen = this;
    this.subsets.push(subset);
    this.#parts.set(subset, part);
    return part;
  }

  outdate(subset: LocalSubset): void {
    let part = this.#parts.get(subset);
    part!.lists = undefined;
    for (; part; part = part.parent) part.version++;
  }

  /** The store can have its subsets from different moments. */
  get isLoaded(): boolean {
    return this.subsets.every(({ isLoaded, lsn }) => isLoaded && lsn === this.#first.lsn);
  }

  get rows(): readonly Row[] {
    return this.isLoaded ? this.#result(this.#parts.get(this.#first)!, {}) : NO_ROWS;
  }

  get hasMore(): boolean {
    return this.isLoaded && this.#first.rows.size > this.#size;
  }

  readonly loadMore = (count?: number): void => {
    const { request } = this.#first;
    // It may be given to `onClick` as it is.
    const limit = this.#size + (typeof count === "number" ? Math.ceil(count) : this.#pageSize!) + 1;
    if (!this.hasMore || !(limit > request.limit!)) return;
    request.limit = limit;
    this.#events.widened(this.#first);
  };

  get #first(): LocalSubset {
    return this.subsets[0]!;
  }

  /** How many rows it shows at most. */
  get #size(): number {
    const { limit = Infinity, request } = this.#first;
    return Math.min(limit, request.limit ?? Infinity) - 1;
  }

  /** The same array until the rows that this parent has in the part change. */
  #result(part: Part, parent: Row): readonly Row[] {
    const { shape, request } = part.subset;
    const names = Object.values(shape!.on ?? {});
    if (names.some((name) => (parent[name] ?? null) === null)) return NO_ROWS;
    const key = keyOf(names, parent);
    const result = getOrAdd(part.results, key, () => ({ rows: NO_ROWS, version: -1 }));
    if (result.version === part.version) return result.rows;
    const list = (part.lists ??= this.#list(part)).get(key) ?? heldElsewhere(part, parent, key);
    let rows = list
      .slice(0, part.parent ? request.limit : this.#size)
      .map((row) => this.#nest(part, row));
    const target = part.children.get(TARGET)?.subset;
    if (target) {
      rows = rows.map((row) => row[TARGET] as Row).filter((row) => row);
      const { order, columns } = target.shape!;
      if (order) rows = rows.sort(byTerms(order, columns)).slice(0, target.request.limit);
    }
    result.version = part.version;
    return (result.rows = earlierIfSame(rows, result.rows));
  }

  /** The same object until the row or one of its children changes. */
  #nest(part: Part, row: Row): Row {
    const { shape, table } = part.subset;
    const isTotal = table.isOfTotals && part.parent;
    if (!part.children.size && !isTotal) return row;
    const earlier = part.nested.get(row);
    const children: Row = {};
    let isSame = !!earlier;
    for (const [name, child] of part.children) {
      const rows = this.#result(child, row);
      const { shape, table } = child.subset;
      const isSingle = shape!.single && !child.children.has(TARGET);
      children[name] = !isSingle
        ? rows
        : (rows[0] ?? (table.isOfTotals ? noTotals(child.subset) : null));
      isSame &&= children[name] === earlier![name];
    }
    if (isSame) return earlier!;
    const own = isTotal ? omit(row, Object.keys(shape!.on!)) : row;
    const nested = Object.freeze({ ...own, ...children });
    // So that a write can be given it in place of the row.
    originals.set(nested, row);
    part.nested.set(row, nested);
    return nested;
  }

  #list(part: Part): Map<string, Row[]> {
    const { subset } = part;
    const { shape, rows, table, request, limit = Infinity } = subset;
    const { on = {}, order, columns } = shape!;
    const names = Object.keys(on);
    const pending = table.isOfTotals
      ? pendingTotals(subset, this.#events.entries())
      : pendingRows(subset);
    const compare = byTerms(order ?? [], columns);
    const lists = new Map<string, Row[]>();
    const confirmed = new Map<string, Row[]>();
    for (const key of order ? subset.order.keys : rows.keys()) {
      let row: Row | undefined = rows.get(key)!;
      const owner = keyOf(names, row);
      if (pending.size) getOrAdd(confirmed, owner, () => []).push(row);
      if (pending.has(key)) {
        const edited = pending.get(key);
        // Only Postgres is sure of the order, so a row stays where it is unless it must move.
        row =
          edited && keyOf(names, edited) === owner && !compare(edited, row) ? edited : undefined;
        if (row) pending.set(key, undefined);
      }
      if (row) getOrAdd(lists, owner, () => []).push(row);
    }
    for (const row of pending.values()) {
      if (!row) continue;
      const owner = keyOf(names, row);
      const held = confirmed.get(owner) ?? [];
      const isBefore = request.offset && !(held[0] && compare(row, held[0]) >= 0);
      const isBeyond = held.length >= limit && !(held[0] && compare(row, held.at(-1)!) <= 0);
      const list = getOrAdd(lists, owner, () => []);
      if (!isBefore && !isBeyond) list.splice(placeFor(row, list, 0, compare), 0, row);
    }
    for (const key of part.results.keys()) if (!lists.has(key)) part.results.delete(key);
    return lists;
  }
}

/** By key, the rows that pending writes have changed. `undefined` for one that is not in the subset. */
function pendingRows(subset: LocalSubset): Map<string, Row | undefined> {
  const { table, covers } = subset;
  const pending = new Map<string, Row | undefined>();
  for (const key of table.edits.keys()) {
    const slot = table.slots.get(key);
    if (!shownAt(table, key, covers).length) continue;
    pending.set(key, slot?.members.includes(subset) ? slot.row : undefined);
  }
  return pending;
}

/** A pending write can make a parent name a row that only another subset has. */
function heldElsewhere({ subset, parent: above }: Part, parent: Row, key: string): Row[] {
  const { shape, table } = subset;
  const isByKey = above && isEqual(Object.keys(shape!.on!), shape!.key);
  const isEdited = isByKey && above.subset.table.edits.has(keyOf(above.subset.shape!.key, parent));
  const row = isEdited && table.row(key);
  return row && verdictOn(subset, row, []) ? [row] : [];
}
