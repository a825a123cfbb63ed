// What a board shows: the first cards of each column with their assignees, and how many each has.

import type { Problem } from "pgwake";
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

/** It has `windows` once all are loaded. */
export function useColumns(board: number): { windows?: Record<Status, Window>; error?: Problem } {
  const todo = useCards(board, "todo");
  const doing = useCards(board, "doing");
  const done = useCards(board, "done");
  const counts = useRows({
    table: "task",
    where: { board },
    groupBy: ["status"],
    aggregates: { cards: "count(*)" },
  });
  const all = [todo, doing, done, counts];
  if (!all.every(({ loaded }) => loaded)) return { error: all.find(({ error }) => error)?.error };
  const window = (status: Status, { rows, hasMore, loadMore }: typeof todo): Window => {
    const count = Number(counts.rows.find((it) => it.status === status)?.cards ?? 0);
    return { cards: rows, count, hasMore, loadMore };
  };
  return {
    windows: {
      todo: window("todo", todo),
      doing: window("doing", doing),
      done: window("done", done),
    },
  };
}
