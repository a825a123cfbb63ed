import { expect, vi } from "vitest";
import { tokenFor } from "../support/backend.ts";
import { film, test, titles } from "./fixtures.ts";

test("a subset loads, goes live and follows every kind of change", async ({ backend, connect }) => {
  await backend.sql("insert into todo (title) values ('a'), ('b')");
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  expect({ ...todos }).toMatchObject({ status: "loading", loaded: false, rows: [] });
  expect(titles(await todos.live())).toEqual(["a", "b"]);

  await backend.sql("update todo set id = 7 where id = 1; delete from todo where id = 2");
  await expect.poll(() => todos.rows).toMatchObject([{ id: 7, title: "a" }]);
  expect(client.row("todo", 7)).toBe(todos.rows[0]);
  expect(client.row("todo", 1)).toBeUndefined();
  await backend.sql("truncate todo");
  await expect.poll(() => client.rows("todo")).toEqual([]);
});

test("listeners run once for a transaction that comes in parts", async ({
  backend,
  wire,
  connect,
}) => {
  const client = connect();
  const seen: number[][] = [];
  const count = () => [client.rows("todo").length, client.rows("task").length];
  await client.subscribe({ table: "task" }).live();
  await client.subscribe({ table: "todo" }, () => seen.push(count())).live();
  client.on("change", (changes) => seen.push([changes.length]));
  seen.length = 0;

  await backend.sql(`insert into todo (title) select repeat('x', 1000) from generate_series(1, 3000);
                     insert into task (title) values ('last')`);
  await expect.poll(count).toEqual([3000, 1]);
  expect(wire.received.filter(({ payload }) => payload.more).length).toBeGreaterThan(1);
  expect(seen).toEqual([[3000, 1], [3001]]);
});

test("half a transaction is dropped with its connection", async ({ backend, wire, connect }) => {
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  const frames = film(client, () => todos.rows.length);
  wire.holdFrom(({ type, payload }) => type === "TXN" && !payload.more);
  await backend.sql(
    "insert into todo (title) select repeat('x', 1000) from generate_series(1, 3000)",
  );
  await expect.poll(() => wire.held).not.toEqual([]);
  wire.cut();
  await expect.poll(() => frames).toEqual([0, 3000]);
});

test("rows that did not change keep their identity, also through a reload", async ({
  backend,
  wire,
  connect,
}) => {
  await backend.sql(`insert into task (title, doc) values ('a', '{"deep": [1]}'), ('b', null)`);
  const client = connect();
  const tasks = client.subscribe({ table: "task" });
  const kept = (await tasks.live()).find(({ title }) => title === "a");
  await backend.sql("update task set count = 1 where title = 'b'");
  await expect.poll(() => tasks.rows.some(({ count }) => count)).toBe(true);
  const before = tasks.rows;
  expect(before).toContain(kept);

  const frames = film(client, () => [tasks.status, tasks.rows.length]);
  await backend.sql("alter table task alter count type int using count + 0");
  await expect
    .poll(() => frames)
    .toEqual([
      ["live", 2],
      ["loading", 2],
      ["live", 2],
    ]);
  expect(wire.received.at(-3)).toMatchObject({ type: "RESET", payload: { reason: "schema" } });
  expect(tasks.rows).toBe(before);
});

test("rows are merged over subsets, and stay while any has them", async ({ backend, connect }) => {
  await backend.sql("insert into todo (title, done) values ('a', false), ('b', true)");
  const client = connect({ linger: 0 });
  const names = client.subscribe({ table: "todo", columns: ["title"] });
  const open = client.subscribe({
    table: "todo",
    columns: ["done"],
    where: "done = $1",
    params: [false],
  });
  await Promise.all([names.live(), open.live()]);
  expect(client.row("todo", 1)).toMatchObject({ title: "a", done: false });
  expect(client.row("todo", 2)).not.toHaveProperty("done");
  expect(titles(open.rows)).toEqual(["a"]);

  await backend.sql("update todo set done = not done");
  await expect.poll(() => titles(open.rows)).toEqual(["b"]);
  expect(client.row("todo", 1)).not.toHaveProperty("done");
  names.unsubscribe();
  await expect
    .poll(() => client.rows("todo").map(({ id, title }) => [id, title]))
    .toEqual([[2, undefined]]);
});

