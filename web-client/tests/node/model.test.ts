// Several clients write, subscribe and lose their connections at random. PGWAKE_TEST_SEED and
// PGWAKE_TEST_CASES explore further. The seed fixes each choice, though not the order of arrival.

import { setTimeout as pause } from "node:timers/promises";
import type { Client, Outcome, Subscription, Transaction } from "pgwake";
import { expect } from "vitest";
import { tokenFor } from "../support/backend.ts";
import { dice } from "../support/dice.ts";
import { test } from "./fixtures.ts";

const FIRST_SEED = Number(process.env.PGWAKE_TEST_SEED ?? 1);
const SEEDS = Array.from(
  { length: Number(process.env.PGWAKE_TEST_CASES ?? 3) },
  (_, n) => FIRST_SEED + n,
);
const STEPS = 500;
const USERS = ["ann", "bob", "ann", "bob"];
const SUBSETS = [
  { table: "task" },
  { table: "task", where: "list = 1" },
  { table: "task", where: "count > 1 or list = 2", columns: ["count"] },
  { table: "todo" },
  { table: "todo", where: "not done" },
  { table: "note" },
];
const DISTURBANCES = [
  "update task set count = count + 1 where list = 1",
  "update todo set done = not done where id % 3 = 0",
  "delete from task where id = (select min(id::text)::uuid from task)",
  "update membership set team = 5 - team where team > 1",
  "alter table task alter list set default 1",
  "alter table task alter list type int using list + 0",
  "do $$ begin execute format('alter table todo add %I int default 1', txid_current()); end $$",
];

function randomChange(client: Client, { below, pick }: ReturnType<typeof dice>) {
  const [task, todo, note] = ["task", "todo", "note"].map((table) => pick(client.rows(table)));
  const [small, large] = [1 + below(3), below(12)];
  const title = below(25) ? `title ${below(1000)}` : "";
  const changes: ((tx: Transaction) => unknown)[] = [
    (tx) => tx.insert("task", { title, list: small }),
    (tx) => tx.insert("todo", { title, parent: small === 1 ? todo?.id : null }),
    (tx) => tx.insert("note", { id: large, team: small }),
    (tx) => task && tx.update("task", task.id, (row) => ({ count: ({ ...row }.count ?? 0) + 1 })),
    (tx) => task && tx.update("task", task, { list: small }),
    (tx) => todo && tx.update("todo", todo.id, { title }),
    (tx) => todo && tx.update("todo", todo, { done: !todo.done }),
    (tx) => note && tx.update("note", note, small === 1 ? { id: large } : { body: title }),
    (tx) =>
      small === 1
        ? task && tx.delete("task", task)
        : small === 2
          ? todo && tx.delete("todo", todo.id)
          : note && tx.delete("note", note),
  ];
  return pick(changes)!;
}

const inOrder = (rows: readonly any[]) => rows.toSorted((a, b) => (a.id < b.id ? -1 : 1));

test.for(SEEDS)(
  "clients end equal to Postgres, and each write has one outcome (seed %i)",
  async (seed, { backend, connect }) => {
    // Every run of a write's function leaves a receipt. It has no key that would stop a second one.
    await backend.sql(`create table receipt (id serial primary key, write int, run uuid);
                     select pgwake.enable('receipt', writable => true)`);
    const random = dice(seed);
    const { below, pick } = random;
    const outcomes: Promise<Outcome>[] = [];
    const reported: string[] = [];
    const actors = [];
    for (const user of USERS) {
      const wire = await backend.wire();
      const client = connect({ url: wire.url, token: () => tokenFor(user), linger: 0 });
      client.on("failure", ({ id }) => reported.push(id));
      // What an app knows that listens only for changes.
      const heard = new Map<string, unknown>();
      client.on("change", (changes) => {
        for (const { table, key, prior, post } of changes) {
          expect(prior).toBe(heard.get(`${table} ${key}`));
          if (post) heard.set(`${table} ${key}`, post);
          else heard.delete(`${table} ${key}`);
        }
      });
      const subscriptions = new Map<object, Subscription<any>>(
        SUBSETS.map((it) => [it, client.subscribe(it)]),
      );
      actors.push({ user, wire, client, heard, subscriptions });
    }

    for (let step = 0; step < STEPS; step++) {
      const { wire, client, subscriptions } = pick(actors)!;
      const roll = below(100);
      if (roll < 60) {
        const changes = Array.from({ length: 1 + below(2) }, () => randomChange(client, random));
        const write = outcomes.length;
        const build = (tx: Transaction) => {
          for (const change of changes) change(tx);
          tx.insert("receipt", { write, run: tx.id });
        };
        outcomes.push(
          client.transact(build, { retry: below(3), check: pick([undefined, "columns"] as const) }),
        );
      } else if (roll < 66) await backend.sql(pick(DISTURBANCES)!);
      else if (roll < 72) {
        const subset = pick(SUBSETS)!;
        subscriptions.get(subset)?.unsubscribe();
        if (!subscriptions.delete(subset)) subscriptions.set(subset, client.subscribe(subset));
      } else if (roll < 76) wire.holdFrom();
      else if (roll < 81) wire.cut();
      else if (roll < 83) client.disconnect();
      else {
        wire.release();
        client.connect();
      }
      if (step === STEPS / 2) {
        await backend.kill();
        if (seed % 2) backend.loseLog();
        await backend.serve();
      }
      await pause(below(12));
    }
    for (const { wire, client } of actors) {
      wire.release();
      client.connect();
    }

    const results = await Promise.all(outcomes);
    const accepted = results.flatMap(({ status, id }, write) =>
      status === "accepted" ? [{ write, run: id }] : [],
    );
    expect(await backend.sql("select write, run from receipt order by write")).toEqual(accepted);
    const rejected = results.filter((it) => it.status === "rejected");
    expect(reported.sort()).toEqual(rejected.map(({ id }) => id).sort());
    const listed = actors.flatMap(({ client }) => client.failures.map(({ id }) => id));
    expect(listed.sort()).toEqual(reported);
    expect(accepted.length + rejected.length).toBe(results.length);
    expect(rejected.map(({ code }) => code)).toContain("conflict");
    expect(accepted.length).toBeGreaterThan(results.length / 5);

    for (const { user, client, heard, subscriptions } of actors) {
      const session = await backend.session();
      await session.query(`set role member; set request.jwt.claims = '{"sub": "${user}"}'`);
      for (const subset of SUBSETS) {
        const subscription = subscriptions.get(subset) ?? client.subscribe(subset);
        const { rows } = await session.query(
          `select * from ${subset.table} where ${subset.where ?? true}`,
        );
        // A narrow subset shows whole rows once the table's other subsets have loaded.
        await expect
          .poll(() => [subscription.status, inOrder(subscription.rows)])
          .toEqual(["live", inOrder(rows)]);
        if (!subset.where) expect(inOrder(client.rows(subset.table))).toEqual(inOrder(rows));
      }
      const all = ["task", "todo", "note", "receipt"].flatMap((table) => client.rows(table));
      expect(new Set(heard.values())).toEqual(new Set(all));
      expect(client.state.pending).toBe(0);
    }
  },
);
