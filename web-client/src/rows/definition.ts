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
export const TARGET = "pgwake:target";

/** The server's. */
const MAX_SUBSETS = 100;

/** Equal subsets have equal definitions, in every tab. */
export const define = (subset: object): string => JSON.stringify(normal(subset, { subsets: 0 }));

function normal(given: Included, count: { subsets: number }): object {
  if (typeof (given?.table ?? given?.function) !== "string")
    throw new TypeError(`a subset is like { table: "todo" }`);
  const { through, ...subset } = given;
  if (through) {
    const join = normal(typeof through === "string" ? { table: through } : through, count);
    return { ...join, include: { [TARGET]: normal(subset, count) } };
  }
  if (++count.subsets > MAX_SUBSETS)
    throw new RangeError(`a screen has at most ${MAX_SUBSETS} subsets`);
  const { table, where, params, columns, orderBy, limit, offset, ...rest } = subset;
  const { on, groupBy, aggregates, include, function: called, args, ...others } = rest;
  // A misspelt `where` would otherwise subscribe to the whole table.
  for (const stray in others) throw new TypeError(`a subset has no "${stray}"`);
  const values = [...(params ?? [])];
  const sql = typeof where === "object" && where ? sqlOf(where, values) || undefined : where;
  const children = Object.entries(include ?? {}).flatMap(([name, child]) => {
    if (name === "__proto__") throw new TypeError(`"include" cannot have "${name}"`);
    return child ? [[name, normal(child, count)]] : [];
  });
  return {
    ...{ table, where: sql, params: params || values.length ? toJson(values) : undefined, columns },
    ...{ orderBy, limit: countOf("limit", limit), offset: countOf("offset", offset) },
    ...{ on, groupBy, aggregates, function: called, args: args && toJson(args) },
    include: children.length ? (Object.fromEntries(children) as object) : undefined,
  };
}

function countOf(name: string, given: number | null = null): number | undefined {
  if (given === null || (given === Infinity && name === "limit")) return undefined;
  if (!Number.isInteger(given) || given < 0) throw new TypeError(`"${name}" is a whole number`);
  return given;
}

/** Where a state's rows come from, so that a hook can arrange them without listing them first. */
export const rowSets = new WeakMap<SubsetState<unknown>, RowSet>();
