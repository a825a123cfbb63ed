import { expect } from "@playwright/test";
import { createClient } from "pgwake";
import { renderToString } from "react-dom/server";
import { bundle, status, test } from "./fixtures.ts";
import { app } from "./pages/list.ts";

test("the hooks hydrate, filter, sort and unsubscribe, under StrictMode", async ({
  backend,
  page,
  site,
  wire,
}) => {
  await backend.sql(`insert into todo (title, done, parent) values
    ('b10', false, null), ('b9', false, null), ('hidden', false, null), ('a', false, 1), ('old', true, null)`);
  const html = renderToString(app(createClient({ url: "/sync" })));
  expect(html).toContain("connecting loading");
  const complaints: string[] = [];
  page.on(
    "console",
    (message) => /error|warning/.test(message.type()) && complaints.push(message.text()),
  );
  page.on("pageerror", (error) => complaints.push(error.message));
  await page.goto(`${site}/blank?url=${wire.url}`);
  await page.evaluate((html) => (document.body.innerHTML = `<main>${html}</main>`), html);
  await page.addScriptTag({ content: await bundle("hydrate") });

  const items = page.locator("li");
  const asked = () =>
    wire.sent
      .filter(({ type }) => type === "SUBSCRIBE")
      .map(({ payload }) => payload.add.length - payload.remove.length);
  await expect(items).toHaveText(["b9", "b10", "a"]);
  await expect(status(page)).toHaveText("online live loading");
  expect(asked()).toEqual([1]);

  const renders = () => page.evaluate("renders") as Promise<Record<string, number>>;
  const before = await renders();
  await page.evaluate(() => client.transact((tx) => tx.update("todo", 1, { title: "b1" })));
  await expect(items).toHaveText(["b1", "b9", "a"]);
  expect(await renders()).toEqual({ ...before, 1: expect.any(Number) });
  await page.evaluate(() => client.transact((tx) => tx.update("todo", 1, { title: "" })));
  await expect(status(page)).toHaveText("online live loading constraint");

  await page.getByRole("button").click();
  await expect(items).toHaveText(["old"]);
  await page.evaluate("root.unmount()");
  await expect.poll(() => asked().reduce((sum, count) => sum + count)).toBe(0);
  expect(complaints).toEqual([]);
});
