// Rows are named by their keys, as text.

import type { Row } from "../protocol.js";

/** A `bigint` key is the same as a string or as a number. A group's null is like no text of Postgres. */
export const textOf = (value: unknown): string =>
  value === null ? "\0" : typeof value === "object" ? JSON.stringify(value) : `${value as string}`;

export const keyOf = (key: readonly string[], row: Row): string =>
  key.length > 1 ? textOf(key.map((name) => textOf(row[name]))) : textOf(row[key[0]!]);

export const pick = (row: Row, names: readonly string[]): Row =>
  Object.fromEntries(names.map((name) => [name, row[name]]));

export const omit = (row: Row, names: readonly string[]): Row =>
  Object.fromEntries(Object.entries(row).filter(([name]) => !names.includes(name)));

export const VERSION_COLUMNS = ["curTxnId", "prvTxnId"];
