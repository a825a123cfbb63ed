import type { Client, Transaction } from "pgwake";
import { conflictsOf, resolve } from "pgwake/conflicts";
import { expect } from "vitest";
import type { Backend } from "../support/backend.ts";
import { test } from "./fixtures.ts";

/** Makes these writes offline, while someone else runs `theirs`. */
async function clash(
  backend: Backend,
  client: Client,
  theirs: string,
  ...mine: ((tx: Transaction) => unknown)[]
) {
  await backend.sql("insert into todo (title) values ('base')");
  await client.subscribe({ table: "todo" }).live();
  client.disconnect();
  const outcomes = mine.map((build) => client.transact(build, { check: "columns" }));
  await backend.sql(theirs);
  client.connect();
  await Promise.all(outcomes);
  return client.failures[0]!;
}

const todos = (backend: Backend) => backend.sql("select title, done, parent from todo order by id");

test("a failure stays listed until it is dismissed", async ({ connect }) => {
  const client = connect();
  await client.subscribe({ table: "todo" }).live();
  const lists: unknown[] = [];
  client.on("failures", (list) => lists.push(list));
  const refused = await client.transact((tx) => tx.insert("todo", { title: "" }));
  const missing = await client.transact((tx) => tx.update("todo", 9, { title: "typed" }));
  expect(missing).toMatchObject({ code: "conflict", changes: [{ post: { title: "typed" } }] });
  client.dismiss(refused);
  client.dismiss(refused);
  expect(lists).toEqual([[refused], [refused, missing], [missing]]);
  expect(client.failures).toBe(lists[2]);
});

test.for([
  ["mine", "mine 2"],
  ["theirs", "theirs"],
  [{ title: "both" }, "both"],
] as const)(
  "resolving with %j keeps all that does not clash",
  async ([choice, title], { backend, connect }) => {
    const client = connect();
    const failure = await clash(
      backend,
      client,
      "update todo set title = 'theirs', parent = 1",
      (tx) => [
        tx.update("todo", 1, { title: "mine", done: true }),
        tx.insert("todo", { title: "new" }),
      ],
      (tx) => tx.update("todo", 1, { title: "mine 2" }),
      (tx) => tx.insert("todo", { title: "child", parent: client.rows("todo").at(-1)!.id }),
    );
    expect(conflictsOf(client, failure)).toMatchObject([
      {
        base: { title: "base" },
        mine: { title: "mine 2", done: true },
        theirs: { title: "theirs", parent: 1 },
        columns: ["title"],
      },
    ]);

    const [outcomes, repeated] = await Promise.all([
      resolve(client, failure, choice),
      resolve(client, failure, choice),
    ]);
    expect([new Set(outcomes.map((it) => it.status)), repeated, client.failures]).toEqual([
      new Set(["accepted"]),
      [],
      [],
    ]);
    expect(await todos(backend)).toEqual([
      { title, done: true, parent: 1 },
      { title: "new", done: false, parent: null },
      {
        title: "child",
        done: false,
        parent: (await backend.column("select id from todo where title = 'new'"))[0],
      },
    ]);
  },
);

test("a conflict follows further edits, and one that the user has not seen is not overwritten", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const failure = await clash(backend, client, "update todo set title = 'second'", (tx) =>
    tx.update("todo", 1, { title: "mine" }),
  );
  expect(conflictsOf(client, failure)).toBe(conflictsOf(client, failure));
  await backend.sql("update todo set title = 'third'");
  await expect.poll(() => conflictsOf(client, failure)[0]!.theirs!.title).toBe("third");

  await backend.sql("update todo set title = 'unseen'");
  await expect.poll(() => client.row("todo", 1)!.title).toBe("unseen");
  const [again] = await resolve(client, failure, "mine");
  expect(client.failures).toEqual([again]);
  expect(conflictsOf(client, client.failures[0]!)).toMatchObject([
    { mine: { title: "mine" }, theirs: { title: "unseen" } },
  ]);
});

test("a write that was computed from a value which gave way stays listed", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const failure = await clash(
    backend,
    client,
    "update todo set title = 'theirs'",
    (tx) => tx.update("todo", 1, { title: "mine" }),
    (tx) => tx.insert("todo", { title: `copy of ${tx.row("todo", 1)!.title}` }),
  );
  expect(await resolve(client, failure, "theirs")).toEqual([]);
  expect(client.failures).toMatchObject([
    { code: "dependency", changes: [{ post: { title: "copy of mine" } }] },
  ]);
});

const edit = (tx: Transaction) => tx.update("todo", 1, { title: "mine" });
const remove = (tx: Transaction) => tx.delete("todo", 1);
const add = (tx: Transaction) => tx.insert("todo", { id: 5, title: "mine" });

