// Which subsets show a pending row, against where Postgres then puts it.

import { expect } from "vitest";
import { dice } from "../support/dice.ts";
import { test, titles } from "./fixtures.ts";

const UUID = "0b6f8c1e-3c1a-4b7e-9d52-6f1f0e2a7c44";
const VALUES: Record<string, unknown[]> = {
  project: [7, "7", 8, -1, null],
  big: ["9007199254740993", "9007199254740992", 5, null],
  price: ["1.50", 1.5, "10", "NaN", null],
  ratio: [0.1, 2, "Infinity", null],
  status: ["low", "mid", "high", null],
  name: ["a", "B", "it's", "", null],
  done: [true, false, null],
  owner: [UUID, UUID.toUpperCase(), UUID.replace("0", "1"), null],
  day: ["2026-01-01", "2026-01-02", new Date("2026-01-01T23:00:00Z"), null],
  at: ["2026-01-01T12:00:00.000001Z", "2026-01-01T13:00:00+01:00", new Date(0), null],
  plain: ["2026-01-01 12:00:00", "2026-01-01T13:00:00+01:00", null],
  tags: [[], ["a"], ["a", "b"], ["c", null], null],
};
const TOLD = [
  "(project = 7)",
  "project = 7 and status in ('low', 'mid')",
  "project between 7 and 7.5",
  "project not between 8 and 9",
  "7 < project or done",
  "project not in (7, 8, 9, 10, 11)",
  "project not in (7, null)",
  "project <> all('{}')",
  "project is distinct from 7",
  "not (project = 8 and not done)",
  "big = 9007199254740993",
  "big <= 9007199254740992",
  "price = 1.5 or price > 100",
  "ratio = 0.1 or ratio >= 3",
  "status > 'low'",
  "not status < 'low'",
  "status <> 'mid' and name is not null",
  "name = any('{a,it''s}')",
  `name collate "C" < 'a'`,
  "done is not true",
  "done is false or coalesce(done, false)",
  `owner = '${UUID}'`,
  "day = '2026-01-01'",
  "day > '2026-01-01 06:00'::timestamptz",
  "at > '2026-01-01 12:00Z'",
  "at = '2026-01-01 12:00Z'",
  "plain <= '2026-01-01 12:00'",
  "'a' = any(tags)",
  "tags && '{b,c}'",
  "tags @> '{a,b}'",
  "1 = 1",
  "1 = 2",
];
const UNTOLD = [
  "name like 'a%'",
  "lower(name) = 'b' or done",
  "project in (select id from todo)",
  "not 'a' = any(tags)",
];

test("a pending insert shows only where it will be, and at once if the client can tell", async ({
  backend,
  connect,
}) => {
  await backend.sql(`
    create type level as enum ('low', 'mid', 'high'); create domain amount as numeric;
    create table item (id int primary key, project int, big bigint, price amount, ratio float8, status level,
      name varchar(9), done bool, owner uuid, day date, at timestamptz, plain timestamp, tags text[]);
    select pgwake.enable('item', writable => true); insert into todo (id, title) values (7, 'a')`);
  const client = connect();
  const wheres = [...TOLD, ...UNTOLD];
  const subsets = wheres.map((where) => client.subscribe({ table: "item", where }));
  await Promise.all(subsets.map((it) => it.live()));
  const shown = () =>
    Object.fromEntries(
      subsets.map(({ rows }, place) => [wheres[place], rows.map(({ id }) => id).sort()]),
    );

  const { pick } = dice(1);
  const outcome = client.transact((tx) => {
    for (let id = 0; id < 200; id++) {
      const values = Object.entries(VALUES).map(([name, choices]) => [name, pick(choices)]);
      tx.insert("item", { id, ...Object.fromEntries(values) });
    }
  });
  const predicted = shown();
  expect(await outcome).toMatchObject({ status: "accepted" });
  for (const where of wheres) {
    const truth = (await backend.column(`select id from item where ${where}`)).sort();
    expect(shown()[where], where).toEqual(truth);
    if (TOLD.includes(where)) expect(predicted[where], where).toEqual(truth);
    else expect(truth, where).toEqual(expect.arrayContaining(predicted[where]));
  }
});

test("a pending update moves its row if the client can tell, and else leaves it", async ({
  backend,
  connect,
}) => {
  await backend.sql("insert into task (title) values ('a')");
  const client = connect();
  const wheres = ["list = 1", "list > 1", "list::text like '1'", "list::text like '2'"];
  const subsets = wheres.map((where) => client.subscribe({ table: "task", where }));
  const [[row]] = (await Promise.all(subsets.map((it) => it.live()))) as any;
  const shown = () => subsets.map(({ rows }) => titles(rows).join(""));
  const outcome = client.transact((tx) => tx.update("task", row, { list: 2 }));
  expect(shown()).toEqual(["", "a", "a", ""]);
  await outcome;
  expect(shown()).toEqual(["", "a", "", "a"]);
});

test("a default that only Postgres knows decides nothing", async ({ connect }) => {
  const client = connect();
  const unsigned = client.subscribe({ table: "note", where: "author is null" });
  await unsigned.live();
  client.disconnect();
  void client.transact((tx) => [
    tx.insert("note", { id: 1, team: 1 }),
    tx.insert("note", { id: 2, team: 1, author: null }),
  ]);
  expect(unsigned.rows).toMatchObject([{ id: 2 }]);
});
