// Makes the changes of a `TXN` action in a client's transaction.

import { isEqual } from "../json.js";
import type { ChangeRequest, Row as AnyRow } from "../protocol.js";
import type { Client, Transaction } from "../types.js";
import { randomUuid } from "../util.js";
import type { AnyTransaction } from "../writes/draft.js";

export function perform(client: Client, transaction: Transaction, change: ChangeRequest): void {
  const tx = transaction as unknown as AnyTransaction;
  const { type, table, prior, post } = change;
  if (type === "INSERT" && post) tx.insert(table, post);
  else if (type === "DELETE" && prior) tx.delete(table, prior);
  else if (type === "UPDATE" && post) tx.update(table, asSeen(client, change, post), post);
  else throw new TypeError("a change is an INSERT or UPDATE with `post`, or a DELETE with `prior`");
}

/** The row that an UPDATE is checked against, from whichever of the protocol's forms it has. */
function asSeen(client: Client, { table, prior, check }: ChangeRequest, post: AnyRow): AnyRow {
  if (prior && "curTxnId" in prior) return prior;
  if (prior && check) {
    const held: AnyRow | undefined = client.row(table as never, prior as never);
    const isOvertaken = Object.keys(post).some(
      (name) => name in prior && !isEqual(prior[name], held?.[name]),
    );
    // No row has that version, so the server answers with the current one.
    return isOvertaken ? { ...prior, curTxnId: randomUuid() } : prior;
  }
  const version = "curTxnId" in post ? post.curTxnId : post.prvTxnId;
  return { ...(prior ?? post), ...(version !== undefined && { curTxnId: version }) };
}
