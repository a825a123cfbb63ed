// The rows of a screen's subset, sorted out by their parents and with pending writes in their places.
// They are its own confirmed rows, even where another subset has later ones. No I/O.

import type { Row } from "../protocol.js";
import { getOrAdd } from "../util.js";
import { keyOf } from "./keys.js";
import { byTerms, type Compare, placeFor } from "./order.js";
import type { LocalSubset } from "./subset.js";
import type { Shape } from "./table.js";

/** What pending writes do to a subset. An owner is the values of `on`, as text. */
export interface Pending {
  update: () => void;
  /** By key, what becomes of the `held` rows that change, and the rows that may join them. */
  of: (owner: string, held: string[]) => Map<string, Row | undefined>;
}

/** `names` are the row's columns of `on`. A `numeric` may have other decimals in the parent. */
export function ownerOf({ on, columns }: Shape, row: Row, names = Object.keys(on ?? {})): string {
  const key = keyOf(names, row);
  const isDecimal = key.includes(".") && columns.some((it) => on![it.name] && /^num/.test(it.type));
  return isDecimal ? key.replace(/(\.\d*[1-9])0+\b|\.0+\b/g, "$1") : key;
}

/** Good until the subset is outdated. */
export class Lists {
  /** Keys, by owner. */
  readonly confirmed = new Map<string, string[]>();
  /** If each parent has at most one row, the place of each that is where the server put it, from 1. */
  readonly places = new Map<Row, number>();
  readonly #placesByKey = new Map<string, number>();
  readonly #shown = new Map<string, Row[]>();
  readonly #subset: LocalSubset;
  readonly #pending: Pending;
  readonly #compare: Compare<Row>;

  constructor(subset: LocalSubset, pending: Pending) {
    const { rows, shape } = subset;
    const { order, columns, on, single } = shape!;
    const names = Object.keys(on ?? {});
    this.#subset = subset;
    this.#pending = pending;
    this.#compare = byTerms(order ?? [], columns);
    pending.update();
    for (const key of order ? subset.order.keys : rows.keys()) {
      getOrAdd(this.confirmed, ownerOf(shape!, rows.get(key)!, names), () => []).push(key);
      if (single && order) this.#placesByKey.set(key, this.#placesByKey.size + 1);
    }
  }

  of(owner: string): Row[] {
    return getOrAdd(this.#shown, owner, () => this.#list(owner));
  }

  #list(owner: string): Row[] {
    const { rows, request, shape, limit = Infinity } = this.#subset;
    const compare = this.#compare;
    const held = this.confirmed.get(owner) ?? [];
    const pending = this.#pending.of(owner, held);
    const isOwn = (row: Row | undefined): row is Row => !!row && ownerOf(shape!, row) === owner;
    const list: Row[] = [];
    for (const key of held) {
      let row = rows.get(key)!;
      if (pending.has(key)) {
        const edited = pending.get(key);
        // Only Postgres is sure of the order, so a row stays where it is unless it must move.
        if (!isOwn(edited) || compare(edited, row)) continue;
        pending.delete(key);
        row = edited;
      }
      list.push(row);
      if (this.#placesByKey.size) this.places.set(row, this.#placesByKey.get(key)!);
    }
    const [first, last] = [rows.get(held[0]!), rows.get(held.at(-1)!)];
    for (const row of [...pending.values()].filter(isOwn)) {
      const isBefore = request.offset && !(first && compare(row, first) >= 0);
      const isBeyond = held.length >= limit && !(last && compare(row, last) <= 0);
      if (!isBefore && !isBeyond) list.splice(placeFor(row, list, 0, compare), 0, row);
    }
    return list;
  }
}