test("equal subsets are one until the last subscription ends", async ({
  backend,
  wire,
  connect,
}) => {
  const client = connect({ linger: 0 });
  const asked = () =>
    wire.sent
      .filter(({ type }) => type === "SUBSCRIBE")
      .map(({ payload }) => payload.add.length - payload.remove.length);
  const [first, second] = [
    client.subscribe({ table: "todo" }),
    client.subscribe({ table: "todo" }),
  ];
  await first.live();
  first.unsubscribe();
  first.unsubscribe();
  await backend.sql("insert into todo (title) values ('a')");
  await expect.poll(() => titles(second.rows)).toEqual(["a"]);
  expect(asked()).toEqual([1]);
  second.unsubscribe();
  await expect.poll(asked).toEqual([1, -1]);
  expect(client.rows("todo")).toEqual([]);
});

test("late messages for a dropped subset do not reach its successor", async ({
  backend,
  wire,
  connect,
}) => {
  await backend.sql("insert into todo (title) values ('old')");
  const client = connect({ linger: 0 });
  wire.holdFrom(({ type }) => type === "RESET");
  const dropped = client.subscribe({ table: "todo" });
  await expect.poll(() => wire.held.at(-1)?.type).toBe("READY");
  dropped.unsubscribe();
  await expect.poll(() => wire.held.filter(({ type }) => type === "READY").length).toBe(2);
  await backend.sql("update todo set title = 'new'");
  const todos = client.subscribe({ table: "todo" });
  wire.release();
  expect(titles(await todos.live())).toEqual(["new"]);
});

test("a subset in error has no rows, stops no other, and is tried again", async ({
  backend,
  wire,
  connect,
}) => {
  await backend.sql("insert into todo (title) values ('a')");
  const client = connect();
  const [todos, bad] = [
    client.subscribe({ table: "todo" }),
    client.subscribe({ table: "todo", where: "nope" }),
  ];
  await expect(bad.live()).rejects.toMatchObject({
    code: "invalid",
    message: expect.stringMatching(/nope/),
  });
  expect(await todos.live()).toHaveLength(1);

  await backend.sql("revoke select on todo from visitor");
  await expect.poll(() => todos.error?.code).toBe("forbidden");
  expect({ ...todos }).toMatchObject({ status: "error", loaded: false, rows: [] });
  await backend.sql("grant select on todo to visitor");
  wire.cut();
  await expect.poll(() => [todos.status, todos.rows.length]).toEqual(["live", 1]);
});

test("rows come and go with a membership", async ({ backend, connect }) => {
  await backend.sql("insert into note values (1, 1, 'ours'), (2, 2, 'mine'), (3, 3, 'his')");
  const notes = connect({ token: tokenFor("ann") }).subscribe({ table: "note" });
  const ids = () => notes.rows.map(({ id }) => id).sort();
  await notes.live();
  expect(ids()).toEqual([1, 2]);
  await backend.sql("update membership set team = 3 where team = 2");
  await expect.poll(ids).toEqual([1, 3]);
});

test("a listener may write, and others still hear of changes in order", async ({
  backend,
  connect,
}) => {
  const client = connect();
  await client.subscribe({ table: "task" }).live();
  const heard: unknown[] = [];
  const stop = client.on("change", ([change]) => {
    stop();
    void client.transact((tx) => tx.update("task", change!.key, { title: "second" }));
  });
  client.on("change", ([change]) => heard.push(change!.post!.title));
  await backend.sql("insert into task (title) values ('first')");
  await expect.poll(() => heard).toEqual(["first", "second"]);
});

test("in development, mistakes are named", async ({ backend, connect }) => {
  const warnings = vi.spyOn(console, "warn").mockClear().mockReturnValue();
  const client = connect();
  expect(() => client.subscribe({ table: "todo", wher: "done" } as any)).toThrow('no "wher"');
  expect(() => client.subscribe({ table: "todo", where: ["done"] } as any)).toThrow("SQL");
  expect(() => client.subscribe("todo" as any)).toThrow("{ table");
  expect(() => connect({ url: "localhost:7070" })).toThrow("ws://");

  await backend.sql(`insert into task (title, doc) values ('a', '{"list": []}')`);
  const [row] = await client.subscribe({ table: "task" }).live();
  expect(() => row!.doc.list.push(1)).toThrow(TypeError);
  client.subscribe({ table: "nope" });
  await client.transact((tx) => tx.insert("task", { titel: "a" }));
  connect({ user: "ann" }).connect();
  await expect
    .poll(() => warnings.mock.calls.join())
    .toMatch(/"nope" failed.*"titel".*user is "ann"/);
});

