import type { Client, Failure, Transaction } from "pgwake";
import { expect, vi } from "vitest";
import { type Backend, tokenFor } from "../support/backend.ts";
import { film, test, titles } from "./fixtures.ts";

async function oneTask(backend: Backend, client: Client) {
  await backend.sql("insert into task (title) values ('a')");
  const tasks = client.subscribe({ table: "task" });
  const [row] = await tasks.live();
  return { tasks, row: row!, id: row!.id };
}

test("a write over several tables shows at once, and is confirmed without a flicker", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { tasks, id } = await oneTask(backend, client);
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  const frames = film(client, () => [titles(tasks.rows), titles(todos.rows)]);

  const outcome = client.transact((tx) => {
    tx.insert("todo", { title: "t" });
    tx.delete("task", id);
    return tx.update("task", tx.insert("task", { title: "b" }), { title: "c" });
  });
  const [shown] = tasks.rows;
  expect(shown).toMatchObject({ title: "c", list: 1, count: 0, doc: null });
  expect([client.state.pending, client.isPending(shown!)]).toEqual([1, true]);
  expect(await outcome).toMatchObject({
    status: "accepted",
    value: { id: shown!.id },
    keys: { 0: { id: 1 } },
  });
  expect([client.state.pending, client.isPending(tasks.rows[0]!)]).toEqual([0, false]);
  expect(tasks.rows).toEqual(await backend.sql("table task"));
  expect(frames).toEqual([
    [["a"], []],
    [["c"], ["t"]],
  ]);
});

test("a conflict rolls back the write and those built on it, and gives the current row", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { tasks, id } = await oneTask(backend, client);
  const failures: Failure[] = [];
  client.on("failure", (failure) => failures.push(failure));
  client.disconnect();
  const outcomes = Promise.all([
    client.transact((tx) => tx.update("task", id, { title: "mine" })),
    client.transact((tx) => tx.update("task", id, { count: 1 })),
    client.transact((tx) => tx.update("task", id, { count: 2 }), { check: "columns" }),
    client.transact((tx) => tx.insert("todo", { title: tx.row("task", id)!.title })),
    client.transact((tx) => tx.insert("todo", { title: "unrelated" })),
  ]);
  await backend.sql("update task set title = 'theirs'");
  const frames = film(client, () => titles(tasks.rows));
  client.connect();

  expect(await outcomes).toMatchObject([
    {
      status: "rejected",
      code: "conflict",
      change: 0,
      current: { title: "theirs" },
      changes: [{ post: { title: "mine" } }],
    },
    { code: "conflict" },
    { code: "dependency" },
    { code: "dependency" },
    { status: "accepted" },
  ]);
  expect(failures).toHaveLength(4);
  expect(frames).toEqual([["mine"], ["theirs"]]);
  expect(tasks.rows).toEqual(await backend.sql("select * from task where count = 0"));
  expect(await backend.column("select title from todo")).toEqual(["unrelated"]);
});

test("an edit from before a backfill conflicts, though the version is the same", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { row } = await oneTask(backend, client);
  await backend.sql("alter table task alter count type int using count + 500");
  const outcome = await client.transact((tx) => tx.update("task", row, { count: 1 }));
  expect(outcome).toMatchObject({ code: "conflict", current: { count: 500 } });
});

test("a write waits until a migration has turned the triggers on again", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { id } = await oneTask(backend, client);
  await backend.sql("alter table task disable trigger user");
  const outcome = client.transact((tx) => tx.update("task", id, { title: "b" }));
  await expect.poll(() => client.state.error?.message).toContain("zz_pgwake_stamp");
  await backend.sql("alter table task enable trigger user");
  expect(await outcome).toMatchObject({ status: "accepted" });
});

test("a row that is passed whole is checked as it was seen", async ({ backend, connect }) => {
  const client = connect();
  const { tasks, row, id } = await oneTask(backend, client);
  await backend.sql("update task set count = 1");
  await expect.poll(() => tasks.rows[0]!.count).toBe(1);

  const edit = { ...row, title: "b" };
  expect(await client.transact((tx) => tx.update("task", row, edit))).toMatchObject({
    code: "conflict",
  });
  expect(await client.transact((tx) => tx.delete("task", row))).toMatchObject({ code: "conflict" });
  const merge = (title: string) =>
    client.transact((tx) => tx.update("task", row, { ...row, title }), { check: "columns" });
  expect(await merge("b")).toMatchObject({ status: "accepted" });
  expect(await merge("c")).toMatchObject({ code: "conflict", current: { title: "b" } });
  expect(client.row("task", id)).toMatchObject({ title: "b", count: 1 });
});

