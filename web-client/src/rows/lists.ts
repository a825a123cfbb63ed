// The rows of a screen's subset, sorted out by their parents and with pending writes in their places.
// They are its own confirmed rows, even where another subset has later ones. No I/O.

import type { Row } from "../protocol.js";
import { getOrAdd } from "../util.js";
import { type Entry, shownAt } from "../writes/edits.js";
import { keyOf } from "./keys.js";
import { byTerms, placeFor } from "./order.js";
import type { LocalSubset } from "./subset.js";
import type { Shape } from "./table.js";
import { pendingTotals } from "./totals.js";

/** By owner, which is the values of `on` as text. */
export interface Lists {
  confirmed: Map<string, Row[]>;
  shown: Map<string, Row[]>;
  /** If each parent has at most one row, the place of each that is where the server put it, from 1. */
  places: Map<Row, number>;
}

/** `names` are the row's columns of `on`. A `numeric` may have other decimals in the parent. */
export function ownerOf({ on, columns }: Shape, row: Row, names: string[]): string {
  const key = keyOf(names, row);
  const isDecimal = key.includes(".") && columns.some((it) => on![it.name] && /^num/.test(it.type));
  return isDecimal ? key.replace(/(\.\d*[1-9])0+\b|\.0+\b/g, "$1") : key;
}

export function listsOf(subset: LocalSubset, entries: () => Iterable<Entry>): Lists {
  const { rows, table, request, limit = Infinity } = subset;
  const shape = subset.shape!;
  const names = Object.keys(shape.on ?? {});
  const pending = table.isOfTotals ? pendingTotals(subset, entries()) : pendingRows(subset);
  const compare = byTerms(shape.order ?? [], shape.columns);
  const confirmed = new Map<string, Row[]>();
  const shown = pending.size ? new Map<string, Row[]>() : confirmed;
  const places = new Map<Row, number>();
  for (const key of shape.order ? subset.order.keys : rows.keys()) {
    let row = rows.get(key)!;
    const owner = ownerOf(shape, row, names);
    getOrAdd(confirmed, owner, () => []).push(row);
    if (pending.has(key)) {
      const edited = pending.get(key);
      // Only Postgres is sure of the order, so a row stays where it is unless it must move.
      if (!edited || ownerOf(shape, edited, names) !== owner || compare(edited, row)) continue;
      pending.set(key, undefined);
      row = edited;
    }
    if (pending.size) getOrAdd(shown, owner, () => []).push(row);
    if (shape.single && shape.order) places.set(row, places.size + 1);
  }
  for (const row of pending.values()) {
    if (!row) continue;
    const owner = ownerOf(shape, row, names);
    const held = confirmed.get(owner) ?? [];
    const isBefore = request.offset && !(held[0] && compare(row, held[0]) >= 0);
    const isBeyond = held.length >= limit && !(held[0] && compare(row, held.at(-1)!) <= 0);
    const list = getOrAdd(shown, owner, () => []);
    if (!isBefore && !isBeyond) list.splice(placeFor(row, list, 0, compare), 0, row);
  }
  return { confirmed, shown, places };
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
