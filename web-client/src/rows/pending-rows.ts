// The rows that pending writes put into a screen's subset, by owner and in order. No I/O.

import type { Row } from "../protocol.js";
import { getOrAdd } from "../util.js";
import { shownAt } from "../writes/edits.js";
import { keyOf } from "./keys.js";
import { ownerOf, type Pending } from "./lists.js";
import { byTerms, placeFor, placeOf } from "./order.js";
import type { LocalSubset } from "./subset.js";
import { Touched } from "./touched.js";

export class PendingRows implements Pending {
  /** Keys. */
  readonly touched = new Touched<string>();
  readonly #subset: LocalSubset;
  readonly #byKey = new Map<string, Row>();
  readonly #byOwner = new Map<string, Row[]>();

  constructor(subset: LocalSubset) {
    this.#subset = subset;
  }

  update(): void {
    const subset = this.#subset;
    const { table, shape } = subset;
    const touched = this.touched.take(subset);
    if (!touched) for (const map of [this.#byKey, this.#byOwner]) map.clear();
    const compare = byTerms(shape!.order ?? [], shape!.columns);
    for (const key of touched ?? table.edits.keys()) {
      const prior = this.#byKey.get(key);
      const post = table.edits.has(key) ? this.#shown(key) : undefined;
      const [from, to] = [prior, post].map((row) => row && ownerOf(shape!, row));
      const left = this.#byOwner.get(from!);
      const place = left && placeOf(prior!, left, compare);
      if (post) this.#byKey.set(key, post);
      else this.#byKey.delete(key);
      if (left && from === to && !compare(prior!, post!)) {
        left[place!] = post!;
        continue;
      }
      left?.splice(place!, 1);
      if (!left?.length) this.#byOwner.delete(from!);
      const joined = post && getOrAdd(this.#byOwner, to!, () => []);
      joined?.splice(placeFor(post!, joined, 0, compare), 0, post!);
    }
  }

  of(owner: string, held: string[]): Map<string, Row | undefined> {
    const { table, covers, request, rows, shape } = this.#subset;
    const sorted = this.#byOwner.get(owner) ?? [];
    const first = request.offset && rows.get(held[0]!);
    const start = first ? placeFor(first, sorted, 0, byTerms(shape!.order!, shape!.columns)) : 0;
    const near = sorted.slice(start, start + (request.limit ?? Infinity));
    const keys = table.edits.size ? [...held, ...near.map((row) => keyOf(shape!.key, row))] : [];
    const edited = keys.filter((key) => table.edits.has(key) && shownAt(table, key, covers).length);
    return new Map(edited.map((key) => [key, this.#shown(key)]));
  }

  #shown(key: string): Row | undefined {
    const slot = this.#subset.table.slots.get(key);
    return slot?.members.includes(this.#subset) ? slot.row : undefined;
  }
}
