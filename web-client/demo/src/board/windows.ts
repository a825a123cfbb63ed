// What a board shows: the first cards of each column with their assignees, and how many each has.

import { useRows } from "pgwake/react";
import type { Card, Status } from "../model.js";

const CARDS_AT_A_TIME = 50;

export interface Window {
  cards: readonly Card[];
  count: number;
  hasMore: boolean;
  loadMore: () => void;
}

function useCards(board: number, status: Status) {
  return useRows({
    table: "task",
    where: { board, status },
    orderBy: "position",
    limit: CARDS_AT_A_TIME,
    include: { person: { table: "person" } },
  });
}

/** `undefined` until all are loaded. */
export function useColumns(board: number): Record<Status, Window> | undefined {
  const todo = useCards(board, "todo");
  const doing = useCards(board, "doing");
  const done = useCards(board, "done");
  const counts = useRows({
    table: "task",
    where: { board },
    groupBy: ["status"],
    aggregates: { cards: "count(*)" },
  });
  if (![todo, doing, done, counts].every(({ loaded }) => loaded)) return undefined;
  const window = (status: Status, { rows, hasMore, loadMore }: typeof todo): Window => {
    const count = Number(counts.rows.find((it) => it.status === status)?.cards ?? 0);
    return { cards: rows, count, hasMore, loadMore };
  };
  return { todo: window("todo", todo), doing: window("doing", doing), done: window("done", done) };
}
