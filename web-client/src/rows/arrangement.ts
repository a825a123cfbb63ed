// A set's rows, filtered and in order. After a change, only the changed rows are tested and placed.

import type { Row } from "../protocol.js";
import {
  earlierIfSame,
  FEW_CHANGES,
  type Replacement,
  type RowSet,
  withChanges,
} from "./listing.js";
import { type Compare, placeFor, placeOf } from "./order.js";

export type Filter = (row: Row) => unknown;

export class Arrangement {
  readonly #set: RowSet;
  readonly #compare: Compare<Row> | undefined;
  #filter: Filter | undefined;
  #rows: readonly Row[] = [];
  #version = -Infinity;

  constructor(set: RowSet, compare?: Compare<Row>) {
    this.#set = set;
    this.#compare = compare;
  }

  /** The same array until they change. */
  rows(filter?: Filter): readonly Row[] {
    const changes = this.#set.changesSince(this.#version);
    const followed = changes && filter === this.#filter && this.#follow(changes);
    const rows = followed || this.#listAfresh(filter);
    this.#rows = followed && changes.length === 1 ? rows : earlierIfSame(rows, this.#rows);
    this.#version = this.#set.version;
    this.#filter = filter;
    return this.#rows;
  }

  /** `undefined` if it is better to start afresh. */
  #follow(all: Replacement[]): readonly Row[] | undefined {
    const [filter, compare] = [this.#filter, this.#compare];
    const isFew = all.length <= FEW_CHANGES;
    if (!isFew && all.some(({ prior }) => prior)) return undefined;
    const changes = all.map(({ prior, post }) => ({
      prior,
      post: post && (!filter || filter(post)) ? post : undefined,
    }));
    if (!compare) return withChanges(this.#rows, changes);
    if (isFew) return withChangesInOrder(this.#rows, changes, compare);
    return merged(
      this.#rows,
      changes.map(({ post }) => post).filter((row) => !!row),
      compare,
    );
  }

  #listAfresh(filter: Filter | undefined): readonly Row[] {
    const rows = filter ? this.#set.all().filter(filter) : this.#set.all();
    if (!this.#compare) return rows;
    if (!this.#rows.length) return rows.sort(this.#compare);
    // Those that were listed before keep their order, with no comparing.
    const added = new Set(rows);
    const kept = this.#rows.filter((row) => added.delete(row));
    return merged(kept, [...added], this.#compare);
  }
}

function withChangesInOrder(
  rows: readonly Row[],
  changes: Replacement[],
  compare: Compare<Row>,
): readonly Row[] {
  let copy: Row[] | undefined;
  for (const { prior, post } of changes) {
    const from = prior ? placeOf(prior, copy ?? rows, compare) : -1;
    if (from < 0 && !post) continue;
    copy ??= rows.slice();
    if (from >= 0 && post && !compare(prior!, post)) {
      copy[from] = post;
      continue;
    }
    if (from >= 0) copy.splice(from, 1);
    if (post) copy.splice(placeFor(post, copy, 0, compare), 0, post);
  }
  return copy ?? rows;
}

function merged(sorted: readonly Row[], added: Row[], compare: Compare<Row>): Row[] {
  const rows: Row[] = [];
  let taken = 0;
  for (const row of added.sort(compare)) {
    const place = placeFor(row, sorted, taken, compare);
    while (taken < place) rows.push(sorted[taken++]!);
    rows.push(row);
  }
  return rows.concat(sorted.slice(taken));
}
