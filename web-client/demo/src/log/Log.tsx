import type { Change, Txn } from "pgwake";
import { useClient } from "pgwake/react";
import { memo, type ReactElement, useEffect, useState } from "react";
import type { User } from "../model.js";
import { ChangeTable } from "./ChangeTable.js";
import { formatLsn, formatTime } from "./format.js";

const MAX_TRANSACTIONS = 50;
const MAX_CHANGES = 10;

/** A transaction with its first changes, and the number of the rest. */
type Entry = Txn & { omitted: number };

/** So that a user finds their log again after a switch. */
const kept = new Map<User, readonly Entry[]>();

interface Props {
  user: User;
  /** The boards that the user may see now. */
  boardIds: readonly number[];
}

function boardsOf({ table, prior, post }: Change): number[] {
  const boards = [prior, post].map((row) => row?.[table === "board" ? "id" : "board"]);
  return boards.filter((board) => typeof board === "number");
}

/** Each row once, though a card that moves leaves one column's window and enters another's. */
function rowChanges(changes: Change[]): Change[] {
  const merged = new Map<unknown, Change>();
  for (const change of changes) {
    const { table, type, prior, post } = change;
    const id = (prior ?? post)?.id;
    // Counts, and assignees who come and go with their cards.
    if (table === "task" ? !id : table === "person" && type !== "UPDATE") continue;
    const name = id === undefined ? change : `${table} ${id as string}`;
    const other = merged.get(name);
    merged.set(name, other ? { ...other, ...change, type: "UPDATE" } : change);
  }
  return [...merged.values()];
}

/** The transactions that this tab has been sent, newest first. */
export function Log({ user, boardIds }: Props): ReactElement {
  const client = useClient();
  const [all, setEntries] = useState(kept.get(user) ?? []);
  useEffect(() => void kept.set(user, all), [user, all]);
  const entries = all.filter(({ changes }) =>
    changes.flatMap(boardsOf).every((board) => boardIds.includes(board)),
  );
  useEffect(
    () =>
      client.on("message", ({ type, payload }) => {
        if (type !== "TXN") return;
        const all = rowChanges(payload.changes);
        if (!all.length) return;
        const changes = all.slice(0, MAX_CHANGES);
        const entry = { ...payload, changes, omitted: all.length - changes.length };
        setEntries((earlier) =>
          [entry, ...earlier.filter(({ id }) => id !== entry.id)].slice(0, MAX_TRANSACTIONS),
        );
      }),
    [client],
  );

  return (
    <aside className="log" aria-label="Transaction log">
      <h2>Transaction log</h2>
      {entries.length === 0 ? (
        <div className="placeholder">
          <strong>No transactions yet</strong>
          <p>
            Drag a card, or run the <code>psql</code> line that <code>pgwake dev</code> printed.
            Each commit that changes this page appears here.
          </p>
        </div>
      ) : (
        // Focusable, so that the keyboard can scroll it.
        <ol tabIndex={0}>
          {entries.map((entry) => (
            <Transaction key={entry.id} entry={entry} />
          ))}
        </ol>
      )}
    </aside>
  );
}

const Transaction = memo(function Transaction({ entry }: { entry: Entry }): ReactElement {
  const { lsn, xid, time, changes, omitted } = entry;
  return (
    <li>
      <h3>
        <span>
          LSN <code>{formatLsn(lsn)}</code>
        </span>{" "}
        <span>
          xid <code>{xid}</code>
        </span>{" "}
        <time dateTime={time}>{formatTime(time)}</time>
      </h3>
      {changes.map((change, index) => (
        <ChangeTable key={index} change={change} />
      ))}
      {omitted > 0 && <p>and {omitted.toLocaleString()} more</p>}
    </li>
  );
});
