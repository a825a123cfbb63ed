import type { Client } from "pgwake";
import { conflictsOf } from "pgwake/conflicts";
import { expect, vi } from "vitest";
import type { Backend } from "../support/backend.ts";
import { film, test } from "./fixtures.ts";

const TRACKER = `
  create type level as enum ('low', 'high', 'critical');
  create table person (id int primary key, name text);
  create table issue (
    id int primary key, title text collate "sv-x-icu", rank int, level level not null default 'low',
    points numeric, assignee int references person);
  create table comment (id int primary key, issue int references issue on delete cascade, body text);
  create table label (id int primary key, name text);
  create table labelling (issue int references issue on delete cascade, label int references label,
    primary key (issue, label));
  select pgwake.enable(name::regclass, writable => true)
  from unnest(array['person', 'issue', 'comment', 'label', 'labelling']) name;
  insert into person values (1, 'Ann'), (2, 'Bob'), (3, 'Cam');
  insert into issue (id, title, rank, points, assignee)
    select n, 'issue ' || n, 10 * n, 0.5, nullif(n % 3, 0) from generate_series(1, 30) n;
  insert into comment select n, 1, 'comment ' || n from generate_series(1, 5) n;
  insert into label values (1, 'ux'), (2, 'bug'), (3, 'docs');
  insert into labelling values (1, 1), (1, 2)`;

const LIST = {
  table: "issue",
  orderBy: "rank",
  limit: 3,
  include: {
    person: { table: "person" },
    comments: { table: "comment", orderBy: "id desc", limit: 2 },
    labels: { table: "label", through: "labelling", orderBy: "name" },
    replies: { table: "comment", aggregates: { n: "count(*)" } },
  },
} as const;

const ids = (rows: readonly any[]) => rows.map(({ id }) => id);
const brief = (rows: readonly any[]) =>
  rows.map(({ id, person, comments, labels, replies }) =>
    [id, person?.name, ids(comments), labels.map(({ name }: any) => name), replies.n].join(" "),
  );

async function tracker<T>(backend: Backend, subscribe: () => T & { live(): Promise<unknown> }) {
  await backend.sql(TRACKER);
  const subscription = subscribe();
  await subscription.live();
  return subscription;
}

const settled = (client: Client) => vi.waitFor(() => expect(client.state.pending).toBe(0));

test("rows come in order with their children, and unchanged ones stay the same objects", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const list = await tracker(backend, () => client.subscribe(LIST));
  expect(brief(list.rows)).toEqual(["1 Ann 5,4 bug,ux 5", "2 Bob   0", "3    0"]);
  expect(list.rows[0]!.replies).toEqual({ n: "5" });
  expect(client.rows("comment")).toHaveLength(2);

  const before = list.rows;
  const frames = film(client, () => brief(list.rows));
  await backend.sql(
    "insert into comment values (6, 2, 'new'); update issue set rank = 15 where id = 4",
  );
  await expect.poll(() => frames.at(-1)).toEqual(["1 Ann 5,4 bug,ux 5", "4 Ann   0", "2 Bob 6  1"]);
  expect(frames).toHaveLength(2);
  expect(list.rows[0]).toBe(before[0]);
  expect(list.rows[2]!.person).toBe(before[1]!.person);
  expect(list.rows[2]!.labels).toBe(before[1]!.labels);
});

test("text is in Postgres's order, which no collator here would give", async ({
  backend,
  connect,
}) => {
  const subscribe = () =>
    connect().subscribe({ table: "issue", where: { id: { lt: 5 } }, orderBy: "title" });
  const list = await tracker(backend, subscribe);
  await backend.sql("update issue set title = (array['ö', 'z', 'å', 'A'])[id] where id < 5");
  await expect.poll(() => list.rows.map(({ title }) => title)).toEqual(["A", "z", "å", "ö"]);
});

