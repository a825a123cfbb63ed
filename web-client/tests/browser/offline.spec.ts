import { expect, type Page } from "@playwright/test";
import { insert, rows, saved, SETTLED, status, stored, test } from "./fixtures.ts";

const WEEK = 7 * 24 * 3600 * 1000;

test("edits made offline survive a reload and a week, and are then applied once", async ({
  backend,
  tab,
  wire,
}) => {
  await backend.sql("insert into todo (title) values ('a'), ('b'), ('c')");
  const page = await tab();
  await saved(page, "a");
  wire.down();
  await insert(page, "new");
  await page.evaluate(() => {
    void client.transact((tx) =>
      tx.update(
        "todo",
        subset.rows.find((it) => it.title === "new"),
        { title: "newer" },
      ),
    );
    void client.transact((tx) => tx.delete("todo", 1));
    void client.transact((tx) => tx.update("todo", 2, { title: "mine" }));
  });
  await expect.poll(() => stored(page)).toContain("mine");
  await page.clock.install({ time: Date.now() + WEEK });
  await page.reload();
  await expect(rows(page)).toHaveText("c,mine,newer");
  await expect(status(page)).toHaveText("offline loading 4 indexeddb");

  // By then the server's log has moved on.
  await backend.kill();
  backend.loseLog();
  await backend.sql("update todo set title = 'theirs' where id = 2");
  await backend.serve();
  wire.up();
  await expect(status(page)).toHaveText(SETTLED);
  expect(await page.evaluate(() => shown)).toEqual(["", "c,mine,newer", "c,newer,theirs"]);
  expect(await page.evaluate(() => failures)).toMatchObject([
    { code: "conflict", current: { title: "theirs" } },
  ]);
  expect(await backend.column("select title from todo order by title")).toEqual([
    "c",
    "newer",
    "theirs",
  ]);
  await saved(page, "newer", "theirs");
});

test("a reload shows cached rows before the network answers, then resumes with no snapshot", async ({
  backend,
  tab,
  wire,
}) => {
  await backend.sql("insert into todo (title) values ('a'), ('b')");
  const page = await tab();
  await expect(status(page)).toHaveText(SETTLED);
  await backend.sql("delete from todo where id = 2; insert into todo (title) values ('c')");
  await saved(page, "c");
  wire.down();
  await backend.sql("insert into todo (title) values ('missed')");
  await page.reload();
  await expect(rows(page)).toHaveText("a,c");
  expect(await page.evaluate(() => [subset.status, subset.loaded])).toEqual(["loading", true]);

  wire.forget();
  wire.up();
  await expect(status(page)).toHaveText(SETTLED);
  await expect(rows(page)).toHaveText("a,c,missed");
  expect(wire.types("received").filter((type) => type !== "PROGRESS")).toEqual([
    "PONG",
    "TXN",
    "READY",
  ]);
});

test("a subset that was left is cached, and later only amended", async ({ backend, tab, wire }) => {
  await backend.sql("insert into task (title) values ('same'), ('before')");
  const page = await tab();
  const tasks = await page.evaluateHandle(() => client.subscribe({ table: "task" }));
  await saved(page, "before");
  await tasks.evaluate((it) => it.unsubscribe());
  await expect.poll(() => wire.sent.at(-1)!.payload.remove).toEqual(["2"]);
  await backend.sql("update task set title = 'after' where title = 'before'");
  wire.forget();

  const titles = await page.evaluate(async () =>
    (await client.subscribe({ table: "task" }).live()).map((it) => it.title),
  );
  expect(titles.sort()).toEqual(["after", "same"]);
  expect(wire.received.filter(({ type }) => /RESET|SNAPSHOT/.test(type))).toMatchObject([
    { payload: { rows: [{ title: "after" }] } },
  ]);
});

test("a page that closes right after a write has stored it", async ({ backend, tab, wire }) => {
  const page = await tab();
  await saved(page);
  wire.down();
  await page.evaluate(() => {
    void client.transact((tx) => tx.insert("todo", { title: "hasty" }));
    location.href = "/elsewhere";
  });
  await page.waitForURL("**/elsewhere");
  wire.up();
  await tab();
  await expect.poll(() => backend.column("select title from todo")).toEqual(["hasty"]);
});

