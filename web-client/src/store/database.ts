// One user's IndexedDB database, which all tabs use. This file defines its format.
//
// | object store | key | value |
// | --- | --- | --- |
// | `subsets` | the subset's definition | a `CachedSubset` |
// | `rows` | `[slot, page]` | some rows as JSON, with commas between them |
// | `writes` | the write's id | a `Write` that is pending |
// | `accepted` | `[table, lsn, id]` | an `AcceptedWrite` that a cached subset may lack |
// | `failures` | the write's id | a `FailedWrite` |
// | | `[time, id]` | the id of one that was dismissed |
//
// Format 1 lacked the last two and the index of `subsets`, and had one row on each page.

import { type DBSchema, deleteDB, type IDBPDatabase, type IDBPTransaction, openDB } from "idb";
import type { Subset } from "../protocol.js";
import type { Bookmark } from "../rows/subset.js";
import { withTimeout } from "../util.js";
import type { AcceptedWrite, FailedWrite, Write } from "../writes/write.js";

export const FORMAT = 2;
const WIPE_TIMEOUT = 3_000;

export interface CachedSubset {
  definition: string;
  /** Absent while a large subset's pages are being written. Its `definition` is its slot until then. */
  bookmark?: Bookmark;
  table: string;
  lsn: number;
  /** Names this save. */
  revision: string;
  slot: string;
  /** The number of its rows. */
  size: number;
  time: number;
}

interface Schema extends DBSchema {
  subsets: { key: string; value: CachedSubset; indexes: { position: [string, number] } };
  rows: { key: [string, string | number]; value: string };
  writes: { key: string; value: Write };
  accepted: { key: [string, number, string]; value: AcceptedWrite };
  failures: { key: string | [number, string]; value: FailedWrite | string };
}

export type Part = "subsets" | "rows" | "writes" | "accepted" | "failures";
export type Transaction<Mode extends IDBTransactionMode = "readwrite"> = IDBPTransaction<
  Schema,
  Part[],
  Mode
>;

const ALL: Part[] = ["subsets", "rows", "writes", "accepted", "failures"];

/** The keys that begin with `first`, and go on after `after` if that is given. */
export const keysUnder = (first: string, ...after: (string | number)[]): IDBKeyRange =>
  IDBKeyRange.bound([first, ...after], [first, []], true);

/** For requests that no one waits for. If one fails, so does its transaction. */
export const unawaited = (request: Promise<unknown>): void => void request.catch(() => {});

export class Database {
  readonly #name: string;
  readonly #onFailure: () => void;
  #connection: Promise<IDBPDatabase<Schema>> | undefined;
  #isClosed = false;

  constructor(name: string, onFailure: () => void) {
    this.#name = name;
    this.#onFailure = onFailure;
  }

  get isClosed(): boolean {
    return this.#isClosed;
  }

  /** Gives `undefined` after a failure, as `write` does. */
  read<T>(
    parts: Part[],
    work: (transaction: Transaction<"readonly">) => Promise<T>,
  ): Promise<T | undefined> {
    return this.#run(parts, "readonly", work);
  }

  write<T>(
    parts: Part[],
    work: (transaction: Transaction) => T | Promise<T>,
  ): Promise<T | undefined> {
    return this.#run(parts, "readwrite", work);
  }

  clear(parts: Part[]): Promise<unknown> {
    return this.write(parts, (transaction) => {
      for (const part of parts) unawaited(transaction.objectStore(part).clear());
    });
  }

  close(): void {
    this.#isClosed = true;
    this.#release();
  }

  async wipe(): Promise<void> {
    this.#isClosed = false;
    // Emptied first, since a frozen tab can keep a database from being deleted.
    const emptying = this.clear(ALL);
    this.close();
    await withTimeout(emptying, WIPE_TIMEOUT);
    // Where storage is forbidden, this throws at once.
    await withTimeout(Promise.resolve(this.#name).then(deleteDB), WIPE_TIMEOUT);
  }

  async #run<T, Mode extends "readonly" | "readwrite">(
    parts: Part[],
    mode: Mode,
    work: (transaction: Transaction<Mode>) => T | Promise<T>,
  ): Promise<T | undefined> {
    if (this.#isClosed) return undefined;
    try {
      // Rows can be loaded again, but writes cannot.
      const durability = parts.includes("writes") ? "strict" : "relaxed";
      const transaction = (await this.#open()).transaction(parts, mode, { durability });
      const working = (async () => work(transaction))();
      unawaited(working.catch(() => transaction.abort()));
      return (await Promise.all([working, transaction.done]))[0];
    } catch {
      this.#fail();
      return undefined;
    }
  }

  #open(): Promise<IDBPDatabase<Schema>> {
    return (this.#connection ??= openDB<Schema>(this.#name, FORMAT, {
      upgrade: (database, format, _, transaction) =>
        unawaited(upgrade(database, format, transaction)),
      blocking: () => this.#fail(),
      terminated: () => this.#fail(),
    }));
  }

  #fail(): void {
    this.#release();
    if (!this.#isClosed) this.#onFailure();
  }

  #release(): void {
    // A turn later, so that transactions which wait for this connection get to start.
    if (this.#connection) unawaited(this.#connection.then((it) => setTimeout(() => it.close())));
    this.#connection = undefined;
  }
}

async function upgrade(
  database: IDBPDatabase<Schema>,
  format: number,
  transaction: Transaction<"versionchange">,
): Promise<void> {
  unawaited(transaction.done);
  for (const part of ALL.slice(format ? 3 : 0)) database.createObjectStore(part);
  const subsets = transaction.objectStore("subsets");
  subsets.createIndex("position", ["table", "lsn"]);
  for (const cached of await subsets.getAll()) {
    const { table } = JSON.parse(cached.definition) as Required<Subset>;
    unawaited(subsets.put({ ...cached, table, lsn: cached.bookmark!.lsn }, cached.definition));
  }
}