test("with `retry`, contending increments all count", async ({ backend, connect }) => {
  const clients = [connect(), connect(), connect()];
  const { id } = await oneTask(backend, clients[0]!);
  await Promise.all(clients.map((client) => client.subscribe({ table: "task" }).live()));
  const increment = (client: Client) =>
    client.transact((tx) => tx.update("task", id, ({ count }) => ({ count: count + 1 })), {
      retry: 50,
    });
  const outcomes = await Promise.all(
    clients.flatMap((client) => [1, 2, 3, 4].map(() => increment(client))),
  );
  expect(outcomes.map(({ status }) => status)).toEqual(Array(12).fill("accepted"));
  expect(await backend.column("select count from task")).toEqual([12]);
});

test("a rerun shows no rollback, and ends if its row is gone", async ({ backend, connect }) => {
  const client = connect();
  const { tasks, row } = await oneTask(backend, client);
  const rename = (title: string) =>
    client.transact((tx) => tx.update("task", row, { title }), { retry: true });
  await backend.sql("update task set count = 1");
  const outcome = rename("mine");
  const frames = film(client, () => titles(tasks.rows));
  expect(await outcome).toMatchObject({ status: "accepted" });
  expect(frames).toEqual([["mine"]]);

  await backend.sql("delete from task");
  expect(await rename("again")).toMatchObject({ code: "conflict", current: null });
});

test("a write that is sent again applies once, and a bad one holds up no other", async ({
  backend,
  wire,
  connect,
}) => {
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  wire.holdFrom();
  const insert = (title: string) => client.transact((tx) => tx.insert("todo", { title }));
  const outcomes = Promise.all([insert("once"), insert(""), insert("after")]);
  await expect.poll(() => wire.held.filter(({ type }) => type.startsWith("TXN_"))).toHaveLength(3);
  const frames = film(client, () => titles(todos.rows).filter(Boolean));
  wire.cut();

  expect(await outcomes).toMatchObject([
    { status: "accepted" },
    { code: "constraint", constraint: "todo_title_check" },
    { status: "accepted" },
  ]);
  expect(await backend.column("select title from todo order by id")).toEqual(["once", "after"]);
  expect(frames).toEqual([["after", "once"]]);
});

test("a key that Postgres makes has a stand-in, which later writes may use", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  client.disconnect();
  void client.transact((tx) => tx.insert("todo", { title: "a" }));
  const { id } = todos.rows[0]!;
  void client.transact((tx) => tx.update("todo", id, { title: "b" }));
  const last = client.transact((tx) => tx.insert("todo", { title: "child", parent: id }));
  const frames = film(client, () => titles(todos.rows));
  client.connect();

  expect(await last).toMatchObject({ status: "accepted" });
  expect(frames).toEqual([["b", "child"]]);
  expect(await client.transact((tx) => tx.update("todo", id, { done: true }))).toMatchObject({
    keys: [{ id: 1 }],
  });
  expect(await backend.sql("select id, title, done, parent from todo order by id")).toEqual([
    { id: 1, title: "b", done: true, parent: null },
    { id: 2, title: "child", done: false, parent: 1 },
  ]);
  const together = client.transact((tx) =>
    tx.insert("todo", { title: "y", parent: tx.insert("todo", { title: "x" }).id }),
  );
  await expect(together).rejects.toThrow("same transaction");
});

test("a load that already includes a write does not show it twice", async ({
  backend,
  wire,
  connect,
}) => {
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  wire.holdFrom();
  const outcome = client.transact((tx) => tx.insert("todo", { title: "a" }));
  await expect.poll(() => wire.held.at(-1)?.type).toBe("TXN_ACCEPTED");
  wire.down();
  await backend.sql("alter table todo add extra serial");
  const frames = film(client, () => titles(todos.rows));
  wire.up();
  await outcome;
  expect(todos.rows).toMatchObject([{ id: 1, extra: 1 }]);
  expect(frames).toEqual([["a"]]);
});

