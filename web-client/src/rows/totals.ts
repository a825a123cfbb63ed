// What pending writes are expected to do to counts and sums. Other totals wait for Postgres.

import type { Row } from "../protocol.js";
import { defaultsOf, type Entry } from "../writes/edits.js";
import { keyOf, pick } from "./keys.js";
import type { LocalSubset } from "./subset.js";
import { verdictOn } from "./view.js";

const CALL = /^\s*(count|sum)\s*\(\s*(?:"(.+)"|(\S+?))\s*\)/i;

const empties = new WeakMap<LocalSubset, Row>();

/** Those of a group without rows. */
export function noTotals(subset: LocalSubset): Row {
  const calls = Object.entries(subset.request.aggregates ?? {});
  const values = calls.map(([name, call]) => [name, /^\s*count/i.test(call) ? "0" : null]);
  if (!empties.has(subset)) empties.set(subset, Object.freeze(Object.fromEntries(values) as Row));
  return empties.get(subset)!;
}

/** By key, the groups that change. `undefined` for one that has no rows left. */
export function pendingTotals(
  subset: LocalSubset,
  entries: Iterable<Entry>,
): Map<string, Row | undefined> {
  const { shape, request, rows, covers, table } = subset;
  const groups = new Map<string, Row>();
  const emptied = new Set<string>();
  const count = (row: Row, sign: number): void => {
    const key = keyOf(shape!.key, row);
    const held = groups.get(key) ?? rows.get(key);
    // A group that is not in a window may be just outside it.
    if (!held && (sign < 0 || request.offset || rows.size >= subset.limit!)) return;
    const group = { ...(held ?? { ...pick(row, shape!.key), ...noTotals(subset) }) };
    for (const [name, call] of Object.entries(request.aggregates ?? {})) {
      const [, kind, quoted, plain] = CALL.exec(call) ?? [];
      const value = plain === "*" ? 1 : row[quoted ?? plain?.toLowerCase() ?? ""];
      if (!kind || (value ?? null) === null) continue;
      const isFloat = shape!.columns.some((it) => it.name === name && /^(real|dou)/.test(it.type));
      const total = sum(group[name] ?? 0, /sum/i.test(kind) ? value : 1, sign);
      if (total !== "NaN") group[name] = isFloat ? +total : total;
      if (plain === "*" && shape!.key.length) emptied[+total ? "delete" : "add"](key);
    }
    groups.set(key, group);
  };

  for (const { write, lsn = Infinity, edits } of entries) {
    for (const [index, { table: name, prior, post, base }] of write.changes.entries()) {
      if (name !== table.name || lsn <= covers) continue;
      const known = edits.find((edit) => edit.index === index)?.table.shape;
      const before = prior ? base : known && defaultsOf(write, index, known);
      const images = [prior && before, post && { ...before, ...post }];
      const verdicts = images.map(
        (row) =>
          !!row && (shape!.key.every((it) => it in row) ? verdictOn(subset, row, []) : undefined),
      );
      if (verdicts.includes(undefined)) continue;
      images.forEach((row, place) => verdicts[place] && count(row!, place ? 1 : -1));
    }
  }
  return new Map(
    [...groups].map(([key, it]) => [key, emptied.has(key) ? undefined : Object.freeze(it)]),
  );
}

/** With as many decimals as the one that has more, as in Postgres. */
function sum(total: unknown, value: unknown, sign: number): string {
  const decimals = [total, value].map((it) => `${it as string}`.split(".")[1]?.length ?? 0);
  return (Number(total) + sign * Number(value)).toFixed(Math.min(Math.max(...decimals), 100));
}
