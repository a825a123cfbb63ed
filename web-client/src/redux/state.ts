// pgwake's slice of the state.

import type { Failure, LoadedRow, RowChange, SubsetState, SyncState, TableName } from "../types.js";
import type { Unchecked } from "../types.js";
import { getOrAdd } from "../util.js";
import { type RowsByKey, TableVersion } from "./table.js";

type State = SubsetState<Unchecked>;

export interface PgwakeState {
  sync: SyncState;
  /** By `id`, which defaults to the table. A screen also has its own `rows`, and `hasMore`. */
  subsets: Record<
    string,
    Pick<State, "status" | "loaded" | "error"> & Partial<Pick<State, "rows" | "hasMore">>
  >;
  /** As `client.failures`. */
  failures: readonly Failure[];
  /** By table and key, with pending writes applied. */
  tables: { [T in TableName]?: Record<string, LoadedRow<T>> };
}

export type Action = { type: string };
export type UpdateAction = {
  type: typeof UPDATE;
  payload: Omit<PgwakeState, "tables"> & { changes: readonly RowChange[] };
};

export const UPDATE = "pgwake/update";
export const INITIAL: PgwakeState = {
  sync: { connection: "connecting", pending: 0, storage: "memory" },
  subsets: {},
  failures: [],
  tables: {},
};
const NO_ROWS: RowsByKey = {};

function versionOf({ tables }: PgwakeState, table: string): TableVersion {
  return TableVersion.of(
    (Object.hasOwn(tables, table) && (tables as Record<string, RowsByKey>)[table]) || NO_ROWS,
  );
}

export function pgwakeReducer(state: PgwakeState = INITIAL, action: Action): PgwakeState {
  if (action.type !== UPDATE) return state;
  const { changes, ...rest } = (action as UpdateAction).payload;
  const byTable = new Map<string, Parameters<TableVersion["with"]>[0]>();
  for (const { table, key, post } of changes) getOrAdd(byTable, table, () => []).push([key, post]);
  let { tables } = state;
  for (const [table, entries] of byTable) {
    const before = Object.hasOwn(tables, table) ? versionOf(state, table) : new TableVersion();
    const after = before.with(entries);
    if (after !== before) tables = { ...tables, [table]: after.toObject() };
  }
  return { ...rest, tables };
}

/** The same array until the table changes. */
export function selectRows<T extends TableName>(
  state: PgwakeState,
  table: T,
): readonly LoadedRow<T>[] {
  if (!state.tables) throw new TypeError("selectRows takes pgwake's slice, such as state.pgwake");
  return versionOf(state, table).list as readonly LoadedRow<T>[];
}
