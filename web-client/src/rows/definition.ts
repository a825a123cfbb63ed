// What the client and the React hooks both know of subsets.

import { toJson } from "../json.js";
import type { Subset as Request } from "../protocol.js";
import type { Included } from "../subset-types.js";
import type { SubsetState } from "../types.js";
import type { RowSet } from "./listing.js";
import { sqlOf } from "./where.js";

export const NOT_LOADED: SubsetState<never> = {
  status: "loading",
  loaded: false,
  error: undefined,
  key: [],
  columns: [],
  rows: [],
  hasMore: false,
  loadMore: () => {},
};

/** A subset as the server takes it, with its children by their names. */
export type Definition = Request & { include?: Record<string, Definition> };

/** Under this name, a join table includes the rows that it leads to. */
export const TARGET = "";

/** Equal subsets have equal definitions, in every tab. */
export const define = (subset: object): string => JSON.stringify(normal(subset as Included));

function normal({ through, ...subset }: Included): object {
  if (through) {
    const join = typeof through === "string" ? { table: through } : through;
    return normal({ ...join, include: { [TARGET]: subset } });
  }
  const { table, where, params, columns, orderBy, limit, offset, ...rest } = subset;
  const { on, groupBy, aggregates, include, ...others } = rest;
  // A misspelt `where` would otherwise subscribe to the whole table.
  for (const stray in others) throw new TypeError(`a subset has no "${stray}"`);
  const values = [...(params ?? [])];
  const sql = typeof where === "object" && where ? sqlOf(where, values) || undefined : where;
  const children = Object.entries(include ?? {}).map(([name, child]) => [name, normal(child)]);
  return {
    ...{ table, where: sql, params: params || values.length ? toJson(values) : undefined, columns },
    ...{ orderBy, limit, offset, on, groupBy, aggregates },
    include: children.length ? (Object.fromEntries(children) as object) : undefined,
  };
}

/** Where a state's rows come from, so that a hook can arrange them without listing them first. */
export const rowSets = new WeakMap<SubsetState<unknown>, RowSet>();
