// Turns an app's calls into a write: its changes, their versions, and what it was built on.

import { isEqual, isOpaque, toJson } from "../json.js";
import type { Row } from "../protocol.js";
import { keyOf, omit, pick, textOf, VERSION_COLUMNS } from "../rows/keys.js";
import type { Table } from "../rows/table.js";
import { issue, issued, type View } from "../rows/view.js";
import { randomUuid } from "../util.js";
import { defaultsOf, type Edit, shownAt } from "./edits.js";
import type { NewKeys } from "./new-keys.js";
import type { Queue } from "./queue.js";
import { unwatched, watched } from "./reads.js";
import type { Change, Write } from "./write.js";

type Patch = Row | ((row: Row) => Row);

/** A `Transaction` that knows nothing of the app's tables. */
export interface AnyTransaction {
  id: string;
  row: (table: string, key: unknown) => Row | undefined;
  insert: (table: string, values: Row) => Row;
  update: (table: string, key: unknown, patch?: Patch) => Row;
  delete: (table: string, key: unknown) => void;
}

export type Build = (transaction: AnyTransaction) => unknown;

/** The row to be changed is not there. */
export class MissingRow extends Error {
  /** `"invalid"` if the client could not have had it. */
  readonly code: "conflict" | "invalid";

  constructor(table: string, code: MissingRow["code"]) {
    super(`no subset of "${table}" has this row`);
    this.code = code;
  }
}

export interface DraftOptions {
  /** Updates are checked by the columns that they write. */
  byColumn: boolean;
  /** Given when the function runs again. */
  lastFailure?: { change?: number; current?: Row | null };
}

/** The version that a change names, and where it is from if a pending write makes it. */
type Version = Pick<Change, "follows"> & { id: unknown };

/** A row as the transaction has left it. */
interface OwnRow {
  row?: Row;
  /** From before the transaction. */
  version?: Version;
  /** The columns whose values the transaction gave it, if it did not insert it. */
  written?: string[];
}

/** The row that a change starts from. */
interface Start {
  key: string | undefined;
  own: OwnRow | undefined;
  /** Whether the client has the row, and did not only get it from the app. */
  isHeld: boolean;
  /** What the app's function is given. */
  shown: Row;
  /** What the change replaces. */
  row: Row;
  /** What a fixed patch is compared with, to tell which columns the user edited. */
  seen: Row;
  /** `row` is known to have values from the server or the queue, and none of the user's edits. */
  isTrusted: boolean;
}

/** From a key as apps give it: an object with the key columns, or the only one's value. */
export function keyFrom({ shape }: Table, given: unknown, newKeys: NewKeys): string | undefined {
  if (!shape) return undefined;
  const { key } = shape;
  const isRow = key.every((name) => name in Object(given));
  if (!isRow && key.length > 1) throw new TypeError(`the key must be {${key.join()}}`);
  const values = isRow ? pick(unwatched(given as Row), key) : { [key[0]!]: given };
  return keyOf(key, newKeys.withRealKeys(toJson(values)));
}

export class Draft {
  readonly #write: Write;
  readonly #view: View;
  readonly #queue: Queue;
  readonly #options: DraftOptions;
  readonly #own = new Map<string, OwnRow>();
  readonly #ownPlaceholders = new Set<string>();
  /** The writes whose values it reads or replaces. */
  readonly #parents = new Set<string>();
  /** Writes whose version it names, so that the server refuses it if they fail. */
  readonly #named = new Set<unknown>();
  /** Parents that it needs a key from. */
  readonly #keyMakers = new Set<string>();
  #hasEnded = false;

  constructor(write: Write, view: View, queue: Queue, options: DraftOptions) {
    this.#write = write;
    this.#view = view;
    this.#queue = queue;
    this.#options = options;
  }

