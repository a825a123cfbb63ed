// Turns an app's calls into a write: its changes, their versions, and what it was built on.

import { isEqual, toJson } from "../json.js";
import type { Row } from "../protocol.js";
import type { Table } from "../rows/copy.js";
import { keyOf, textOf } from "../rows/keys.js";
import { issue, issued, type View } from "../rows/view.js";
import type { Rejected, Transaction } from "../types.js";
import { randomUuid } from "../util.js";
import { type Change, defaultsOf, shownAt, type Write } from "./edits.js";
import type { Queue } from "./queue.js";

/** The row to be changed is not there. With no `cause`, the client could not have had it. */
export class MissingRow extends Error {}

/** A row as the transaction finds it, and its version from before the transaction. */
type Found = [row?: Row, version?: unknown];

/** From a key as apps give it: an object with the key columns, or the only one's value. */
export function keyFrom({ shape }: Table, given: unknown, queue: Queue): string | undefined {
  if (!shape) return;
  const { key } = shape;
  const isRow = key.every((name) => name in Object(given));
  if (!isRow && key.length > 1) throw new TypeError(`the key must be {${key.join()}}`);
  return keyOf(
    key,
    queue.withRealKeys(toJson(isRow ? pick(given as Row, key) : { [key[0]!]: given })),
  );
}

const pick = (row: Row, names: string[]): Row =>
  Object.fromEntries(names.map((name) => [name, row[name]]));

