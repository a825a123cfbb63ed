// The client in Chromium, against pgwake and Postgres. Each round prints its figures, for `cargo bench`.

import { once } from "node:events";
import { readdirSync, statSync } from "node:fs";
import { type AddressInfo, connect, createServer } from "node:net";
import { setTimeout as pause } from "node:timers/promises";
import { expect, type Page } from "@playwright/test";
import { build } from "esbuild";
import { test } from "../tests/browser/fixtures.ts";
import type { Backend } from "../tests/support/backend.ts";

declare const measured: typeof import("./app.ts").measured;

const [SMALL, LARGE] = [1_000, 100_000];
const CHANGES = 200;
/** Each row has a version of its own and words in an order of its own, as after real use. */
const TRACKER = `
  create table issue (
    id uuid primary key default gen_random_uuid(), number int not null, project int not null, title text not null,
    status text not null, priority int not null, assignee text, created_at timestamptz not null, body text,
    "curTxnId" uuid default gen_random_uuid(), "prvTxnId" uuid);
  with words as (select array_agg(word) as list from pg_get_keywords())
  insert into issue (number, project, title, status, priority, assignee, created_at)
  select n, n % 40, (select string_agg(list[place + (random() * 400)::int], ' ') from generate_series(1, 4 + n % 5) place),
         (array['backlog', 'todo', 'doing', 'done'])[1 + (random() * 3)::int], random() * 4,
         'user ' || (random() * 50)::int, now() - random() * interval '400 days'
  from words, generate_series(1, ${LARGE}) n;
  alter table issue alter "curTxnId" drop default;
  create index on issue (number);
  insert into todo (title) select 'todo ' || n from generate_series(1, 50) n;
  select pgwake.enable('issue', writable => true)`;

const report = (
  work: string,
  unit: string,
  ours: number,
  baseline: string,
  theirs: number,
  most: number,
) => console.log(`\n${JSON.stringify({ work, unit, ours, baseline, theirs, most })}`);

const script = build({
  entryPoints: [new URL("app.ts", import.meta.url).pathname],
  bundle: true,
  minify: true,
  write: false,
}).then(({ outputFiles }) => outputFiles[0]!.text);

async function open(page: Page, site: string, url: string, view: string, size: number) {
  await page.goto(`${site}/blank?${new URLSearchParams({ url, view, size: `${size}` })}`);
  await page.addScriptTag({ content: await script });
  await page.waitForFunction((size) => measured.size === size && measured.loadedAt.todo, size, {
    polling: 100,
  });
}

/** Until the page has been all but idle for a while, and so has saved what it has. */
async function settle(page: Page) {
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Performance.enable", { timeDomain: "threadTicks" });
  const busyMs = async () => {
    const { metrics } = await devtools.send("Performance.getMetrics");
    return 1000 * metrics.find(({ name }) => name === "TaskDuration")!.value;
  };
  for (let last = -Infinity, now; (now = await busyMs()) - last > 10; last = now) await pause(1200);
  return busyMs;
}

/** Of the page's main thread, with saving and drawing. */
async function costOfAChange(page: Page, backend: Backend, size: number) {
  const busyMs = await settle(page);
  const [before, renders] = [await busyMs(), await page.evaluate(() => measured.renders)];
  for (let n = 0; n < CHANGES; n++) {
    await backend.sql("update issue set priority = (priority + 1) % 5 where number = $1", [
      1 + ((n * 7919) % size),
    ]);
    await pause(10);
  }
  await pause(1200);
  const spent = (await busyMs()) - before;
  expect(await page.evaluate(() => measured.renders)).toBeGreaterThan(renders + CHANGES / 2);
  return spent / CHANGES;
}

