// What the client and the React hooks both know of subsets.

import { toJson } from "../json.js";
import type { Subset, SubsetState } from "../types.js";
import type { RowSet } from "./listing.js";

export const NOT_LOADED: SubsetState<never> = {
  status: "loading",
  loaded: false,
  error: undefined,
  key: [],
  columns: [],
  rows: [],
};

/** Equal subsets have equal definitions, in every tab. */
export function define({ table, where, params, columns, ...others }: Subset): string {
  // A misspelt `where` would otherwise subscribe to the whole table.
  for (const stray in others) throw new TypeError(`a subset has no "${stray}"`);
  return JSON.stringify({ table, where, params: params && toJson(params), columns });
}

/** Where a state's rows come from, so that a hook can arrange them without listing them first. */
export const rowSets = new WeakMap<SubsetState<unknown>, RowSet>();