test("an accepted write stays shown while its subset reloads", async ({
  backend,
  wire,
  connect,
}) => {
  const client = connect();
  await backend.sql("insert into task (title) values ('a')");
  // A lock on the subquery's table keeps the subset loading, and lets the write through.
  const subset = { table: "task", where: "not exists (select from todo where id < 0)" } as const;
  const tasks = client.subscribe(subset);
  const { id } = (await tasks.live())[0]!;
  const frames = film(client, () => titles(tasks.rows));
  const locker = await backend.session();
  await locker.query("begin; lock todo");
  await backend.sql("alter table task add extra serial");
  await expect.poll(() => tasks.status).toBe("loading");

  const outcome = await client.transact((tx) => tx.update("task", id, { title: "b" }));
  expect([outcome.status, tasks.status]).toEqual(["accepted", "loading"]);
  expect(wire.types("received")).not.toContain("TXN");
  const listener = vi.fn();
  client.subscribe(subset, listener);
  client.connect();
  expect(listener).not.toHaveBeenCalled();
  await locker.query("rollback");
  expect(await tasks.live()).toEqual(await backend.sql("table task"));
  expect(frames).toEqual([["a"], ["b"]]);
});

test("a write that changes the writer's own membership is settled", async ({
  backend,
  connect,
}) => {
  await backend.sql("insert into note values (1, 1, 'a'), (3, 3, 'b')");
  const client = connect({ token: tokenFor("ann") });
  const notes = client.subscribe({ table: "note" });
  await Promise.all([notes.live(), client.subscribe({ table: "membership" }).live()]);
  const outcome = await client.transact((tx) => {
    tx.update("note", 1, { body: "goodbye" });
    tx.update("membership", { team: 1, person: "ann" }, { team: 3 });
  });
  expect(outcome.status).toBe("accepted");
  expect(notes.rows).toMatchObject([{ id: 3 }]);
  expect(client.rows("note")).toEqual(notes.rows);
});

test("a write needs no subscription", async ({ backend, connect }) => {
  await backend.sql("insert into todo (id, title) values (9, 'a')");
  const [row] = await backend.sql("table todo");
  const client = connect();
  expect(await client.transact((tx) => tx.insert("task", { title: "b" }))).toMatchObject({
    status: "accepted",
  });
  await backend.sql("update todo set done = true");
  const rename = client.transact((tx) => tx.update("todo", row, { title: "c" }), { retry: 1 });
  expect(await rename).toMatchObject({ status: "accepted" });
  expect(await client.transact((tx) => tx.delete("todo", 9))).toMatchObject({ code: "invalid" });
  expect(await client.transact(() => 5)).toMatchObject({ status: "accepted", value: 5 });
  expect(await backend.sql("select title, done from todo")).toEqual([{ title: "c", done: true }]);
});

test("bad writes fail alone, and write nothing", async ({ backend, connect }) => {
  const client = connect();
  const { tasks, id } = await oneTask(backend, client);
  client.on("failure", () => {});
  const update = (patch: object) => client.transact((tx) => tx.update("task", id, patch));
  await expect(update({ doc: { when: new Date("never") } })).rejects.toThrow('"when"');
  await expect(update({ doc: new Map([[1, 2]]) })).rejects.toThrow('"doc"');
  await expect(client.transact(async (tx) => tx.delete("task", id))).rejects.toThrow("await");
  expect(await update({ title: "é".repeat(4.2e6) })).toMatchObject({ code: "too_large" });
  expect(await update({ nope: 1 })).toMatchObject({
    code: "invalid",
    message: expect.stringMatching(/nope/),
  });
  expect(await update({ count: NaN })).toMatchObject({ code: "invalid" });
  expect(await update({ title: "\ud800" })).toMatchObject({ code: "invalid" });
  expect(client.state).toMatchObject({ connection: "online", pending: 0 });
  expect(tasks.rows).toEqual(await backend.sql("select * from task where title = 'a'"));
});

