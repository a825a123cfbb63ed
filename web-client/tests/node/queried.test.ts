import { expect, vi } from "vitest";
import { film, test } from "./fixtures.ts";

const MEMOS = `
  create table memo (id int primary key, body text, size int not null default 1);
  insert into memo values (1, 'red pen'), (2, 'red ink'), (3, 'blue ink');
  create view total as select 1 as id, sum(size)::int as size from memo;
  create function search(word text) returns table (id int, place int) language sql stable as $$
    select id, row_number() over (order by id)::int from memo where body like '%' || word || '%'
  $$;
  select pgwake.enable('memo', writable => true), pgwake.enable('total', key => '{id}'),
    pgwake.enable_function('search(text)', key => '{id}')`;

const search = (word: string) => ({ function: "search", args: { word }, orderBy: "id" });

test("a function's rows are kept apart by its arguments, and can include others", async ({
  backend,
  connect,
}) => {
  await backend.sql(MEMOS);
  const client = connect();
  const red = client.subscribe({ function: "search", args: { word: "red" } });
  const ink = client.subscribe({
    ...search("ink"),
    include: { memo: { table: "memo", on: { id: "id" } } },
  });
  await Promise.all([red.live(), ink.live()]);
  expect(red.rows.find(({ id }) => id === 2)).toEqual({ id: 2, place: 2 });
  const shown = () => ink.rows.map(({ place, memo }) => `${place} ${memo.body}`);
  expect(shown()).toEqual(["1 red ink", "2 blue ink"]);

  await backend.sql("update memo set body = 'green ink' where id = 1");
  await vi.waitFor(
    () => expect(shown()).toEqual(["1 green ink", "2 red ink", "3 blue ink"]),
    10_000,
  );
});

test("a write under a queried policy never flickers, and reaches a view", async ({
  backend,
  connect,
}) => {
  await backend.sql(`${MEMOS}; alter table memo enable row level security;
    create policy small on memo using (size * 2 < 100)`);
  const client = connect();
  const [memos, total] = [
    client.subscribe({ table: "memo" }),
    client.subscribe({ table: "total" }),
  ];
  await Promise.all([memos.live(), total.live()]);
  const sizes = film(client, () => client.row("memo", 1)!.size);
  for (const size of [2, 3, 4, 5, 6]) {
    expect((await client.transact((tx) => tx.update("memo", 1, { size }))).status).toBe("accepted");
    expect(await total.live()).toEqual([{ id: 1, size: size + 2 }]);
  }
  await backend.sql("update memo set size = 9 where id = 1");
  await vi.waitFor(() => expect(sizes).toEqual([1, 2, 3, 4, 5, 6, 9]), 10_000);
});

test("query reads once, and leaves nothing subscribed", async ({ backend, connect }) => {
  await backend.sql(MEMOS);
  const client = connect();
  expect(await client.query(search("pen"))).toEqual([{ id: 1, place: 1 }]);
  expect(client.peek(search("pen")).loaded).toBe(false);
  await backend.sql("delete from memo where id = 1");
  expect(await client.query(search("pen"))).toEqual([]);
  await expect(client.query({ function: "none" })).rejects.toMatchObject({ code: "forbidden" });
});

test("a setting that a policy lacks is named in the console, once", async ({
  backend,
  connect,
}) => {
  await backend.sql(`${MEMOS}; alter table memo enable row level security;
    create policy tenant on memo using (body = current_setting('app.tenant', true))`);
  const warn = vi.spyOn(console, "warn").mockImplementation(() => {});
  const client = connect();
  expect(await client.query({ table: "memo" })).toEqual([]);
  await client.query({ table: "memo", where: "id = 1" });
  expect(warn.mock.calls).toEqual([[expect.stringContaining("--claim-setting app.tenant=")]]);
  warn.mockRestore();
});