for (const signal of ["SIGTERM", "SIGKILL"] as const) {
  test(`a server restart after ${signal} loses nothing and reloads nothing`, async ({
    backend,
    tab,
    wire,
  }) => {
    const page = await tab();
    await expect(status(page)).toHaveText(SETTLED);
    wire.holdFrom();
    await insert(page, "before");
    await expect.poll(() => backend.column("select title from todo")).toEqual(["before"]);
    await backend.kill(signal);
    await expect(status(page)).toHaveText("offline loading 1 indexeddb");
    wire.holdNoMore();
    wire.forget();
    await insert(page, "during");
    await backend.sql("insert into todo (title) values ('sql')");
    await backend.serve();

    await expect(status(page)).toHaveText(SETTLED);
    await expect(rows(page)).toHaveText("before,during,sql");
    expect(await backend.column("select title from todo")).toHaveLength(3);
    expect(wire.types("received")).not.toContain("RESET");
  });
}

test("after sleep, a dead socket is replaced", async ({ backend, context, tab, wire }) => {
  await context.clock.install();
  const page = await tab();
  await expect(status(page)).toHaveText(SETTLED);
  wire.blackhole();
  await backend.sql("insert into todo (title) values ('a')");
  await context.clock.pauseAt(Date.now() + 5 * 60_000);
  // Too short for silence alone to be noticed.
  await context.clock.runFor(8_000);
  await expect(rows(page)).toHaveText("a");
});

test("a rejected write outlasts its tab, until some tab dismisses it", async ({
  backend,
  tab,
  wire,
}) => {
  await backend.sql("insert into todo (title) values ('a')");
  const author = await tab();
  await saved(author, "a");
  await backend.sql("alter table todo add constraint short check (length(title) < 9)");
  await author.evaluate(() =>
    client.transact((tx) => tx.update("todo", 1, { title: "a long text" })),
  );
  await saved(author);
  await author.close();

  wire.down();
  const pages = [await tab(), await tab()];
  const listed = (page: Page) =>
    page.evaluate(() => client.failures.map(({ changes }) => changes[0]!.post!.title));
  for (const page of pages) await expect.poll(() => listed(page)).toEqual(["a long text"]);
  await pages[0]!.evaluate(() => client.dismiss(client.failures[0]!));
  await expect.poll(() => listed(pages[1]!)).toEqual([]);
  await expect.poll(() => stored(pages[1]!)).not.toContain("a long text");
});

test("a cached subset that is shown again, offline, has the writes that were accepted meanwhile", async ({
  backend,
  tab,
  wire,
}) => {
  await backend.sql("insert into task (title) values ('old'), ('gone')");
  const page = await tab();
  const visit = (where: string) =>
    page.evaluateHandle((where) => client.subscribe({ table: "task", where }), where);
  const list = await visit("list = 1");
  await saved(page, "old");
  await list.evaluate((it) => it.unsubscribe());
  await expect.poll(() => wire.sent.at(-1)!.payload.remove).toEqual(["2"]);
  const detail = await visit("count = 0");
  await detail.evaluate(async (it) => {
    const rows = (await it.live()).toSorted((a, b) => a.title.localeCompare(b.title));
    await client.transact((tx) => [
      tx.delete("task", rows[0]!),
      tx.update("task", rows[1]!, { title: "new" }),
    ]);
    await client.transact((tx) => [
      tx.insert("task", { title: "added" }),
      tx.insert("task", { title: "other", list: 2 }),
    ]);
  });
  await saved(page, "added");

  wire.down();
  await page.reload();
  const again = await visit("list = 1");
  await expect
    .poll(() => again.evaluate((it) => it.rows.map(({ title }) => title).sort()))
    .toEqual(["added", "new"]);
  expect(await page.evaluate(() => client.state.pending)).toBe(0);
  wire.up();
  await again.evaluate((it) => it.live());
  await insert(page, "later");
  await expect.poll(() => stored(page)).toContain('"accepted":[]');
});
