// Which rows of a subset are on which page of the store. A change rewrites only its page. No I/O.

import type { Row } from "../protocol.js";
import { randomUuid } from "../util.js";

const PAGE_CHARACTERS = 32 << 10;

interface Page {
  id: number;
  keys: string[];
}

/** Rows to be written, as they were at one moment, and the pages that they replace. */
export interface Rewrite {
  keys: string[];
  rows: Row[];
  replaced: number[];
}

export class Pages {
  readonly slot: string;
  /** Names the save that the pages are as of. */
  revision = "";
  readonly #pageOf = new Map<string, Page>();
  /** It has room, so the next rewrite includes it. Otherwise small pages would pile up. */
  #lastPage: Page | undefined;
  #nextId = 0;

  constructor(slot = randomUuid().slice(-12)) {
    this.slot = slot;
  }

  /** For a page that has been read or written. */
  note(id: number, keys: string[], characters: number): void {
    const page = { id, keys };
    for (const key of keys) this.#pageOf.set(key, page);
    this.#nextId = Math.max(this.#nextId, id + 1);
    if (characters < PAGE_CHARACTERS / 2) this.#lastPage = page;
  }

  /** What it takes to save these keys. `undefined` if that is more than `maxRows`. */
  rewriteFor(
    changed: Set<string>,
    current: Map<string, Row>,
    maxRows: number,
  ): Rewrite | undefined {
    if (changed.size > maxRows) return undefined;
    const pages = new Set<Page>();
    const added: string[] = [];
    for (const key of changed) {
      const page = this.#pageOf.get(key);
      if (page) pages.add(page);
      else added.push(key);
    }
    if (changed.size && this.#lastPage) pages.add(this.#lastPage);
    const all = [...pages].flatMap(({ keys }) => keys).concat(added);
    if (all.length > maxRows) return undefined;
    if (changed.size) this.#lastPage = undefined;
    for (const key of changed) this.#pageOf.delete(key);
    const keys = all.filter((key) => current.has(key));
    return {
      keys,
      rows: keys.map((key) => current.get(key)!),
      replaced: [...pages].map(({ id }) => id),
    };
  }

  /** The id and text of each new page, made as they are asked for. */
  *pack({ keys, rows }: Rewrite): Generator<[id: number, text: string], void> {
    for (let start = 0; start < rows.length;) {
      const texts: string[] = [];
      let characters = 0;
      while (characters < PAGE_CHARACTERS && start + texts.length < rows.length) {
        texts.push(JSON.stringify(rows[start + texts.length]));
        characters += texts.at(-1)!.length;
      }
      const id = this.#nextId;
      this.note(id, keys.slice(start, (start += texts.length)), characters);
      yield [id, texts.join()];
    }
  }
}
