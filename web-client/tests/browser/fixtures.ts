import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { type BrowserContext, expect, type Page, test as base } from "@playwright/test";
import { build } from "esbuild";
import type { Client, Failure, Subscription } from "pgwake";
import { Backend, tokenFor } from "../support/backend.ts";
import { Postgres } from "../support/postgres.ts";
import type { Wire } from "../support/wire.ts";

declare global {
  /** In pages/plain.ts. */
  const client: Client;
  const subset: Subscription<any>;
  const resolve: typeof import("pgwake/conflicts").resolve;
  const failures: Failure[];
  /** Each different list of rows that the page has shown. */
  const shown: string[];
}

interface TabOptions {
  table?: string;
  person?: string;
  /** How long each token lasts. */
  seconds?: number;
  /** The client is given no `user`. */
  unnamed?: boolean;
  wire?: Wire;
  /** Another browser profile. */
  context?: BrowserContext;
}

interface Fixtures {
  backend: Backend;
  wire: Wire;
  /** Opens pages/plain.ts in a new tab. */
  tab: (options?: TabOptions) => Promise<Page>;
}

/** Firefox also reports each socket that fails. */
export const isOfThePage = ({ message }: Error) =>
  !/connection to (the server at )?ws:/.test(message);

export async function bundle(page: string) {
  const entry = new URL(`pages/${page}.ts`, import.meta.url).pathname;
  return (await build({ entryPoints: [entry], bundle: true, write: false })).outputFiles[0]!.text;
}

export const test = base.extend<Fixtures, { postgres: Postgres; site: string }>({
  postgres: [
    // eslint-disable-next-line no-empty-pattern
    async ({}, use) => {
      const postgres = await Postgres.start();
      await use(postgres);
      await postgres.stop();
    },
    { scope: "worker" },
  ],
  site: [
    // eslint-disable-next-line no-empty-pattern
    async ({}, use) => {
      const script = await bundle("plain");
      const server = createServer((request, response) => {
        const { pathname, searchParams: query } = new URL(request.url!, "http://site");
        if (pathname === "/plain.js") return response.end(script);
        if (pathname === "/token") {
          return response.end(tokenFor(query.get("person")!, +(query.get("seconds") ?? 3600)));
        }
        response.setHeader("content-type", "text/html");
        response.end(
          `<main></main><output></output>${pathname === "/" ? "<script src=plain.js></script>" : ""}`,
        );
      });
      await once(server.listen(0, "127.0.0.1"), "listening");
      await use(`http://127.0.0.1:${(server.address() as AddressInfo).port}`);
      server.close();
    },
    { scope: "worker" },
  ],
  backend: async ({ postgres }, use) => {
    const backend = await Backend.start(postgres);
    await use(backend);
    await backend.stop();
  },
  wire: async ({ backend }, use) => use(await backend.wire()),
  tab: async ({ site, context: usual, wire: usualWire }, use) => {
    const errors: Error[] = [];
    await use(async ({ context = usual, wire = usualWire, ...settings } = {}) => {
      const page = await context.newPage();
      page.on("pageerror", (error) => isOfThePage(error) && errors.push(error));
      const query = new URLSearchParams({ url: wire.url, table: "todo", ...settings } as any);
      await page.goto(`${site}/?${query}`);
      return page;
    });
    expect(errors).toEqual([]);
  },
});

export const rows = (page: Page) => page.locator("main");
/** The connection, the subset's status, the number of pending writes, and the storage. */
export const status = (page: Page) => page.locator("output");
export const SETTLED = "online live 0 indexeddb";

/** Does not wait for the outcome. */
export const insert = (page: Page, title: string) =>
  page.evaluate((title) => void client.transact((tx) => tx.insert("todo", { title })), title);

/** All that the origin has in IndexedDB and localStorage, as text. */
export const stored = (page: Page) =>
  page.evaluate(async () => {
    const result = (request: IDBRequest) =>
      new Promise<any>((resolve, reject) => {
        request.onsuccess = () => resolve(request.result);
        request.onerror = () => reject(request.error);
      });
    const contents: unknown[] = Object.entries(localStorage);
    // Chromium never answers a listing that meets the clearing of its storage.
    let databases: IDBDatabaseInfo[] | void;
    do {
      const patience = new Promise<void>((resolve) => setTimeout(resolve, 1000));
      databases = await Promise.race([indexedDB.databases(), patience]);
    } while (!databases);
    for (const { name } of databases) {
      const opening = indexedDB.open(name!);
      // It has been deleted meanwhile, and must not be made again.
      opening.onupgradeneeded = () => opening.transaction!.abort();
      const database: IDBDatabase | undefined = await result(opening).catch(() => undefined);
      if (!database) continue;
      const parts = [...database.objectStoreNames];
      const transaction = parts.length ? database.transaction(parts) : undefined;
      const reading = parts.map(async (part) => [
        part,
        await result(transaction!.objectStore(part).getAll()),
      ]);
      database.close();
      contents.push(name, Object.fromEntries(await Promise.all(reading)));
    }
    return JSON.stringify(contents);
  });

/** Waits until the store has these rows, and no pending write. */
export async function saved(page: Page, ...texts: string[]) {
  const hasAll = (all: string) =>
    all.includes('"handle"') &&
    all.includes('"writes":[]') &&
    texts.every((text) => all.includes(`\\"${text}\\"`));
  await expect.poll(async () => hasAll(await stored(page))).toBe(true);
}
