import { expect, type Page } from "@playwright/test";
import { insert, rows, saved, SETTLED, status, stored, test } from "./fixtures.ts";

/** Stops all of a page's code, and tells it nothing. Returns a function that lets it go on. */
async function freeze(page: Page) {
  const debug = await page.context().newCDPSession(page);
  await debug.send("Debugger.enable");
  const paused = new Promise((resolve) => debug.once("Debugger.paused", resolve));
  await debug.send("Runtime.evaluate", { expression: "setTimeout(() => { debugger })" });
  await paused;
  return () => debug.send("Debugger.resume");
}

test("tabs share one queue, in which each can build on the other's writes", async ({
  backend,
  tab,
}) => {
  const [first, second] = [await tab(), await tab()];
  for (const page of [first, second]) await expect(status(page)).toHaveText(SETTLED);
  await first.evaluate(() => client.disconnect());
  await insert(first, "one");
  await expect(status(second)).toHaveText("paused loading 1 indexeddb");
  await second.evaluate(
    () => void client.transact((tx) => tx.update("todo", subset.rows[0], { title: "two" })),
  );
  await expect(rows(first)).toHaveText("two");
  const third = await tab();
  await expect(status(third)).toHaveText("paused loading 2 indexeddb");

  await second.evaluate(() => client.connect());
  for (const page of [first, second, third]) {
    await expect(status(page)).toHaveText(SETTLED);
    await expect(rows(page)).toHaveText("two");
  }
  expect(await backend.column("select title from todo")).toEqual(["two"]);
});

test("when the tab that is sending writes closes, another finishes them", async ({
  backend,
  tab,
  wire,
}) => {
  const [sender, other] = [await tab(), await tab()];
  for (const page of [sender, other]) await expect(status(page)).toHaveText(SETTLED);
  wire.holdFrom();
  await insert(sender, "applied");
  await expect.poll(() => backend.column("select title from todo")).toEqual(["applied"]);
  wire.blackhole();
  await insert(sender, "");
  await insert(sender, "unsent");
  await expect(status(other)).toHaveText("online live 3 indexeddb");
  await sender.close();
  wire.cut();

  await expect(status(other)).toHaveText(SETTLED);
  await expect(rows(other)).toHaveText("applied,unsent");
  expect(await backend.column("select title from todo order by id")).toEqual(["applied", "unsent"]);
  await expect.poll(() => other.evaluate(() => failures)).toMatchObject([{ code: "constraint" }]);
  await saved(other, "applied", "unsent");
});

test(
  "a frozen tab holds up no other, and catches up when it thaws",
  { tag: "@chromium" },
  async ({ backend, tab, wire }) => {
    const frozen = await tab();
    await saved(frozen);
    const active = await tab();
    await expect(status(active)).toHaveText(SETTLED);
    wire.down();
    const outcome = await frozen.evaluateHandle(() => [
      client.transact((tx) => tx.insert("todo", { title: "frozen" })),
    ]);
    await expect.poll(() => stored(active)).toContain("frozen");
    const thaw = await freeze(frozen);
    wire.up();

    await insert(active, "active");
    await backend.sql("insert into todo (title) values ('sql')");
    await expect(status(active)).toHaveText(SETTLED);
    await saved(active, "active", "frozen", "sql");
    await thaw();
    expect(await outcome.evaluate(([promise]) => promise)).toMatchObject({ status: "accepted" });
    await expect(status(frozen)).toHaveText(SETTLED);
    for (const page of [frozen, active]) await expect(rows(page)).toHaveText("active,frozen,sql");
    expect(await backend.column("select title from todo")).toHaveLength(3);

    wire.down();
    await expect(rows(await tab())).toHaveText("active,frozen,sql");
  },
);

test("tabs that write, reload and close at random end equal to Postgres", async ({
  backend,
  tab,
  wire,
}) => {
  let seed = Number(process.env.PGWAKE_TEST_SEED ?? 1);
  const below = (limit: number) => (seed = (seed * 48271) % 0x7fffffff) % limit;
  const pages = [await tab(), await tab(), await tab()];
  const written: string[] = [];
  for (let step = 0; step < 120; step++) {
    const [place, roll] = [below(3), below(20)];
    const page = pages[place]!;
    if (roll < 9) {
      await insert(page, `w${step}`);
      written.push(`w${step}`);
    } else if (roll < 12) {
      await page.evaluate((pick) => {
        const row = subset.rows[pick % subset.rows.length];
        if (row) void client.transact((tx) => tx.update("todo", row, { done: !row.done }));
      }, below(100));
    } else if (roll < 14)
      await backend.sql("update todo set done = not done where id % 4 = $1", [below(4)]);
    else if (roll < 15) await page.reload();
    else if (roll < 16) [, pages[place]] = await Promise.all([page.close(), tab()]);
    else if (roll < 17) wire.holdFrom();
    else if (roll < 18) wire.down();
    else {
      wire.up();
      wire.release();
      await page.evaluate(() => client.connect());
    }
  }
  wire.up();
  wire.release();
  await pages[0]!.evaluate(() => client.connect());
  for (const page of pages) await expect(status(page)).toHaveText(SETTLED);
  // A tab that closed may have left an answered write in the store, which the next one sends again.
  pages.push(await tab());
  await expect(status(pages[3]!)).toHaveText(SETTLED);
  expect((await backend.column("select title from todo")).sort()).toEqual(written.sort());

  const truth = await backend.sql("select * from todo order by id");
  const rowsOf = (page: Page) => page.evaluate(() => subset.rows.toSorted((a, b) => a.id - b.id));
  for (const page of pages) await expect.poll(() => rowsOf(page)).toEqual(truth);
  await saved(pages[0]!, ...truth.map((row) => row.curTxnId));
  wire.down();
  const offline = await tab();
  await expect.poll(() => rowsOf(offline)).toEqual(truth);
});

