// What pending writes are expected to do to counts and sums. Other totals wait for Postgres.

import { isEqual } from "../json.js";
import type { Row } from "../protocol.js";
import { defaultsOf, type Entry } from "../writes/edits.js";
import type { Verdict } from "./condition.js";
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
  const calls = Object.entries(request.aggregates ?? {}).flatMap(([name, call]) => {
    const [, kind, quoted, plain] = CALL.exec(call) ?? [];
    return kind ? [{ name, isSum: /sum/i.test(kind), column: quoted ?? plain!.toLowerCase() }] : [];
  });
  const groups = new Map<string, Row>();
  const count = (row: Row, sign: bigint, known: typeof calls): void => {
    const key = keyOf(shape!.key, row);
    const held = groups.get(key) ?? rows.get(key);
    // A group that is not in a window may be just outside it.
    const isFull = request.offset || (!request.parent && rows.size >= subset.limit!);
    if (!held && (sign < 0 || isFull)) return;
    const group = { ...(held ?? { ...pick(row, shape!.key), ...noTotals(subset) }) };
    for (const { name, isSum, column } of known) {
      const value = column === "*" ? 1 : (row[column] ?? null);
      if (value === null) continue;
      const isFloat = shape!.columns.some((it) => it.name === name && /^(real|dou)/.test(it.type));
      const total = group[name] ?? 0;
      group[name] = isFloat ? +total + Number(sign) * +value : sum(total, isSum ? value : 1, sign);
    }
    groups.set(key, group);
  };

  for (const { write, lsn = Infinity, edits } of entries) {
    for (const [index, { table: name, prior, post, base }] of write.changes.entries()) {
      if (name !== table.name || lsn <= covers) continue;
      const described = edits.find((edit) => edit.index === index)?.table.shape;
      const before = prior ? base : described && defaultsOf(write, index, described);
      const images = [prior && before, post && { ...before, ...post }];
      const isIn = (row: Row): Verdict =>
        shape!.key.every((it) => it in row) ? verdictOn(subset, row, []) : undefined;
      const verdicts = images.map((row) => !!row && isIn(row));
      if (verdicts.includes(undefined)) continue;
      const known = calls.filter(
        ({ column }) => !prior || column === "*" || column in Object(base),
      );
      images.forEach((row, place) => verdicts[place] && count(row!, place ? 1n : -1n, known));
    }
  }
  const size = shape!.key.length && calls.find(({ column }) => column === "*")?.name;
  const changed = [...groups].filter(([key, group]) => !isEqual(group, rows.get(key)));
  return new Map(
    changed.map(([key, it]) => [key, size && it[size] === "0" ? undefined : Object.freeze(it)]),
  );
}

/** With as many decimals as the one that has more, as in Postgres. `total` if one is no plain number. */
function sum(total: unknown, value: unknown, sign: bigint): unknown {
  const parts = [total, value].map((it) => /^(-?\d+)\.?(\d*)$/.exec(it as string));
  if (parts.includes(null)) return total;
  const decimals = Math.max(...parts.map((it) => it![2]!.length));
  const [a, b] = parts.map((it) => BigInt(it![1] + it![2]!.padEnd(decimals, "0")));
  return `${a! + sign * b!}`.replace(/\d+/, (digits) => {
    const padded = digits.padStart(decimals + 1, "0");
    return decimals ? `${padded.slice(0, -decimals)}.${padded.slice(-decimals)}` : padded;
  });
}
