// Measures one contender with its own client, and prints the figures as JSON.
// Usage: node measure.js pgwake|zero SETTINGS, which are JSON from benches/compare/screens.rs.

import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { setTimeout as pause } from "node:timers/promises";
import pg from "pg";
import WebSocket from "ws";
import { cpuMilliseconds, megabytes } from "./processes.js";

const [VIEWERS, ISSUES, RATE, SECONDS, BACKLOG] = [100, 100_000, 100, 10, 10_000];
const SCREEN = `
  select issue.*, to_json(person) as person, array(
      select to_json(comment) from comment where comment.issue = issue.id
      order by created_at desc, id limit 3) as comments
  from (select * from issue where workspace = $1 and is_open order by updated_at desc, id limit 50) issue
  left join person on person.id = assignee order by updated_at desc, issue.id`;

const settings = JSON.parse(process.argv[3]);
const now = () => performance.timeOrigin + performance.now();
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

function tokenFor(person) {
  const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
  const body = `${encode({ alg: "HS256" })}.${encode({ sub: `${person}`, exp: 4e9 })}`;
  return `${body}.${createHmac("sha256", settings.secret).update(body).digest("base64url")}`;
}

let lastSocket;
globalThis.WebSocket = class extends WebSocket {
  constructor(...parameters) {
    super(...parameters);
    this.on("upgrade", ({ socket }) => (lastSocket = socket));
  }
};

const database = new pg.Client(settings.database);
await database.connect();
const server = await (await import(`./${process.argv[2]}.js`)).start(settings, tokenFor);

const screens = [];
let latencies = [];
let onChange = () => {};
const until = (holds) => new Promise((resolve) => (onChange = () => holds() && resolve())());

async function open(workspace) {
  const began = now();
  server.view(workspace, (rows) => {
    const title = rows[0]?.title;
    if (+title && title !== screens[workspace]?.[0].title) latencies.push(now() - title);
    screens[workspace] = rows;
    onChange();
  });
  await until(() => screens[workspace]);
  return { milliseconds: now() - began, bytes: lastSocket.bytesRead };
}

async function timeInSql(workspace) {
  await database.query(`begin; set local role member;
    set local "request.jwt.claims" = '{"sub": "${workspace}"}'`);
  const began = now();
  await database.query(SCREEN, [workspace]);
  const milliseconds = now() - began;
  await database.query("rollback");
  return milliseconds;
}

/** The last transaction puts a new issue at the top of every screen. */
async function finish(mark) {
  await database.query(`insert into issue select ${mark} * ${ISSUES} + n, n, true, 'mark ${mark}', '', n, now()
    from generate_series(0, ${VIEWERS - 1}) n`);
  return () => until(() => screens.every((rows) => rows[0].title === `mark ${mark}`));
}

async function write(seconds) {
  const began = now();
  for (let count = 0; count < RATE * seconds; count++) {
    await pause(Math.max(began + (1000 * count) / RATE - now(), 0));
    await database.query(`call work(${ISSUES})`);
  }
}

async function steadily() {
  await write(2);
  latencies = [];
  const cpu = () => [server.processes(), [settings.postmaster]].map(cpuMilliseconds);
  const before = cpu();
  await write(SECONDS);
  await (
    await finish(1)
  )();
  const [own, postgres] = cpu().map((after, place) => (after - before[place]) / (RATE * SECONDS));
  const p99 = latencies.toSorted((a, b) => b - a)[Math.floor(latencies.length / 100)];
  return { cpu: own, postgres, p50: median(latencies), p99, memory: megabytes(server.processes()) };
}

/** The WAL sender is stopped while the backlog is written. */
async function drain() {
  const { rows } = await database.query("select active_pid from pg_replication_slots where active");
  for (const { active_pid } of rows) process.kill(active_pid, "SIGSTOP");
  await database.query(
    `do $$ begin for n in 1..${BACKLOG} loop call work(${ISSUES}); commit; end loop; end $$`,
  );
  const arrival = await finish(2);
  const began = now();
  for (const { active_pid } of rows) process.kill(active_pid, "SIGCONT");
  await arrival();
  return (1000 * BACKLOG) / (now() - began);
}

async function check() {
  const brief = (rows) =>
    rows.map(({ id, title, person, comments }) => [
      id,
      title,
      person.name,
      comments.map((it) => it.id),
    ]);
  for (const [workspace, rows] of screens.entries()) {
    assert.deepEqual(brief(rows), brief((await database.query(SCREEN, [workspace])).rows));
  }
}

try {
  const [openings, queries] = [[], []];
  for (let workspace = 0; workspace < VIEWERS; workspace++) openings.push(await open(workspace));
  for (let workspace = 0; workspace < VIEWERS; workspace++)
    queries.push(await timeInSql(workspace));
  const figures = {
    first: median(openings.map(({ milliseconds }) => milliseconds)),
    kilobytes: median(openings.map(({ bytes }) => bytes)) / 1000,
    sql: median(queries),
    ...(await steadily()),
    drain: await drain(),
  };
  await check();
  console.log(JSON.stringify(figures));
} finally {
  await server.stop?.();
}
process.exit();
