import { expect, type Page } from "@playwright/test";
import { bundle, saved, test } from "./fixtures.ts";

async function open(page: Page, address: string) {
  await page.goto(address);
  await page.addScriptTag({ content: await bundle("feed") });
}

test("a screen opens from the store offline, with pending writes, and so does one of its rows", async ({
  backend,
  page,
  site,
  wire,
}) => {
  await backend.sql(`insert into todo (title) values ('b'), ('d'), ('a'), ('e'), ('c');
    insert into todo (title, parent) values ('z', 2), ('x', 2), ('y', 2)`);
  const address = `${site}/blank?url=${wire.url}&limit=2`;
  const items = page.locator("li");
  await open(page, address);
  await expect(items).toHaveText(["e (0)", "d (3) x,y"]);
  await page.getByRole("button").click();
  await expect(items).toHaveText(["e (0)", "d (3) x,y", "c (0)", "b (0)"]);
  await saved(page, "a");

  wire.down();
  await page.evaluate(
    () => void client.transact((tx) => tx.insert("todo", { title: "w", parent: 2 })),
  );
  await open(page, `${address}&id=5`);
  await expect(page.locator("h1")).toHaveText("c");
  await open(page, address);
  await expect(items).toHaveText(["e (0)", "d (4) w,x"]);
  await page.getByRole("button").click();
  await expect(items).toHaveCount(4);

  await backend.sql("update todo set title = 'f' where title = 'a'");
  wire.forget();
  wire.up();
  await expect(items).toHaveText(["f (0)", "e (0)", "d (4) w,x", "c (0)"]);
  await expect.poll(() => backend.column("select count(*)::int from todo")).toEqual([9]);
  expect(wire.types("received")).not.toContain("RESET");
});

test("a list of 5,000 renders one row for one change", async ({ backend, page, site, wire }) => {
  await backend.sql("insert into todo (title) select n from generate_series(10001, 16000) n");
  await open(page, `${site}/blank?url=${wire.url}&limit=5000`);
  await expect(page.locator("li")).toHaveCount(5000);
  await page.evaluate("renders.length = 0");
  await backend.sql("insert into todo (title, parent) values ('step', 5999)");
  await expect(page.locator("li").nth(1)).toHaveText("15999 (1) step");
  await backend.sql("update todo set title = '2' where id = 3000");
  await expect(page.locator("li").first()).toHaveText("2 (0)");
  expect(await page.evaluate("renders")).toEqual([5999, 3000]);
});