test("a tab without the table sends real keys in place of stand-ins", async ({
  backend,
  tab,
  wire,
}) => {
  const author = await tab();
  await saved(author);
  wire.down();
  await insert(author, "parent");
  await author.evaluate(
    () =>
      void client.transact((tx) =>
        tx.insert("todo", { title: "child", parent: subset.rows[0].id }),
      ),
  );
  await expect.poll(() => stored(author)).toContain("child");
  await author.close();
  wire.up();
  const other = await tab({ table: "task" });
  await expect.poll(() => backend.column("select parent from todo order by id")).toEqual([null, 1]);
  expect(await other.evaluate(() => failures)).toEqual([]);
});

test("another tab never shows a row beside its stand-in", async ({ tab }) => {
  const [author, other] = [await tab(), await tab()];
  for (const page of [author, other]) await expect(status(page)).toHaveText(SETTLED);
  await author.evaluate(() => {
    void client.transact((tx) => tx.insert("todo", { title: "a" }));
    void client.transact((tx) => tx.update("todo", subset.rows[0], { title: "b" }));
  });
  await expect(rows(other)).toHaveText("b");
  await expect(status(other)).toHaveText(SETTLED);
  expect((await other.evaluate(() => shown)).filter((it) => it !== "a")).toEqual(["", "b"]);
});

test("a conflict that another tab meets first is left to its author", async ({
  backend,
  tab,
  wire,
}) => {
  await backend.sql("insert into todo (title) values ('a'), ('b')");
  const author = await tab();
  await expect(status(author)).toHaveText(SETTLED);
  wire.blackhole();
  const other = await tab();
  await expect(status(other)).toHaveText(SETTLED);
  await backend.sql("update todo set title = upper(title)");
  const outcomes = author.evaluate(() => {
    const exclaim = (id: number, retry: number) =>
      client.transact((tx) => tx.update("todo", id, ({ title }) => ({ title: `${title}!` })), {
        retry,
      });
    return Promise.all([exclaim(1, 1), exclaim(2, 0)]);
  });
  await expect
    .poll(() => wire.types("received").filter((it) => it === "TXN_REJECTED"))
    .toHaveLength(2);
  await expect(status(other)).toHaveText(SETTLED);
  wire.cut();

  expect(await outcomes).toMatchObject([{ status: "accepted" }, { code: "conflict" }]);
  await expect(rows(other)).toHaveText("A!,B");
  // Set later than the timer by which that tab would have reported them.
  await other.evaluate(() => new Promise((resolve) => setTimeout(resolve, 1000)));
  expect(await other.evaluate(() => failures)).toEqual([]);
  expect(await author.evaluate(() => failures)).toHaveLength(1);
});

test("a tab that lags does not mix its rows into a newer save", async ({ backend, tab, wire }) => {
  await backend.sql("insert into todo (title) values ('a0'), ('b0')");
  const lagging = await tab();
  await saved(lagging, "a0");
  wire.holdFrom();
  await backend.sql("update todo set title = 'a1' where id = 1");
  await expect.poll(() => wire.held.map(({ type }) => type)).toContain("TXN");
  wire.holdNoMore();
  await backend.sql("update todo set title = left(title, 1) || 2");
  const current = await tab();
  await saved(current, "a2", "b2");
  await current.close();

  wire.releaseUpTo("TXN");
  await expect(rows(lagging)).toHaveText("a1,b0");
  // Set later than its timer for saving.
  await lagging.evaluate(() => new Promise((resolve) => setTimeout(resolve, 200)));
  wire.down();
  await expect(rows(await tab())).toHaveText("a2,b2");
});

test("a conflict that was left to its author is reported after that tab reloads", async ({
  backend,
  tab,
  wire,
}) => {
  await backend.sql("insert into todo (title) values ('a')");
  const author = await tab();
  await expect(status(author)).toHaveText(SETTLED);
  wire.blackhole();
  const other = await tab();
  await backend.sql("update todo set title = 'theirs'");
  await author.evaluate(
    () => void client.transact((tx) => tx.update("todo", 1, { title: "mine" })),
  );
  await expect.poll(() => wire.types("received")).toContain("TXN_REJECTED");
  await expect(status(other)).toHaveText(SETTLED);
  await author.reload();
  await expect.poll(() => author.evaluate(() => failures)).toMatchObject([{ code: "conflict" }]);
  await saved(author, "theirs");
});

test("a failure that two tabs resolve at once is applied once", async ({ backend, tab }) => {
  await backend.sql("alter table todo add constraint no check (title <> 'once')");
  const pages = [await tab(), await tab()];
  for (const page of pages) await expect(status(page)).toHaveText(SETTLED);
  await insert(pages[0]!, "once");
  for (const page of pages) await page.waitForFunction(() => client.failures.length);
  await backend.sql("alter table todo drop constraint no");
  for (const page of pages) {
    // So neither hears of the other in time.
    await page.evaluate(() => void (BroadcastChannel.prototype.postMessage = () => {}));
  }
  for (const page of pages) await page.evaluate(() => resolve(client, client.failures[0]!));
  expect(await backend.column("select title from todo")).toEqual(["once"]);
});