test("loadMore gets only the further rows, until there are none", async ({
  backend,
  connect,
  wire,
}) => {
  const list = await tracker(backend, () => connect().subscribe({ ...LIST, limit: 10 }));
  const [first] = list.rows;
  wire.forget();
  list.loadMore();
  list.loadMore();
  expect([list.status, list.rows.length, list.hasMore]).toEqual(["loading", 10, true]);
  expect(await list.live()).toHaveLength(20);
  list.loadMore(10);
  expect(ids(await list.live())).toEqual(Array.from({ length: 30 }, (_, index) => index + 1));
  expect([list.hasMore, list.rows[0] === first]).toEqual([false, true]);
  const sent = wire.received.filter(
    ({ type, payload }) => type === "SNAPSHOT" && payload.subset === list.id,
  );
  expect(sent.flatMap(({ payload }) => payload.rows)).toHaveLength(19);
  expect(wire.types("received")).not.toContain("RESET");

  await backend.sql("insert into issue (id, rank) values (31, 0)");
  await expect.poll(() => list.hasMore).toBe(true);
});

test("pending writes show in their place, in their parent and in counts, with no flicker", async ({
  backend,
  connect,
  wire,
}) => {
  const client = connect();
  const list = await tracker(backend, () => client.subscribe(LIST));
  await Promise.all([
    client.subscribe({ table: "person" }).live(),
    client.subscribe({ table: "label" }).live(),
  ]);
  wire.down();
  void client.transact((tx) => {
    tx.insert("issue", { id: 40, rank: 15, assignee: 3 });
    tx.insert("issue", { id: 41, rank: 500 });
    tx.insert("comment", { id: 6, issue: 40 });
    tx.insert("comment", { id: 7, issue: 1 });
    tx.insert("labelling", { issue: 1, label: 3 });
    tx.update("issue", list.rows[1]!, { rank: 1 });
  });
  const expected = ["2 Bob   0", "1 Ann 7,5 bug,docs,ux 6", "40 Cam 6  1"];
  expect(brief(list.rows)).toEqual(expected);
  expect(list.rows.map(client.isPending)).toEqual([true, false, true]);

  const frames = film(client, () => brief(list.rows));
  wire.up();
  client.connect();
  await settled(client);
  await list.live();
  expect(frames).toEqual([expected]);
  expect(client.failures).toEqual([]);

  // It goes beyond the rows that are held, so its place is not known.
  wire.down();
  void client.transact((tx) => tx.update("issue", 2, { rank: 45 }));
  expect(ids(list.rows)).toEqual([1, 40, 3]);
});

test("pending writes move counts and sums between groups, and a rejected one moves them back", async ({
  backend,
  connect,
  wire,
}) => {
  const client = connect();
  const aggregates = { n: "count(*)", points: "sum(points)" } as const;
  const totals = await tracker(backend, () =>
    client.subscribe({ table: "issue", groupBy: ["level"], aggregates, orderBy: "level desc" }),
  );
  await client.subscribe({ table: "issue", where: { id: 1 } }).live();
  const frames = film(client, () => totals.rows.map((row) => Object.values(row).join(" ")));
  wire.holdFrom();
  void client.transact((tx) => {
    tx.update("issue", 1, { level: "critical" });
    tx.insert("issue", { id: 40, level: "high", points: "1.25" });
    tx.insert("issue", { id: 41, points: "2" });
  });
  const moved = ["critical 1 0.5", "high 1 1.25", "low 30 16.5"];
  expect(frames.at(-1)).toEqual(moved);
  wire.release();
  await settled(client);
  await client.transact((tx) => tx.insert("issue", { id: 2, level: "high" }));
  expect(frames).toEqual([["low 30 15.0"], moved, moved.with(1, "high 2 1.25"), moved]);
  expect(client.rows("issue")).toHaveLength(1);
});