  /** Fills in the write, and returns what the function does. */
  run(build: Build): unknown {
    const { tableOf } = this.#view;
    const write = this.#write;
    const transaction: AnyTransaction = {
      id: write.id,
      row: (table, key) => this.#row(tableOf(table), key),
      insert: (table, values) => this.#insert(tableOf(table), values),
      update: (table, key, patch = {}) => this.#change(tableOf(table), unwatched(key), patch),
      delete: (table, key) => void this.#change(tableOf(table), unwatched(key)),
    };
    // A rerun comes in the same step as the rollback.
    this.#view.workOut();
    try {
      const value = build(transaction);
      if (value instanceof Promise) {
        value.catch(() => {});
        throw new TypeError("a transaction cannot await");
      }
      write.after = [...this.#parents].filter((id) => this.#queue.pending.has(id));
      const isGuarded = (id: string): boolean =>
        this.#named.has(id) && this.#parents.has(id) && !this.#keyMakers.has(id);
      const earlier = [...new Set([...write.after, ...this.#named])] as string[];
      write.waits = earlier.filter((id) => this.#queue.pending.has(id) && !isGuarded(id));
      return unwatched(value);
    } finally {
      this.#hasEnded = true;
    }
  }

  #row(table: Table, given: unknown): Row | undefined {
    const key = keyFrom(table, given, this.#queue.newKeys);
    const own = this.#own.get(nameOf(table, key));
    const row = own ? own.row : table.row(key);
    this.#buildOn(table, key, []);
    return row && this.#watched(table, key, row, own);
  }

  #insert(table: Table, values: Row): Row {
    const { shape } = table;
    const post = this.#cleaned(table, values);
    const defaults = shape && defaultsOf(this.#write, this.#write.changes.length, shape);
    for (const { name, type, default: rule } of shape?.columns ?? []) {
      if (name in post || !shape!.key.includes(name)) continue;
      const isRandom = rule ? rule.kind === "uuid" : type === "uuid" && shape!.key.length === 1;
      if (isRandom) post[name] = randomUuid();
      else if (rule?.kind !== "constant") this.#ownPlaceholders.add(textOf(defaults![name]));
    }
    this.#push({ type: "INSERT", table: table.name, post });
    const row = issue({ ...defaults, ...post, curTxnId: this.#write.id });
    // The key may be free only because a pending write deletes its row.
    if (shape) this.#buildOn(table, keyOf(shape.key, row), []);
    this.#remember(table, row, { row, version: { id: null } });
    return row;
  }

  /** An UPDATE, or without a `patch` a DELETE. */
  #change(table: Table, given: unknown, patch?: Patch): Row {
    const { key, own, isHeld, shown, row, seen, isTrusted } = this.#startOf(table, given, patch);
    const isComputed = typeof patch === "function";
    const values =
      patch &&
      this.#cleaned(table, isComputed ? patch(this.#watched(table, key, shown, own)) : patch);
    const before = isComputed ? row : seen;
    const names = Object.keys(values ?? {}).filter((name) => !isEqual(values![name], before[name]));
    // It may be the app's edited copy, which nothing is left to be compared with.
    if (values && !isHeld && !names.length) this.#giveUp(table, given, values);

    const version = own?.version ?? this.#versionOf(table, key, shown);
    // What a pending insert left to its defaults is only a guess, and nothing to compare with.
    const isComparable =
      row.curTxnId === shown.curTxnId &&
      (version.id !== null || !row.curTxnId) &&
      names.every((name) => name in row) &&
      !shownAt(table, key).some(({ isNew }) => isNew);
    const check = values && this.#options.byColumn && isComparable ? "columns" : undefined;
    // A backfill can change values and keep the version, so the server is told what is replaced.
    const replaced = check || isTrusted ? names.filter((name) => name in row) : [];
    const located = table.shape ? pick(row, [...table.shape.key, ...replaced]) : row;
    const post = values && { ...pick(values, names), prvTxnId: version.id };
    this.#push({
      type: post ? "UPDATE" : "DELETE",
      table: table.name,
      prior: { ...located, curTxnId: version.id },
      post,
      check,
      base: row,
      unheld: !isHeld,
      follows: version.follows,
    });
    this.#buildOn(table, key, names);
    if (!check) this.#named.add(version.id);

    const updated = issue({ ...row, ...post, curTxnId: this.#write.id });
    const written = own && !own.written ? undefined : [...(own?.written ?? []), ...names];
    const left = { row: updated, version, written };
    this.#remember(table, row, {});
    if (post) this.#remember(table, updated, left);
    return this.#watched(table, key, updated, left);
  }

  #startOf(table: Table, given: unknown, patch: Patch | undefined): Start {
    const { lastFailure } = this.#options;
    const key = keyFrom(table, given, this.#queue.newKeys);
    const own = this.#own.get(nameOf(table, key));
    const held = own ? own.row : table.row(key);
    // A whole row says what the user saw. A rerun needs it only to tell what they edited.
    const isWhole = !own && "curTxnId" in Object(given);
    const passed = isWhole ? this.#queue.newKeys.withRealKeys(given as Row) : undefined;
    const isAtFault = lastFailure?.change === this.#write.changes.length;
    const latest = held ?? (passed && isAtFault ? lastFailure.current : passed);
    if (!latest) this.#giveUp(table, given, patch);
    const isIssued = given === held || issued.has(given as Row);
    const asSeen = { ...latest, ...passed };
    const common = { key, own, isHeld: !!held, isTrusted: !!held || isIssued };
    // A form's copy has the edits in it already. So only its version counts, even in a rerun.
    if (held && passed && !isIssued) return { ...common, shown: asSeen, row: held, seen: held };
    const row = lastFailure ? latest : asSeen;
    return { ...common, shown: row, row, seen: asSeen };
  }

  /** Keeps what the user meant to write, for the list of failures. */
  #giveUp(table: Table, given: unknown, patch: Patch | undefined): never {
    const isRow = typeof given === "object";
    const prior = toJson(isRow ? (given as Row) : { [table.shape?.key[0] ?? "key"]: given });
    const post = patch && (typeof patch === "function" ? {} : this.#cleaned(table, patch));
    this.#push({ type: post ? "UPDATE" : "DELETE", table: table.name, prior, post, base: prior });
    throw new MissingRow(table.name, table.shape || "curTxnId" in prior ? "conflict" : "invalid");
  }

  #versionOf(table: Table, key: string | undefined, { curTxnId }: Row): Version {
    const id = curTxnId ?? null;
    const source = table.edits.get(key!)?.findLast(({ entry }) => entry.write.id === id);
    return { id, follows: source?.index };
  }

  /** Reads of the row make the write depend on the pending writes that gave it those values. */
  #watched(table: Table, key: string | undefined, row: Row, own: OwnRow | undefined): Row {
    const onRead = (column: string): void => {
      const isOwn = own && (own.written?.includes(column) ?? true);
      if (this.#hasEnded || isOwn || VERSION_COLUMNS.includes(column)) return;
      const source = lastToWrite(shownAt(table, key), column);
      if (!source) return;
      this.#parents.add(source.entry.write.id);
      this.#write.isComputed = true;
    };
    const onMissing = (column: string): void => {
      if (this.#hasEnded || VERSION_COLUMNS.includes(column)) return;
      throw new TypeError(`the column "${column}" of this row of "${table.name}" is not loaded`);
    };
    const lacksColumns =
      table.isPartial(key) ||
      table.shape?.columns.some(({ name }) => !(name in row) && !VERSION_COLUMNS.includes(name));
    return watched(row, onRead, lacksColumns ? onMissing : undefined);
  }

  /** Notes the pending writes by which the row is there or not, and has its values in these columns. */
  #buildOn(table: Table, key: string | undefined, columns: string[]): void {
    const edits = shownAt(table, key);
    const existence = edits.findLast(({ isNew, values }) => isNew || !values);
    for (const edit of [existence, ...columns.map((column) => lastToWrite(edits, column))]) {
      if (edit) this.#parents.add(edit.entry.write.id);
    }
  }

  #remember(table: Table, row: Row, own: OwnRow): void {
    if (table.shape) this.#own.set(nameOf(table, keyOf(table.shape.key, row)), own);
  }

  /** Without what a spread row brings along: its versions, and its children, which may hide a column. */
  #cleaned({ included, shape }: Table, values: Row): Row {
    if (isOpaque(values)) throw new TypeError("a row is a plain object, and cannot be awaited");
    const children = [...included].filter(
      (name) =>
        (Object.isFrozen(values[name]) && values[name] instanceof Object) ||
        !shape?.columns.some((it) => it.name === name),
    );
    return this.#queue.newKeys.withRealKeys(
      toJson(omit(values, [...VERSION_COLUMNS, ...children])),
    );
  }

  #push(change: Change): void {
    if (this.#hasEnded) throw new TypeError("a transaction cannot await");
    for (const value of [change.prior, change.post].flatMap((row) => Object.values(row ?? {}))) {
      if (typeof value !== "object" && this.#ownPlaceholders.has(textOf(value))) {
        throw new TypeError("a key that Postgres makes cannot be used in the same transaction");
      }
      const known = this.#queue.newKeys.get(value);
      if (known) this.#parents.add(known.maker);
      if (known?.isPlaceholder) this.#keyMakers.add(known.maker);
    }
    this.#write.changes.push(change);
  }
}

const nameOf = (table: Table, key: string | undefined): string => textOf([table.name, key]);

const lastToWrite = (edits: Edit[], column: string): Edit | undefined =>
  edits.findLast(({ values }) => values && column in values);
