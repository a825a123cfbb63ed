// One subset of a screen as the app sees it: for each parent, in order, and with its children in its
// rows. What has not changed stays the same object. No I/O.

import { isEqual } from "../json.js";
import type { Row } from "../protocol.js";
import { originals } from "../writes/reads.js";
import { TARGET } from "./definition.js";
import { keyOf, omit } from "./keys.js";
import { earlierIfSame } from "./listing.js";
import { Lists, ownerOf } from "./lists.js";
import { byTerms, placeFor } from "./order.js";
import { PendingRows } from "./pending-rows.js";
import type { Screen } from "./screen.js";
import type { LocalSubset } from "./subset.js";
import type { Table } from "./table.js";
import { noTotals, PendingTotals } from "./totals.js";
import { verdictOn } from "./view.js";

const NO_ROWS: readonly Row[] = Object.freeze([]);

export class Part {
  readonly screen: Screen;
  readonly children = new Map<string, Part>();
  /** It has one of the two. */
  readonly pendingRows: PendingRows | undefined;
  readonly pendingTotals: PendingTotals | undefined;
  readonly #subset: LocalSubset;
  readonly #parent: Part | undefined;
  /** Its entry of `include`, and the table that this names. */
  readonly #asked: object;
  readonly #source: Table;
  /** `undefined` until they are needed again. */
  #cached: Lists | undefined;
  /** What the app was last given for each owner, and for each row. */
  readonly #results = new Map<string, { rows: readonly Row[]; version: number }>();
  readonly #nested = new WeakMap<Row, Row>();
  /** Counts the changes to it and to its descendants. */
  #version = 0;

  constructor(screen: Screen, subset: LocalSubset, asked: object, source: Table, parent?: Part) {
    this.screen = screen;
    this.#subset = subset;
    this.#asked = asked;
    this.#source = source;
    this.#parent = parent;
    if (subset.table.isOfTotals)
      this.pendingTotals = new PendingTotals(subset, screen.events.entries);
    else this.pendingRows = new PendingRows(subset);
    subset.request.parent = parent && parent.#subset.id;
    screen.add(subset);
  }

  outdate(): void {
    this.#cached = undefined;
    // eslint-disable-next-line @typescript-eslint/no-this-alias
    for (let part: Part | undefined = this; part; part = part.#parent) part.#version++;
  }

  /** Of its rows, if it has no parent. */
  get count(): number {
    return this.#lists.of(this.#ownerFor({})).length;
  }

  /** The same array until they change. */
  rowsOf(parent: Row, limit?: number): readonly Row[] {
    const owner = this.#ownerFor(parent);
    return (this.#isNew(parent, owner) && this.#borrow(owner)) || this.#rowsOwnedBy(owner, limit);
  }

  #rowsOwnedBy(owner: string, limit = this.#subset.request.limit): readonly Row[] {
    const list = this.#lists.of(owner);
    if (!list.length) return NO_ROWS;
    const earlier = this.#results.get(owner);
    if (earlier?.version === this.#version) return earlier.rows;
    const nested = list.slice(0, limit).map((row) => this.#nest(row));
    const target = this.children.get(TARGET);
    const rows = earlierIfSame(
      target ? target.#reachedBy(nested) : nested,
      earlier?.rows ?? NO_ROWS,
    );
    this.#results.set(owner, { rows: Object.freeze(rows), version: this.#version });
    return rows;
  }

  get #lists(): Lists {
    if (this.#cached) return this.#cached;
    const lists = new Lists(this.#subset, (this.pendingRows ?? this.pendingTotals)!);
    for (const owner of this.#results.keys())
      if (!lists.confirmed.has(owner) && !lists.of(owner).length) this.#results.delete(owner);
    return (this.#cached = lists);
  }

  #ownerFor(parent: Row): string {
    const shape = this.#subset.shape!;
    return ownerOf(shape, parent, Object.values(shape.on ?? {}));
  }

  #nest(row: Row): Row {
    const isTotal = this.#subset.table.isOfTotals && this.#parent;
    if (!this.children.size && !isTotal) return row;
    const earlier = this.#nested.get(row);
    const children: Row = {};
    let isSame = !!earlier;
    for (const [name, child] of this.children) {
      const rows = child.rowsOf(row);
      const subset = child.#subset;
      const isSingle = subset.shape!.single && !child.children.has(TARGET);
      children[name] = isSingle
        ? (rows[0] ?? (subset.table.isOfTotals ? noTotals(subset) : null))
        : rows;
      isSame &&= children[name] === earlier![name];
    }
    if (isSame) return earlier!;
    const own = isTotal ? omit(row, Object.keys(this.#subset.shape!.on!)) : row;
    const nested = Object.freeze({ ...own, ...children });
    // So that a write can be given it in place of the row.
    originals.set(nested, row);
    this.#nested.set(row, nested);
    return nested;
  }

  /** Its rows that these rows of a join table lead to. The server orders them across all parents. */
  #reachedBy(links: Row[]): Row[] {
    const rows = links.flatMap((link) => (link[TARGET] ?? []) as Row[]);
    const { shape, request } = this.#subset;
    if (!shape!.order) return rows;
    const { places } = this.#lists;
    const placeOf = (row: Row): number | undefined => places.get(originals.get(row) ?? row);
    const sorted = rows.filter(placeOf).sort((a, b) => placeOf(a)! - placeOf(b)!);
    for (const row of rows.filter((row) => !placeOf(row))) {
      sorted.splice(placeFor(row, sorted, 0, byTerms(shape!.order, shape!.columns)), 0, row);
    }
    return sorted.slice(0, request.limit);
  }

  /** Whether only a pending write makes this row a parent with that value. */
  #isNew(parent: Row, owner: string): boolean {
    const above = this.#parent && this.#parent.#subset;
    if (!above?.table.edits.size) return false;
    const confirmed = above.rows.get(keyOf(above.shape!.key, parent));
    return !confirmed || this.#ownerFor(confirmed) !== owner;
  }

  /** The server has not been asked for such a parent's rows, but another subset may have them. */
  #borrow(owner: string): readonly Row[] | undefined {
    const { shape, table } = this.#subset;
    this.screen.events.borrowed(this.#subset);
    for (const { part: twin } of [...this.#source.subsets, ...this.#source.totals]) {
      const isTwin =
        twin?.screen.isLoaded &&
        isEqual([twin.#asked, twin.#subset.shape!.on], [this.#asked, shape!.on]);
      if (isTwin && twin.#lists.confirmed.has(owner)) return twin.#rowsOwnedBy(owner);
    }
    const row =
      !table.isOfTotals && isEqual(Object.keys(shape!.on!), shape!.key) && table.row(owner);
    return row && verdictOn(this.#subset, row, []) ? [this.#nest(row)] : undefined;
  }
}