test("a screen resumes with the difference, and is never shown in part", async ({
  backend,
  connect,
  wire,
}) => {
  const client = connect();
  const list = await tracker(backend, () => client.subscribe(LIST));
  const frames = film(client, () => brief(list.rows));
  wire.down();
  await backend.sql(
    "update issue set rank = 0, assignee = 3 where id = 9; delete from comment where id = 5",
  );
  wire.forget();
  wire.up();
  client.connect();
  await expect
    .poll(() => frames.slice(1))
    .toEqual([["9 Cam   0", "1 Ann 4,3 bug,ux 4", "2 Bob   0"]]);
  expect(wire.types("received")).not.toContain("RESET");
});

test("a child that is refused fails the screen, until it is granted", async ({
  backend,
  connect,
}) => {
  await backend.sql(`${TRACKER}; revoke select on label from visitor`);
  const list = connect().subscribe(LIST);
  await expect(list.live()).rejects.toMatchObject({ code: "forbidden" });
  expect([list.loaded, list.rows]).toEqual([false, []]);
  await backend.sql("grant select on label to visitor");
  await expect.poll(() => brief(list.rows)[0], { timeout: 10_000 }).toBe("1 Ann 5,4 bug,ux 5");
});

test("a `where` as an object finds what its SQL does", async ({ backend, connect }) => {
  await backend.sql(
    `${TRACKER}; update issue set title = 'it''s $1?', level = 'high' where id = 7`,
  );
  const client = connect();
  const cases: [object, string][] = [
    [
      { assignee: null, rank: { gte: 30, lt: 120 } },
      "assignee is null and rank >= 30 and rank < 120",
    ],
    [{ assignee: { not: 1 }, id: { in: [1, 2, 3] } }, "id in (2, 3)"],
    [{ assignee: { not: null }, id: { lte: 3 }, level: undefined }, "id in (1, 2)"],
    [{ OR: [{ title: "it's $1?" }, { title: { like: "%30" } }] }, "id in (7, 30)"],
    [{ NOT: { assignee: { gt: 0 } }, AND: [{ id: { gt: 25 } }, {}] }, "id in (27, 30)"],
    [{ level: { in: ["high"] }, title: { ilike: "IT%" } }, "id = 7"],
    [{ OR: [] }, "false"],
    [{ id: { in: [] } }, "false"],
    [{}, "true"],
  ];
  for (const [where, sql] of cases) {
    const rows = await client.subscribe({ table: "issue", where, orderBy: "id" }).live();
    expect(ids(rows), sql).toEqual(
      await backend.column(`select id from issue where ${sql} order by id`),
    );
  }
  expect(() => client.subscribe({ table: "issue", where: { id: { is: 1 } } })).toThrow(`no "is"`);
});

test("a row that a list has opens by its key at once", async ({ backend, connect, wire }) => {
  const client = connect();
  await tracker(backend, () => client.subscribe(LIST));
  wire.down();
  const [held, other] = [2, 20].map((id) => client.subscribe({ table: "issue", where: { id } }));
  expect([held!.loaded, ids(held!.rows), other!.loaded]).toEqual([true, [2], false]);
  await backend.sql("delete from issue where id = 2");
  wire.up();
  client.connect();
  expect(await held!.live()).toEqual([]);
});

test("in development, a slow window names the index that it lacks", async ({
  backend,
  connect,
}) => {
  const warnings: string[] = [];
  vi.spyOn(console, "warn").mockImplementation((text) => warnings.push(text));
  await backend.sql(`${TRACKER};
    insert into issue (id, rank, title, assignee) select n, n, md5(n::text), 1 from generate_series(100, 200000) n`);
  await connect()
    .subscribe({ table: "issue", where: { assignee: 1 }, orderBy: "title desc", limit: 5 })
    .live();
  expect(warnings.join()).toContain(
    `create index on "public"."issue" ("assignee", "title" desc, "id")`,
  );
});