test("a write that is too old to tell is reported as unknown", async ({ backend, connect }) => {
  const client = connect();
  const { tasks, id } = await oneTask(backend, client);
  client.on("failure", () => {});
  await backend.sql("update pgwake.installation set forgotten_lsn = 'FF/0'");
  const outcome = await client.transact((tx) => tx.delete("task", id));
  expect(outcome).toMatchObject({ status: "unknown", code: "forgotten" });
  expect(titles(tasks.rows)).toEqual(["a"]);
});

test("closing ends the promises that are open", async ({ connect, wire }) => {
  wire.down();
  const client = connect();
  const live = client.subscribe({ table: "todo" }).live();
  const outcome = client.transact((tx) => tx.insert("todo", { title: "a" }));
  client.close();
  await expect(live).rejects.toThrow("closed");
  expect(await outcome).toMatchObject({ status: "unknown", code: "closed" });
  await expect(client.transact(() => {})).rejects.toThrow("closed");
});

test.for([undefined, "columns"] as const)(
  "the edits in a form's copy of a row are saved (check: %s)",
  async (check, { backend, connect }) => {
    const client = connect();
    const { tasks, row } = await oneTask(backend, client);
    const save = (form: object, more = {}) =>
      client.transact((tx) => tx.update("task", form, { ...form, ...more }), { check });
    await save({ ...row, title: "b" });
    await save({ ...tasks.rows[0], title: "c" }, { count: 1 });
    await save(Object.freeze({ ...tasks.rows[0], list: 2 }));
    expect(await save({ ...row, title: "stale" })).toMatchObject({ code: "conflict" });
    expect(await backend.sql("select title, count, list from task")).toEqual([
      { title: "c", count: 1, list: 2 },
    ]);
  },
);

test("a rerun leaves alone the columns that were only spread into the patch", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { row } = await oneTask(backend, client);
  await backend.sql("update task set count = 9");
  await client.transact((tx) => tx.update("task", row, { ...row, title: "b" }), { retry: true });
  expect(await backend.sql("select title, count from task")).toEqual([{ title: "b", count: 9 }]);
});

test("of many edits to a row, each column shows its last, also after one fails", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { tasks, id } = await oneTask(backend, client);
  client.disconnect();
  const patches = [
    { title: "b" },
    { count: 1 },
    { list: 2 },
    { count: 2 },
    { title: "" },
    { count: 3 },
  ];
  const outcomes = patches.map((patch) =>
    client.transact((tx) => tx.update("task", id, patch), { check: "columns" }),
  );
  const frames = film(client, () =>
    tasks.rows.map(({ title, count, list }) => [title, count, list]),
  );
  client.connect();
  await Promise.all(outcomes);
  expect(frames).toEqual([[["", 3, 2]], [["b", 3, 2]]]);
});

test("saving a form never undoes what others changed", async ({ backend, connect }) => {
  const client = connect();
  const { tasks, row } = await oneTask(backend, client);
  await backend.sql("update task set count = 9");
  await expect.poll(() => tasks.rows[0]!.count).toBe(9);
  const save = (seen: object, patch: object): Promise<any> =>
    client.transact((tx) => tx.update("task", seen, patch), { check: "columns", retry: 2 });
  const { value } = await save(row, { title: "b", count: 0 });
  expect(await save(value, { title: "b", count: 0 })).toMatchObject({ status: "accepted" });
  expect(await save(row, { ...row })).toMatchObject({ status: "accepted" });
  const copy = { ...row, title: "c" };
  expect(await save(copy, copy)).toMatchObject({ code: "conflict", current: { count: 9 } });
  expect(await backend.sql("select title, count from task")).toEqual([{ title: "b", count: 9 }]);
});

test("a rerun sees the edit that a failed one had overwritten", async ({ backend, connect }) => {
  await backend.sql("insert into todo (title) values ('a')");
  const client = connect();
  const { id } = await oneTask(backend, client);
  await client.subscribe({ table: "todo" }).live();
  client.disconnect();
  const add = (n: number) => (row: any) => ({ count: row.count + n });
  const outcomes = Promise.all([
    client.transact((tx) => tx.update("todo", 1, { title: "" })),
    client.transact((tx) => tx.update("task", id, add(10))),
    client.transact((tx) => [tx.update("todo", 1, { done: true }), tx.update("task", id, add(1))], {
      retry: true,
    }),
    client.transact((tx) => tx.update("task", id, { title: "b" }), { check: "columns" }),
  ]);
  client.connect();
  await outcomes;
  expect(await backend.sql("select title, count from task")).toEqual([{ title: "b", count: 11 }]);
});