test("a subset that was refused before its table existed is loaded once it does", async ({
  backend,
  connect,
}) => {
  const client = connect();
  const listener = vi.fn();
  const later = client.subscribe({ table: "later" }, listener);
  const refusals: unknown[] = [];
  client.on("message", ({ type }) => type === "ERROR" && refusals.push(type));
  await expect.poll(() => refusals.length).toBe(2);
  expect(listener).toHaveBeenCalledOnce();
  await backend.sql(
    "create table later as select 1 id; alter table later add primary key (id); select pgwake.enable('later')",
  );
  await expect
    .poll(() => ({ ...later }))
    .toMatchObject({ status: "live", error: undefined, rows: [{ id: 1 }] });
});

test("messages of unknown types change nothing", async ({ backend, wire, connect }) => {
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  const frames = film(client, () => todos.status);
  const lock = await backend.session();
  await lock.query("begin; lock todo in exclusive mode");
  let id = "";
  const outcome = client.transact((tx) => (tx.insert("todo", { title: "a" }), (id = tx.id)));
  const heard = new Promise((resolve) =>
    client.on("message", ({ type }) => /QUEUED/.test(type) && resolve(type)),
  );
  wire.inject({ type: "HINT", payload: { subset: todos.id } });
  wire.inject({ type: "TXN_QUEUED", payload: { id } });
  await heard;
  await lock.query("rollback");
  expect(await outcome).toMatchObject({ status: "accepted" });
  expect([frames, titles(todos.rows)]).toEqual([["live"], ["a"]]);
});

test("only what changed is sent, and listeners get whole rows", async ({
  backend,
  wire,
  connect,
}) => {
  await backend.sql("insert into task (title) values (repeat('a', 50000))");
  const client = connect();
  const [prior] = await client.subscribe({ table: "task" }).live();
  const heard = new Promise<any>((resolve) =>
    client.on("message", (it) => it.type === "TXN" && resolve(it.payload)),
  );
  wire.forget();
  const [post] = await backend.sql("update task set count = 1 returning *");
  expect((await heard).changes).toEqual([
    { type: "UPDATE", table: "task", subset: "1", prior, post },
  ]);
  expect(JSON.stringify(wire.received).length).toBeLessThan(1000);
});

test("a new column costs no rows, live or after a resume", async ({ backend, wire, connect }) => {
  await backend.sql("insert into todo (title) values ('a'), ('b'); insert into note values (1, 1)");
  const client = connect({ token: tokenFor("ann") });
  const subsets = [
    client.subscribe({ table: "todo", where: "not done" }),
    client.subscribe({ table: "note" }),
  ];
  await Promise.all(subsets.map((it) => it.live()));
  const isExact = async () => {
    const truth = [await backend.sql("table todo order by id"), await backend.sql("table note")];
    await expect.poll(() => subsets.map(({ rows }) => rows)).toEqual(truth);
  };
  wire.forget();
  await backend.sql(
    "alter table todo add a int, add b text not null default 'x'; alter table note add c int default 3",
  );
  await isExact();
  expect(subsets[0]!.columns.at(-1)).toMatchObject({ name: "b", default: { value: "x" } });

  const witness = connect({ url: backend.url });
  const watched = witness.subscribe({ table: "todo" });
  await watched.live();
  client.disconnect();
  await backend.sql("alter table todo add c int default 7; update todo set c = null where id = 1");
  await expect.poll(() => watched.rows[0]!.c).toBe(null);
  client.connect();
  await isExact();
  expect(wire.received.filter(({ type }) => type === "RESET")).toEqual([]);
});

test("adding a subset to many names only that one", async ({ wire, connect }) => {
  const client = connect();
  const subset = (list: number) => ({ table: "task", where: "list = $1", params: [list] });
  await Promise.all(Array.from({ length: 60 }, (_, list) => client.subscribe(subset(list)).live()));
  wire.forget();
  const ready = new Promise<any>((resolve) =>
    client.on("message", (it) => it.type === "READY" && resolve(it.payload)),
  );
  await client.subscribe(subset(60)).live();
  expect(JSON.stringify(wire.sent).length).toBeLessThan(300);
  expect(Object.keys(wire.received.at(-1)!.payload.handles)).toEqual(["61"]);
  expect(Object.keys((await ready).handles)).toHaveLength(61);
});