test("time", async ({ backend, browser, site }) => {
  await backend.sql(TRACKER);
  const views = { rows: "`rows` read", react: "sorted by `useRows`", redux: "in Redux" };
  for (const [view, how] of Object.entries(views)) {
    const [costs, firstScreens] = [[] as number[], [] as number[]];
    for (const size of [SMALL, LARGE]) {
      const page = await (await browser.newContext()).newPage();
      await open(page, site, backend.url, view, size);
      await page.evaluate(() => (measured.longTasks.length = 0));
      await settle(page);
      const saving = await page.evaluate(() => measured.longTasks);
      const load = await page.evaluate(() => {
        const start = performance.now();
        const parsed = measured.frames.splice(0).map((frame) => JSON.parse(frame));
        return parsed && { ours: measured.handlingMs, parse: performance.now() - start };
      });
      costs.push(await costOfAChange(page, backend, size));

      await open(page, site, backend.url, view, size);
      await settle(page);
      const { longTasks, loadedAt } = await page.evaluate(() => ({ ...measured, frames: [] }));
      firstScreens.push(loadedAt.todo!);
      await page.context().close();
      if (size === SMALL) continue;
      const longest = Math.max(0, ...saving, ...longTasks);
      report(
        `Longest task over 50 ms while 100,000 rows are saved and read back, ${how}`,
        "ms",
        longest,
        "limit",
        50,
        1,
      );
      if (view !== "rows") continue;
      report(
        "100,000 rows into the TypeScript client",
        "ms",
        load.ours,
        "JSON.parse",
        load.parse,
        2.5,
      );
      report(
        "First screen of a warm start beside 100,000 rows",
        "ms",
        firstScreens[1]!,
        "1,000",
        firstScreens[0]!,
        2,
      );
    }
    report(
      `One remote change among 100,000 rows, ${how}`,
      "CPU-ms",
      costs[1]!,
      "1,000",
      costs[0]!,
      3,
    );
  }
});

/** Passes TCP on, and counts it. */
async function counting(target: string) {
  const bytes = { total: 0 };
  const server = createServer((near) => {
    const far = connect(+new URL(target).port, "127.0.0.1");
    for (const socket of [near, far]) {
      socket.on("data", ({ length }) => (bytes.total += length)).on("error", () => {});
    }
    near.pipe(far).pipe(near);
  }).unref();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const during = async (work: () => Promise<unknown>) => {
    const before = bytes.total;
    await work();
    return (bytes.total - before) / 1000;
  };
  return { url: `ws://127.0.0.1:${(server.address() as AddressInfo).port}/sync`, during };
}

test("bytes", async ({ backend, browser, page, site }) => {
  await backend.sql(TRACKER);
  const { url, during } = await counting(backend.url);
  const size = LARGE / 10;
  const snapshot = await during(() => open(page, site, url, "rows", size));
  const json = await page.evaluate(() => measured.frames.join("").length / 1000);
  report(
    "Snapshot of 10,000 rows, each with its own version",
    "kB",
    snapshot,
    "its JSON",
    json,
    0.25,
  );

  await backend.sql(`update issue set body = null where number <= ${size}`);
  const other = await (await browser.newContext()).newPage();
  await page.waitForFunction(() => client.rows("issue").every((row) => row.prvTxnId));
  await backend.sql(`update issue set body = null where number <= ${size}`);
  const apart = await counting(backend.url);
  const alike = await apart.during(() => open(other, site, apart.url, "rows", size));
  const alikeJson = await other.evaluate(() => measured.frames.join("").length / 1000);
  report(
    "Snapshot of 10,000 rows that were written together",
    "kB",
    alike,
    "its JSON",
    alikeJson,
    0.25,
  );
  await other.close();

  const change = async (sql: string, isShown: string) => {
    await backend.sql(sql);
    await page.waitForFunction(`client.rows("issue").some((row) => ${isShown})`);
  };
  const text = "(select string_agg(md5(random()::text), '') from generate_series(1, 1563))";
  await change(`update issue set body = ${text} where number = 1`, "row.body");
  const logBytes = async () => {
    // By then the log has been written.
    await pause(500);
    const files = readdirSync(backend.dataDir, { recursive: true }).map((it) =>
      statSync(`${backend.dataDir}/${it}`),
    );
    return files.reduce((sum, { size }) => sum + size, 0) / 1000;
  };
  const logBefore = await logBytes();
  const field = await during(() =>
    change("update issue set project = -1 where number = 1", "row.project < 0"),
  );
  report("One field of a row with a 50 kB text, to a viewer", "kB", field, "limit", 1, 1);
  report("That change in the log", "kB", (await logBytes()) - logBefore, "the text", 50, 1.05);

  const column = await during(() =>
    change("alter table issue add votes int not null default 0", "'votes' in row"),
  );
  report("`ADD COLUMN` with a constant default", "kB", column, "those rows", json, 0.01);

  const subscribe = (first: number, count: number) =>
    page.evaluate(
      async ([first, count]) => {
        const ids = (n: number) => Array.from({ length: 200 }, (_, id) => -1000 * n - id);
        const subset = (n: number) => ({
          table: "issue",
          where: "number = any($1)",
          params: [ids(n)],
        });
        await Promise.all(
          Array.from({ length: count! }, (_, n) => client.subscribe(subset(first! + n)).live()),
        );
      },
      [first, count],
    );
  const first = await during(() => subscribe(100, 1));
  await subscribe(200, 59);
  report(
    "Adding one subset to 60",
    "kB",
    await during(() => subscribe(300, 1)),
    "the first",
    first,
    1.1,
  );
});
