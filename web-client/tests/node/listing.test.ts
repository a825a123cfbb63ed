import { expect, test } from "vitest";
import { Arrangement } from "../../src/rows/arrangement.ts";
import { RowSet } from "../../src/rows/listing.ts";
import { byColumns } from "../../src/rows/order.ts";
import { TableVersion } from "../../src/redux/table.ts";
import { dice } from "../support/dice.ts";

const sorted = (type: string, values: unknown[], term = "v") =>
  values
    .map((v) => ({ v }))
    .reverse()
    .sort(byColumns([term], [{ name: "v", type, nullable: true }]))
    .map(({ v }) => v);

test.for([
  [
    "bigint",
    [
      "-9007199254740993",
      "-9007199254740992",
      "9",
      "10",
      "9007199254740992",
      "9007199254740993",
      null,
    ],
  ],
  ["numeric(5,2)", ["-1.50", "0.05", "0.50", "10.00", "9999999999999999", "10000000000000000"]],
  ["double precision", ["-Infinity", -1, 2, 10, "Infinity", "NaN"]],
  [
    "timestamp with time zone",
    ["2026-01-01T00:00:00+00:00", "2026-01-01T00:00:00.25+00:00", "2026-01-01T00:00:00.5+00:00"],
  ],
  ["text", ["a", "B", "c2", "c10"]],
  ["boolean", [false, true, null]],
] as [string, unknown[]][])("a column of %s sorts by value", ([type, values]) => {
  expect(sorted(type, values)).toEqual(values);
  expect(sorted(type, values, "-v")).toEqual(values.toReversed());
});

test("a domain sorts as its base type", () => {
  const compare = byColumns(
    ["v"],
    [{ name: "v", type: "price", baseType: "numeric", nullable: true }],
  );
  const rows = ["0.5", "-10", "0.25", "-2"].map((v) => ({ v }));
  expect(rows.sort(compare).map(({ v }) => v)).toEqual(["-10", "-2", "0.25", "0.5"]);
});

test("after one change, a listing looks at no other row", () => {
  const rows = new Set(Array.from({ length: 1000 }, (_, n) => ({ n: (n * 7919) % 1000 })));
  const calls = { all: 0, filter: 0, compare: 0 };
  const source = new RowSet(() => (calls.all++, [...rows]));
  const listing = new Arrangement(source, (a: any, b: any) => (calls.compare++, a.n - b.n));
  const filter = ({ n }: any) => (calls.filter++, n !== 3);
  const before = listing.rows(filter);
  Object.assign(calls, { all: 0, filter: 0, compare: 0 });

  source.note(before[0], { n: 500.5 });
  expect(listing.rows(filter).slice(498, 501)).toEqual([{ n: 500 }, { n: 500.5 }, { n: 501 }]);
  expect(calls).toMatchObject({ all: 0, filter: 1 });
  expect(calls.compare).toBeLessThan(25);
  expect(before[0]).toEqual({ n: 0 });
});

test("listings and Redux's tables equal a plain list after any run of changes", () => {
  const { below, pick } = dice(1);
  const rows = new Map<string, any>();
  const source = new RowSet(() => [...rows.values()]);
  const compare = (a: any, b: any) => a.n - b.n || a.id - b.id;
  const isEven = ({ n }: any) => n % 2 === 0;
  const [even, sorted] = [new Arrangement(source), new Arrangement(source, compare)];
  const history: [object, object][] = [];
  let table = new TableVersion();
  for (let round = 0; round < 300; round++) {
    const entries: [string, any][] = [];
    const isOnlyInserts = !below(4);
    for (let count = pick([1, 1, 2, 30, 100, round % 50 ? 3 : 9000])!; count; count--) {
      const id = isOnlyInserts ? 1e3 + source.version : below(600);
      const gone = round % 20 ? undefined : [...rows.keys()].at(-1);
      const [key, post] = gone
        ? [gone]
        : [`${id}`, isOnlyInserts || below(3) ? { id, n: below(50) } : undefined];
      if (post || rows.has(key)) source.note(rows.get(key), post);
      if (post) rows.set(key, post);
      else rows.delete(key);
      entries.push([key, post]);
    }
    table = table.with(entries);
    if (!below(3)) continue;
    const all = [...rows.values()].sort(compare);
    const isExactly = (found: readonly any[], wanted: any[]) =>
      found.length === wanted.length && found.every((row, place) => row === wanted[place]);
    expect(isExactly(source.rows.toSorted(compare), all)).toBe(true);
    expect(isExactly(table.list.toSorted(compare), all)).toBe(true);
    expect(isExactly(even.rows(isEven).toSorted(compare), all.filter(isEven))).toBe(true);
    expect(
      isExactly(sorted.rows(round % 7 ? undefined : isEven), round % 7 ? all : all.filter(isEven)),
    ).toBe(true);
    if (!below(20)) history.push([table.toObject(), Object.fromEntries(rows)]);
  }
  // Earlier states stay as they were, and can be frozen as Immer does.
  for (const [state, wanted] of history) expect({ ...Object.freeze(state) }).toEqual(wanted);
  expect(history.length).toBeGreaterThan(3);
});