test.for([
  ["an edit of a deleted row", edit, "delete from todo", ["title"], ["mine"], []],
  ["a deletion of an edited row", remove, "update todo set done = true", ["done"], [], ["base"]],
  ["two deletions", remove, "delete from todo", [], [], []],
  [
    "two inserts",
    add,
    "insert into todo values (5, 'theirs')",
    ["title"],
    ["base", "mine"],
    ["base", "theirs"],
  ],
  [
    "two equal inserts",
    add,
    "insert into todo values (5, 'mine')",
    [],
    ["base", "mine"],
    ["base", "mine"],
  ],
] as const)(
  "%s can go either way",
  async ([, mine, theirs, columns, ...results], { backend, connect }) => {
    for (const [place, side] of (["mine", "theirs"] as const).entries()) {
      await backend.sql("truncate todo restart identity");
      const client = connect();
      const failure = await clash(backend, client, theirs, mine);
      expect(conflictsOf(client, failure)).toMatchObject([{ columns }]);
      await resolve(client, failure, side);
      expect([await backend.column("select title from todo order by id"), client.failures]).toEqual(
        [results[place], []],
      );
    }
  },
);

test("a bad choice leaves the failure listed", async ({ backend, connect }) => {
  const client = connect();
  const failure = await clash(backend, client, "update todo set title = 'theirs'", edit);
  await expect(resolve(client, failure, "ours" as any)).rejects.toThrow('"mine", "theirs"');
  await expect(resolve(client, failure, { title: new Map() })).rejects.toThrow("not JSON");
  await expect(resolve(client, failure, (async () => "mine") as any)).rejects.toThrow("promise");
  await expect(resolve(client, failure, { titel: "both" })).rejects.toThrow('"titel"');
  expect(client.failures).toEqual([failure]);
});

test("values that JSON would drop are refused, not accepted", async ({ backend, connect }) => {
  await backend.sql("insert into todo (title) values ('base')");
  const client = connect();
  await client.subscribe({ table: "todo" }).live();
  for (const patch of [
    async () => ({ title: "x" }),
    new Map([["title", "x"]]),
    { title: () => "x" },
  ])
    await expect(client.transact((tx) => tx.update("todo", 1, patch as any))).rejects.toThrow(
      TypeError,
    );
});

test("an insert that clashes with a row which has since gone can give way", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const failure = await clash(backend, client, "insert into todo values (5, 'theirs')", add);
  await backend.sql("delete from todo where id = 5");
  await expect.poll(() => conflictsOf(client, failure)[0]!.theirs).toBeNull();
  expect(await resolve(client, failure, "theirs")).toEqual([]);
  expect(await backend.column("select title from todo")).toEqual(["base"]);
});

test("a rerun that throws leaves the edit listed", async ({ backend, connect }) => {
  await backend.sql("insert into todo (title) values ('base')");
  const client = connect();
  const [row] = await client.subscribe({ table: "todo" }).live();
  await backend.sql("update todo set done = true");
  let runs = 0;
  const build = (tx: Transaction) => {
    if (runs++) throw new Error("no more");
    tx.update("todo", row!, { title: "mine" });
  };
  await expect(client.transact(build, { retry: true })).rejects.toThrow("no more");
  expect(client.failures).toMatchObject([
    { code: "conflict", changes: [{ post: { title: "mine" } }] },
  ]);
});

test("a write whose function stopped at a missing row is not made again in part", async ({
  connect,
}) => {
  const client = connect();
  await client.subscribe({ table: "todo" }).live();
  await client.transact((tx) => [add(tx), edit(tx), tx.delete("todo", 5)]);
  const [failure] = client.failures;
  await expect(resolve(client, failure!)).rejects.toThrow("missing row");
  expect([conflictsOf(client, failure!), client.failures]).toEqual([[], [failure]]);
});

test("trying a refused write again overwrites nothing that has changed since", async ({
  backend,
  connect,
}) => {
  await backend.sql(
    "insert into todo (title) values ('base'); alter table todo add constraint no check (title <> 'mine')",
  );
  const client = connect();
  await client.subscribe({ table: "todo" }).live();
  await Promise.all([client.transact(edit), client.transact(add)]);
  await backend.sql(
    "alter table todo drop constraint no; update todo set title = 'theirs'; insert into todo values (5, 'theirs')",
  );
  await expect.poll(() => client.rows("todo")).toHaveLength(2);
  const outcomes = await Promise.all(client.failures.map((it) => resolve(client, it)));
  expect(outcomes.flat()).toMatchObject([{ code: "conflict" }, { code: "conflict" }]);
  expect(await backend.column("select title from todo")).toEqual(["theirs", "theirs"]);
});
