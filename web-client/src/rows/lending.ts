// A subset that asks for one row by its key can start from another subset's copy of it. So a row of a
// list opens by itself at once, and offline.

import type { Row } from "../protocol.js";
import { keyOf } from "./keys.js";
import type { Bookmark, LocalSubset } from "./subset.js";

const EQUALITY = /^\s*"?(\w+)"?\s*=\s*\$(\d+)\s*$/;

/** By column, the parameters that its `where` asks for. `undefined` if it asks anything else. */
export function soughtBy({ request, part }: LocalSubset): Row | undefined {
  const tests = `${request.where}`.split(/ and /i).map((test) => EQUALITY.exec(test));
  if (part || request.function || tests.includes(null)) return undefined;
  return Object.fromEntries(
    tests.map((test) => [test![1], request.params?.[+test![2]! - 1]]),
  ) as Row;
}

/** The key that it seeks, if a subset with this bookmark has all that it needs of such a row. */
export function keySoughtIn(
  subset: LocalSubset,
  { shape, hasWholeRows }: Bookmark,
): string | undefined {
  const sought = soughtBy(subset) ?? {};
  const isThere = (name: string): boolean => shape.columns.some((it) => it.name === name);
  const hasEnough =
    hasWholeRows || (hasWholeRows === false && subset.request.columns?.every(isThere));
  const isKey = Object.keys(sought).sort().join() === [...shape.key].sort().join();
  return hasEnough && isKey ? keyOf(shape.key, sought) : undefined;
}