test("rows that are reached through a join table are in Postgres's order too", async ({
  backend,
  connect,
}) => {
  const labels = {
    table: "label",
    through: "labelling",
    orderBy: 'name collate "sv-x-icu"',
    limit: 2,
  } as const;
  const list = await tracker(backend, () =>
    connect().subscribe({ table: "issue", limit: 1, include: { labels } }),
  );
  await backend.sql(
    "update label set name = (array['ö', 'å', 'z'])[id]; insert into labelling values (1, 3)",
  );
  await expect.poll(() => list.rows[0]!.labels.map(({ name }: any) => name)).toEqual(["z", "å"]);
});

test("a conflict over a row that has left its window is no deletion", async ({
  backend,
  connect,
  wire,
}) => {
  const client = connect();
  const list = await tracker(backend, () => client.subscribe(LIST));
  wire.down();
  const row = list.rows[0]!;
  const writing = client.transact((tx) => tx.update("issue", row, { ...row, title: "mine" }));
  await backend.sql("update issue set rank = 999, title = 'theirs' where id = 1");
  wire.up();
  client.connect();
  expect(await writing).toMatchObject({ code: "conflict" });
  expect(conflictsOf(client, client.failures[0]!)).toMatchObject([
    { theirs: { title: "theirs" }, columns: ["title"] },
  ]);
});

test("loadMore while a screen resumes gets all the rows", async ({ backend, connect, wire }) => {
  const client = connect();
  const list = await tracker(backend, () => client.subscribe(LIST));
  const locker = await backend.session();
  wire.down();
  await backend.sql("update issue set rank = 0 where id = 9");
  await locker.query("begin; lock comment");
  wire.forget();
  wire.up();
  client.connect();
  await expect.poll(() => wire.types("received")).toContain("SNAPSHOT");
  list.loadMore();
  await expect.poll(() => wire.types("received")).toContain("RESET");
  await locker.query("rollback");
  expect(ids(await list.live())).toEqual([9, 1, 2, 3, 4, 5]);
});

test("a null and the text null are two groups", async ({ backend, connect }) => {
  await backend.sql(`${TRACKER}; update issue set title = case when id < 3 then 'null' end`);
  const totals = connect().subscribe({
    table: "issue",
    groupBy: ["title"],
    aggregates: { n: "count(*)" },
    orderBy: "title",
  });
  expect(await totals.live()).toEqual([
    { title: "null", n: "2" },
    { title: null, n: "28" },
  ]);
});

test("a write whose answer was lost counts once, and sums keep every digit", async ({
  backend,
  connect,
  wire,
}) => {
  await backend.sql(`${TRACKER}; update issue set points = -15.000000000000000000001 where id = 1`);
  const client = connect();
  const totals = client.subscribe({
    table: "issue",
    aggregates: { n: "count(*)", points: "sum(points)" },
  });
  await totals.live();
  const frames = film(client, () => Object.values(totals.rows[0]!).join(" "));
  wire.holdFrom();
  void client.transact((tx) => tx.insert("issue", { id: 40, points: 0.25 }));
  await expect.poll(() => wire.held.map(({ type }) => type)).toContain("TXN_ACCEPTED");
  wire.cut();
  await settled(client);
  await totals.live();
  expect(frames).toEqual(["30 -0.500000000000000000001", "31 -0.250000000000000000001"]);
});

test("a row that a pending write moves to another screen keeps its children", async ({
  backend,
  connect,
  wire,
}) => {
  const client = connect();
  await tracker(backend, () => client.subscribe({ ...LIST, where: { level: "low" } }));
  const high = client.subscribe({ ...LIST, where: { level: "high" }, limit: 1 });
  await high.live();
  wire.down();
  void client.transact((tx) => {
    tx.update("issue", 1, { level: "high" });
    tx.delete("comment", 5);
    tx.update("issue", 2, { level: "high" });
  });
  expect([brief(high.rows), high.hasMore]).toEqual([["1 Ann 4 bug,ux 4"], true]);
  high.loadMore();
  expect([ids(high.rows), high.hasMore]).toEqual([[1, 2], false]);
});