/** Fills in `write`. `conflict` is given when the function runs again. */
export function runDraft(
  write: Write,
  build: (transaction: Transaction) => unknown,
  { tableOf, workOut }: View,
  queue: Queue,
  byColumn: boolean,
  conflict?: Rejected,
): unknown {
  const { id, changes } = write;
  const own = new Map<string, Found>();
  const ownPlaceholders = new Set<string>();
  const parents = new Set<string>();
  /** Parents whose version it names, so that the server refuses it if they fail. */
  const guarded = new Set<unknown>();
  /** Parents that it needs a key from. */
  const keyMakers = new Set<string>();
  let hasEnded = false;

  const remember = ({ name, shape }: Table, row: Row, found: Found): unknown =>
    shape && own.set(textOf([name, keyOf(shape.key, row)]), found);

  const find = (table: Table, key: string | undefined): Found =>
    own.get(textOf([table.name, key])) ?? [table.slots.get(key!)?.row];

  /** Notes the pending writes that made the row, or these columns of it, what it is. */
  const buildOn = (table: Table, key: string | undefined, columns?: string[]): void => {
    const edits = table.edits.get(key!) ?? [];
    // One that is checked by version was itself built on all before it.
    const sources = columns
      ? columns.map((name) =>
          shownAt(table, key).findLast(({ values }) => !values || name in values),
        )
      : edits.slice(
          Math.max(
            edits.findLastIndex(({ change }) => !change.check),
            0,
          ),
        );
    for (const edit of sources) if (edit) parents.add(edit.entry.write.id);
  };

  const clean = (values: Row): Row =>
    queue.withRealKeys(toJson({ ...values, curTxnId: undefined, prvTxnId: undefined }));

  const push = (change: Change): void => {
    if (hasEnded) throw new TypeError("a transaction cannot await");
    for (const text of [change.prior, change.post].flatMap((it) =>
      Object.values(it ?? {}).map(textOf),
    )) {
      if (ownPlaceholders.has(text)) {
        throw new TypeError("a key that Postgres makes cannot be used in the same transaction");
      }
      const known = queue.newKeys.get(text);
      if (known) parents.add(known.maker);
      if (known?.isPlaceholder) keyMakers.add(known.maker);
    }
    changes.push(change);
  };

  /** An UPDATE, or without a `patch` a DELETE. */
  const change = (name: string, given: unknown, patch?: Row | ((row: Row) => Row)): Row => {
    const table = tableOf(name);
    const key = keyFrom(table, given, queue);
    const [held, ownVersion] = find(table, key);
    // A whole row says what the user saw. A rerun needs it only to tell what they edited.
    const isWhole = "curTxnId" in Object(given) && !own.has(textOf([name, key]));
    const seen = isWhole ? queue.withRealKeys(given as Row) : undefined;
    const latest =
      held ?? (seen && conflict?.change === changes.length ? (conflict.current as Row) : seen);
    const missing = (): Error =>
      new MissingRow(`no subset of "${name}" has this row`, { cause: seen ?? table.shape });
    if (!latest) throw missing();
    // A form's copy has the edits in it already. So only its version counts, even in a rerun.
    const isCopy = held && seen && !issued.has(given as Row);
    const asSeen = { ...latest, ...seen };
    const start = conflict && !isCopy ? latest : asSeen;
    const row = isCopy ? latest : start;
    const version = held?.curTxnId === id ? ownVersion : (start.curTxnId ?? null);

    const isComputed = typeof patch === "function";
    const values = patch && clean(isComputed ? patch(start) : patch);
    const named = Object.keys(values ?? {});
    const before = isCopy || isComputed ? row : asSeen;
    const names = named.filter((it) => !isEqual(values![it], before[it]));
    if (values && !held && !names[0]) throw missing();
    // What a pending insert left to its defaults is only a guess, and nothing to compare with.
    const canCompare =
      row.curTxnId === start.curTxnId &&
      (version || !row.curTxnId) &&
      !shownAt(table, key).some((it) => it.isNew);
    const isCompared = values && byColumn && canCompare && names.every((it) => it in row);
    // A backfill can change values and keep the version. Long ones would double the write's size.
    const replaced = names.filter((it) => isCompared || (held && !textOf(row[it])[999]));
    const located = table.shape ? pick(row, table.shape.key.concat(replaced)) : row;
    const post = values && { ...pick(values, names), prvTxnId: version };
    push({
      type: post ? "UPDATE" : "DELETE",
      table: name,
      prior: { ...located, curTxnId: version },
      post,
      check: isCompared ? "columns" : undefined,
      base: post && row,
      unheld: !held,
    });
    buildOn(table, key, isCompared ? named : undefined);
    if (!isCompared) guarded.add(version);
    const updated = issue({ ...row, ...post, curTxnId: id });
    remember(table, row, []);
    if (post) remember(table, updated, [updated, version]);
    return updated;
  };

  const transaction = {
    id,
    update: (name: string, given: unknown, patch: Row = {}) => change(name, given, patch),
    delete: (name: string, given: unknown) => void change(name, given),
    row(name: string, given: unknown) {
      const table = tableOf(name);
      const key = keyFrom(table, given, queue);
      buildOn(table, key);
      return find(table, key)[0];
    },
    insert(name: string, values: Row) {
      const table = tableOf(name);
      const { shape } = table;
      const post = clean(values);
      const defaults = shape && defaultsOf(write, changes.length, shape);
      for (const { name, type, default: rule } of shape?.columns ?? []) {
        if (name in post || !shape!.key.includes(name)) continue;
        if (rule ? rule.kind === "uuid" : type === "uuid" && !shape!.key[1])
          post[name] = randomUuid();
        else if (rule?.kind !== "constant") ownPlaceholders.add(textOf(defaults![name]));
      }
      push({ type: "INSERT", table: name, post });
      const row = issue({ ...defaults, ...post, curTxnId: id });
      // The key may be free only because a pending write deletes its row. No column is called "".
      if (shape) buildOn(table, keyOf(shape.key, row), [""]);
      remember(table, row, [row, null]);
      return row;
    },
  };

  // A rerun comes in the same step as the rollback.
  workOut();
  try {
    const value = build(transaction as Transaction);
    if (value instanceof Promise) {
      value.catch(() => {});
      throw new TypeError("a transaction cannot await");
    }
    write.after = [...parents].filter((it) => queue.pending.has(it));
    write.waits = write.after.filter((it) => !guarded.has(it) || keyMakers.has(it));
    return value;
  } finally {
    hasEnded = true;
  }
}