test("a write goes on when an earlier one fails that it did not build on", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { tasks, id } = await oneTask(backend, client);
  client.disconnect();
  const drag = client.transact((tx) => tx.update("task", id, { list: 2 }), { check: "columns" });
  // As a form does, it passes the columns that the user left alone too.
  const [seen] = tasks.rows;
  const notes = client.transact((tx) => tx.update("task", seen!, { list: 2, title: "notes" }), {
    check: "columns",
  });
  const computed = client.transact(
    (tx) => tx.update("task", id, ({ count }) => ({ count: count + 1 })),
    { check: "columns" },
  );
  const copied = client.transact((tx) => tx.update("task", id, ({ list }) => ({ doc: list })), {
    check: "columns",
  });
  await backend.sql("update task set list = 3");
  client.connect();

  expect(await Promise.all([drag, notes, computed, copied])).toMatchObject([
    { code: "conflict" },
    { status: "accepted" },
    { status: "accepted" },
    { code: "dependency", cause: (await drag).id },
  ]);
  expect(await backend.sql("select list, title, count, doc from task")).toEqual([
    { list: 3, title: "notes", count: 1, doc: null },
  ]);
});

test("a write by version goes on after earlier ones are refused, and still notices others' edits", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const { id } = await oneTask(backend, client);
  const queue = async (meanwhile: string) => {
    client.disconnect();
    const patches = [{ title: "" }, { list: "x" }, { count: client.row("task", id)!.count + 1 }];
    const outcomes = patches.map((patch) =>
      client.transact((tx) => (tx.update("task", id, patch), tx.id)),
    );
    await backend.sql(meanwhile);
    client.connect();
    return (await Promise.all(outcomes)).at(-1)!;
  };
  const outcome = await queue("select");
  expect(outcome).toMatchObject({ status: "accepted", value: outcome.id });
  expect(await queue("update task set doc = '1'")).toMatchObject({ code: "conflict" });
  expect(await backend.column("select count from task")).toEqual([1]);
});

test("reading a column that is not loaded fails, and writes nothing", async ({
  backend,
  connect,
}) => {
  await backend.sql(`insert into task (title, doc) values ('a', '"text"')`);
  const client = connect();
  const [{ id }] = (await client.subscribe({ table: "task", columns: ["title"] }).live()) as any;
  for (const build of [
    (tx: Transaction) => tx.update("task", id, (row) => ({ doc: row.doc + "!" })),
    (tx: Transaction) => tx.update("task", id, { doc: tx.row("task", id)!.doc + "!" }),
    (tx: Transaction) => tx.update("task", id, { title: "b" }).doc,
  ]) {
    await expect(client.transact(build)).rejects.toThrow(
      'column "doc" of this row of "task" is not loaded',
    );
  }
  const outcome = await client.transact((tx) =>
    tx.update("task", id, (row) => ({
      ...structuredClone(row),
      title: `${JSON.parse(JSON.stringify(row)).title}!`,
      count: 1,
    })),
  );
  expect(outcome).toMatchObject({ status: "accepted", value: { title: "a!" } });
  expect(await backend.sql("select title, count, doc from task")).toEqual([
    { title: "a!", count: 1, doc: "text" },
  ]);
});

test("a backfill of a long value is noticed, and a write that just fits still does", async ({
  backend,
  connect,
}) => {
  await backend.sql("insert into task (title) values (repeat('a', 5000000))");
  const client = connect();
  const tasks = client.subscribe({ table: "task" });
  const rename = (row: any, title: string) =>
    client.transact((tx) => tx.update("task", row, { title }));
  expect(await rename((await tasks.live())[0], "b".repeat(5e6))).toMatchObject({
    status: "accepted",
  });
  expect(await rename(tasks.rows[0], "c".repeat(2000))).toMatchObject({ status: "accepted" });
  const [row] = tasks.rows;
  await backend.sql("alter table task alter title type text using upper(title)");
  expect(await rename(row, "d")).toMatchObject({
    code: "conflict",
    message: expect.stringContaining("title"),
  });
});
