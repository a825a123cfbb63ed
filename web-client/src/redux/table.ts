// A table in Redux's state. Apps see a plain object by key, yet a change does not copy every key: each
// version shares all but the changed chunks with the one before.

import type { Row } from "../protocol.js";
import { FEW_CHANGES, type Replacement, withChanges } from "../rows/listing.js";
import { getOrAdd } from "../util.js";

const CHUNK = 256;

export type RowsByKey = Record<string, Row>;
type Chunk = (Row | undefined)[];

const versions = new WeakMap<object, TableVersion>();

export class TableVersion {
  /** Shared by all versions, which only add to it. */
  #places = new Map<string, number>();
  #chunks: Chunk[] = [];
  #size = 0;
  /** An earlier version's rows, and the changes since. */
  #listed: { rows: readonly Row[]; changes: Replacement[] } | undefined;

  /** `rows` may also be a plain object, as in a state that the app has saved and loaded. */
  static of(rows: RowsByKey): TableVersion {
    let version = versions.get(rows);
    if (!version) versions.set(rows, (version = new TableVersion().with(Object.entries(rows))));
    return version;
  }

  get list(): readonly Row[] {
    const listed = this.#listed;
    const rows = listed
      ? withChanges(listed.rows, listed.changes)
      : ([] as Chunk).concat(...this.#chunks).filter((row) => !!row);
    this.#listed = { rows, changes: [] };
    return rows;
  }

  get(key: string): Row | undefined {
    const place = this.#places.get(key) ?? -1;
    return this.#chunks[Math.floor(place / CHUNK)]?.[place % CHUNK];
  }

  /** Itself if nothing changes. */
  with(entries: [key: string, row: Row | undefined][]): TableVersion {
    const next = new TableVersion();
    next.#places = this.#places;
    next.#chunks = this.#chunks.slice();
    next.#size = this.#size;
    const copied = new Map<number, Chunk>();
    const changes: Replacement[] = [];
    for (const [key, post] of entries) {
      const prior = next.get(key);
      if (prior === post) continue;
      if (!next.#places.has(key)) next.#places.set(key, next.#places.size);
      const place = next.#places.get(key)!;
      const index = Math.floor(place / CHUNK);
      const chunk = getOrAdd(copied, index, () => this.#chunks[index]?.slice() ?? []);
      chunk[place % CHUNK] = post;
      next.#chunks[index] = chunk;
      next.#size += +!!post - +!!prior;
      changes.push({ prior, post });
    }
    if (!changes.length) return this;
    // The keys of rows that have gone would pile up.
    if (next.#places.size > 2 * next.#size + CHUNK) return new TableVersion().with(next.#entries());
    const listed = this.#listed;
    if (listed && listed.changes.length + changes.length <= FEW_CHANGES) {
      next.#listed = { rows: listed.rows, changes: [...listed.changes, ...changes] };
    }
    return next;
  }

  /** It gets its properties only when something looks at all of them. */
  toObject(): RowsByKey {
    // With no prototype, since a key may be any text.
    const rows = Object.create(null) as RowsByKey;
    let isFilled = false;
    const filled = (): RowsByKey => {
      if (!isFilled) for (const [key, row] of this.#entries()) rows[key] = row;
      isFilled = true;
      return rows;
    };
    const object = new Proxy(rows, {
      get: (_, key) => (typeof key === "string" ? this.get(key) : undefined),
      has: (_, key) => typeof key === "string" && !!this.get(key),
      ownKeys: () => Reflect.ownKeys(filled()),
      getOwnPropertyDescriptor: (_, key) => Reflect.getOwnPropertyDescriptor(filled(), key),
      preventExtensions: () => Reflect.preventExtensions(filled()),
    });
    versions.set(object, this);
    return object;
  }

  #entries(): [string, Row][] {
    return [...this.#places.keys()].flatMap((key): [string, Row][] => {
      const row = this.get(key);
      return row ? [[key, row]] : [];
    });
  }
}
