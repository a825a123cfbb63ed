// The entry `pgwake/conflicts`: what a rejected write disagrees with, and making it again.

import { engines } from "../engines.js";
import { isEqual } from "../json.js";
import type { Client, Failure, Outcome } from "../types.js";
import type { FailedWrite } from "../writes/write.js";
import { type Choice, Resolution } from "./resolution.js";
import { type Conflict, conflictOf, rowsChangedBy, theirsOf } from "./rows.js";

export type { Choice, Conflict };

/** What the app was last told of each failure, and so what its user has seen. */
const lastGiven = new WeakMap<Failure, readonly Conflict[]>();

/**
 * The rows at issue in a conflict, as they are now. They include the edits of the writes that were built
 * on this one. The same array until something in it changes.
 */
export function conflictsOf(client: Client, failure: Failure): readonly Conflict[] {
  const { view, outbox } = engines.get(client)!;
  const group = mayClash(failure) ? groupOf(failure, outbox.failures.all).filter(isWhole) : [];
  const conflicts = [...new Set(rowsChangedBy(group, view.tableOf).values())].flatMap((row) => {
    const conflict = conflictOf(row, theirsOf(row));
    return conflict.columns.length || row.current !== undefined ? [conflict] : [];
  });
  if (!isEqual(conflicts, lastGiven.get(failure))) lastGiven.set(failure, conflicts);
  return lastGiven.get(failure)!;
}

/**
 * Makes a rejected write again on the present rows, with those that were built on it, and takes them off
 * `client.failures`. `choice` decides only the columns that clash. Gives the outcome of each new write.
 */
export async function resolve(
  client: Client,
  failure: Failure,
  choice: Choice | ((conflict: Conflict) => Choice) = "mine",
): Promise<Outcome[]> {
  if (failure?.status !== "rejected") {
    throw new TypeError("only a rejected write can be made again");
  }
  const engine = engines.get(client)!;
  const { view, outbox } = engine;
  if (engine.isClosed) throw new Error("the client is closed");
  const group = groupOf(failure, outbox.failures.all);
  if (!group.every(isWhole)) {
    throw new TypeError(
      "its function stopped at a missing row, so it cannot be made again; dismiss it",
    );
  }
  const seen = lastGiven.get(failure) ?? conflictsOf(client, failure);
  const choose = typeof choice === "function" ? choice : () => choice;
  const resolution = new Resolution(group, seen, choose, view.tableOf);
  const outcomes = engine.step(() =>
    resolution.writes.map((failed) => {
      const outcome = outbox.writer.transact(
        (tx) => {
          const isNeeded = resolution.repeat(failed, tx);
          // Only now, since the function throws if the user's values cannot be written.
          outbox.dismiss(failed.write.id);
          if (!isNeeded) throw NOTHING_LEFT;
        },
        { check: "columns" },
        nextId(failed.write.id),
      );
      return outcome.catch((error: unknown) => {
        if (error === NOTHING_LEFT) return [];
        throw error;
      });
    }),
  );
  return (await Promise.all(outcomes)).flat();
}

const mayClash = ({ code }: Failure): boolean => code === "conflict" || code === "dependency";
const isWhole = ({ write }: FailedWrite): boolean => !write.isPartial;

/** The same in every tab, so that a failure which two of them resolve at once is applied once. */
function nextId(id: string): string {
  const start = (parseInt(id.slice(0, 8), 16) + 1) % 2 ** 32;
  return start.toString(16).padStart(8, "0") + id.slice(8);
}

/** Ends a transaction that would send no change. */
const NOTHING_LEFT = new Error();

/** The failure, if it is in the list, and those that failed only because of it. */
function groupOf({ id }: Failure, all: FailedWrite[]): FailedWrite[] {
  const listed = new Set(all.map(({ write }) => write.id));
  const group = new Set<string>();
  return all.filter(({ write, failure }) => {
    const parents = write.after.filter((parent) => listed.has(parent));
    const isDependent =
      failure.code === "dependency" && parents.length && parents.every((it) => group.has(it));
    return (write.id === id || isDependent) && group.add(write.id);
  });
}