test("a malformed subset throws, and says what is wrong", async ({ connect }) => {
  const client = connect();
  const many = Object.fromEntries(Array.from({ length: 20_000 }, (_, n) => [n, { table: "a" }]));
  const cases: [object, string][] = [
    [{ table: undefined }, "a subset is like"],
    [{ include: { comment: true } }, "a subset is like"],
    [{ include: { comment: "comment" } }, "a subset is like"],
    [{ include: { label: { table: "label", through: 5 } } }, "a subset is like"],
    [{ include: { ["__proto__"]: { table: "comment" } } }, "cannot have"],
    [{ include: many }, "at most 100"],
    ...[-1, 1.5, NaN, "5", []].map((limit): [object, string] => [{ limit }, '"limit" is a whole']),
    [{ where: { OR: { id: 1 } } }, '"OR" takes an array'],
    [{ where: { id: { in: new Set([1]) } } }, '"id" is not JSON'],
    [{ where: { id: () => 1 } }, '"id" is not JSON'],
  ];
  for (const [fields, words] of cases)
    expect(() => client.subscribe({ table: "issue", ...fields })).toThrow(words);
});

test("what is left out of a subset may be said to be nothing", async ({ backend, connect }) => {
  await backend.sql(TRACKER);
  const client = connect();
  for (const limit of [null, Infinity]) {
    const include = { a: undefined, b: false, "": { table: "comment" } };
    expect(await client.subscribe({ table: "issue", limit, include } as any).live()).toHaveLength(
      30,
    );
  }
});

test("long subsets do not end the connection, alone or together", async ({ backend, connect }) => {
  await backend.sql(TRACKER);
  const client = connect();
  const long = (length: number) =>
    client.subscribe({ table: "issue", where: { title: { not: "x".repeat(length) } }, limit: 1 });
  const [tooLong, ...others] = [9e6, ...Array.from({ length: 10 }, (_, n) => 9e5 + n)].map(long);
  await expect(tooLong!.live()).rejects.toMatchObject({ code: "too_large" });
  for (const other of others) expect(ids(await other.live())).toEqual([1]);
});

test("screens with many pending writes show what Postgres then has", async ({
  backend,
  connect,
  wire,
}) => {
  await backend.sql(TRACKER);
  const client = connect();
  const aggregates = { n: "count(*)", rank: "sum(rank)" } as const;
  const list = client.subscribe({ ...LIST, limit: 5 });
  const totals = client.subscribe({
    table: "issue",
    groupBy: ["level"],
    aggregates,
    orderBy: "level",
  });
  const all = ["issue", "person"].map((table) => client.subscribe({ table }));
  await Promise.all([list, totals, ...all].map((it) => it.live()));
  const shown = () => [ids(list.rows), totals.rows];
  wire.down();
  for (let n = 31; n < 130; n++) {
    void client.transact((tx) => tx.insert("issue", { id: n, rank: -((n * 37) % 100) }));
    void client.transact((tx) => tx.insert("comment", { id: n, issue: n }));
    void client.transact((tx) => tx.update("issue", n - 20, { level: n % 2 ? "high" : "low" }));
    if (n % 7 === 0) void client.transact((tx) => tx.update("issue", n - 3, { rank: -n }));
    shown();
  }
  const [expected, frames, children] = [shown(), film(client, shown), brief(list.rows)];
  wire.up();
  client.connect();
  await expect.poll(() => client.state.pending, { timeout: 20_000 }).toBe(0);
  expect([client.failures, frames, brief(list.rows)]).toEqual([[], [expected], children]);
  expect(ids(list.rows)).toEqual(
    await backend.column("select id from issue order by rank, id limit 5"),
  );
});
