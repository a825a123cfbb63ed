import { createClient } from "pgwake";
import { expect, onTestFinished, test } from "vitest";
import WebSocket from "ws";
import { tokenFor } from "../support/backend.ts";
import { MySqlMaster } from "../support/mysql.ts";
import { Wire } from "../support/wire.ts";
import { titles } from "./fixtures.ts";

const SCHEMA = `
  create table todo (
    id serial primary key, title varchar(20) not null unique, votes int not null default 0,
    parent bigint unsigned, foreign key (parent) references todo (id) on delete cascade);
  insert into todo (title) values ('first')`;

test("the client reads, writes offline and resumes against a MySQL master", async () => {
  const master = new MySqlMaster();
  onTestFinished(() => master.stop());
  await master.start(SCHEMA);
  await master.serve("--writable", "todo");
  const wire = await Wire.open(() => master.url);
  onTestFinished(() => wire.close());
  const client = createClient({ url: wire.url, WebSocket, token: tokenFor("ann") });
  onTestFinished(() => client.close());
  let loads = 0;
  client.on("message", ({ type }) => void (type === "RESET" && loads++));
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  const row = (title: string) => todos.rows.find((it) => it.title === title)!;

  client.disconnect();
  const outcomes = [
    client.transact((tx) => tx.insert("todo", { title: "parent" })),
    client.transact((tx) => tx.insert("todo", { title: "child", parent: row("parent").id })),
    client.transact((tx) => tx.add("todo", row("first").id, { votes: 2 })),
    client.transact((tx) => tx.update("todo", row("first"), { title: "mine" })),
  ];
  await master.sql("update todo set title = 'theirs', votes = 5");
  await master.serve("--writable", "todo");
  client.connect();
  expect(await Promise.all(outcomes)).toMatchObject([
    { status: "accepted", keys: [{ id: "2" }] },
    { status: "accepted" },
    { status: "accepted" },
    { status: "rejected", code: "conflict" },
  ]);
  expect(await master.sql("select title, votes, parent from todo order by id")).toBe(
    "theirs\t7\tNULL\nparent\t0\tNULL\nchild\t0\t2",
  );

  await client.transact((tx) => tx.delete("todo", row("parent")));
  expect([titles(todos.rows), row("theirs").votes, loads]).toEqual([["theirs"], 7, 1]);
  const filtered = client.subscribe({ table: "todo", where: "votes > 1" });
  await expect(filtered.live()).rejects.toThrow(/no `where`/);
}, 60_000);
