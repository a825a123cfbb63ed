// Arrays of rows that follow a changing set. After a few changes, the next array is a copy of the
// last one with those changes made in it, so no other row is looked at.

import type { Row } from "../protocol.js";

/** With more changes than this, one pass over all rows is quicker than a search for each. */
export const FEW_CHANGES = 64;
const MAX_JOURNAL = 8_192;

/** `prior` is absent for a row that came, and `post` for one that went. */
export interface Replacement {
  prior?: Row;
  post?: Row;
}

/** A set of rows, with its latest changes. */
export class RowSet {
  /** The number of changes so far. */
  version = 0;
  readonly all: () => Row[];
  /** Absent until someone needs it. */
  #journal: Replacement[] | undefined;
  #listed: readonly Row[] = [];
  #listedAt = 0;
  #readAt = 0;

  constructor(all: () => Row[]) {
    this.all = all;
  }

  /** The same array until they change. */
  get rows(): readonly Row[] {
    const changes = this.changesSince(this.#listedAt);
    const isFew = changes && changes.length <= FEW_CHANGES;
    const rows = isFew ? withChanges(this.#listed, changes) : this.all();
    this.#listedAt = this.version;
    return (this.#listed = changes?.length === 1 ? rows : earlierIfSame(rows, this.#listed));
  }

  note(prior: Row | undefined, post: Row | undefined): void {
    this.version++;
    if (this.#journal?.push({ prior, post }) !== MAX_JOURNAL) return;
    // In a large load, keeping it up would only make garbage.
    const isRead = this.version - this.#readAt < MAX_JOURNAL / 2;
    this.#journal = isRead ? this.#journal.slice(MAX_JOURNAL / 2) : undefined;
  }

  /** `undefined` if they are not known. */
  changesSince(version: number): Replacement[] | undefined {
    this.#readAt = this.version;
    const journal = (this.#journal ??= []);
    const start = journal.length - (this.version - version);
    return start < 0 ? undefined : journal.slice(start);
  }
}

/** A changed row keeps its place, and a new one comes last. `rows` itself if none concerns it. */
export function withChanges(rows: readonly Row[], changes: readonly Replacement[]): readonly Row[] {
  let copy: Row[] | undefined;
  for (const { prior, post } of changes) {
    const place = prior ? (copy ?? rows).indexOf(prior) : -1;
    if (place >= 0) (copy ??= rows.slice()).splice(place, 1, ...(post ? [post] : []));
    else if (post && copy) copy.push(post);
    // Pushing onto a fresh copy would copy it again.
    else if (post) copy = rows.concat([post]);
  }
  return copy ?? rows;
}

export function earlierIfSame(rows: readonly Row[], earlier: readonly Row[]): readonly Row[] {
  if (rows === earlier || rows.length !== earlier.length) return rows;
  return rows.every((row, place) => row === earlier[place]) ? earlier : rows;
}
