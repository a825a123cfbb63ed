import { execFile, spawn } from "node:child_process";
import { createHmac } from "node:crypto";
import { once } from "node:events";
import { rmSync } from "node:fs";
import { promisify } from "node:util";
import type pg from "pg";
import type { Postgres } from "./postgres.ts";
import { ENVIRONMENT, PGWAKE } from "./programs.ts";
import { Wire } from "./wire.ts";

export const SECRET = "a secret for tests, of more than 32 bytes";

/** `task` has a uuid key, and `todo` one that Postgres makes. A `note` is seen by its team. */
const SCHEMA = `
  create function me() returns text language sql stable as
    $$ select nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub' $$;
  create table task (
    id uuid primary key default gen_random_uuid(), title text not null check (title <> ''),
    list int not null default 1, count int not null default 0, doc jsonb);
  create table todo (
    id serial primary key, title text not null check (title <> ''),
    done boolean not null default false, parent int references todo);
  create table membership (team int, person text, primary key (team, person));
  create table note (id int primary key, team int not null, body text, author text default me());
  alter table note enable row level security;
  create policy members on note using (team in (select team from membership where person = me()));
  select pgwake.enable(name::regclass, writable => true)
  from unnest(array['task', 'todo', 'membership', 'note']) name;
  insert into membership values (1, 'ann'), (1, 'bob'), (2, 'ann'), (3, 'bob')`;

export function tokenFor(sub: string, seconds = 3600, now = Date.now()) {
  const encode = (part: object) => Buffer.from(JSON.stringify(part)).toString("base64url");
  const exp = Math.ceil(now / 1000) + seconds;
  const body = `${encode({ alg: "HS256" })}.${encode({ sub, exp })}`;
  return `${body}.${createHmac("sha256", SECRET).update(body).digest("base64url")}`;
}

/** A database of its own, with the real pgwake in front of it. */
export class Backend {
  url = "";
  #postgres!: Postgres;
  #database!: Awaited<ReturnType<Postgres["createDatabase"]>>;
  #process: ReturnType<typeof spawn> | undefined;
  #closers: (() => unknown)[] = [];

  static async start(postgres: Postgres) {
    const backend = new Backend();
    backend.#postgres = postgres;
    backend.#database = await postgres.createDatabase();
    await backend.command("init");
    await backend.sql(SCHEMA);
    await backend.serve();
    return backend;
  }

  get dataDir() {
    return `${this.#postgres.home}/log-${this.#database.name}`;
  }

  get #env() {
    return { ...ENVIRONMENT, DATABASE_URL: this.#database.url, PGWAKE_JWT_SECRET: SECRET };
  }

  async command(...words: string[]) {
    return (await promisify(execFile)(PGWAKE, words, { env: this.#env })).stdout;
  }

  /** Each start has a new port, which the wires follow. */
  async serve() {
    const flags = `--listen 127.0.0.1:0 --anon-role visitor --role member --slot ${this.#database.name}`;
    const process = spawn(PGWAKE, ["serve", "--data-dir", this.dataDir, ...flags.split(" ")], {
      env: this.#env,
    });
    this.#process = process;
    let log = "";
    this.url = await new Promise((resolve, reject) => {
      process.on("exit", () => reject(new Error(log)));
      process.stderr.on("data", (text) => {
        const url = /ws:\S+\/sync/.exec((log += text));
        if (url) resolve(url[0]);
      });
    });
  }

  async kill(signal: NodeJS.Signals = "SIGKILL") {
    const process = this.#process;
    [this.#process, this.url] = [undefined, ""];
    if (process?.kill(signal)) await once(process, "exit");
  }

  /** While it is stopped. Clients must then load their rows again. */
  loseLog() {
    rmSync(this.dataDir, { recursive: true });
  }

  async wire() {
    const wire = await Wire.open(() => this.url);
    this.#closers.push(() => wire.close());
    return wire;
  }

  /** Another session, for holding locks. */
  async session(): Promise<pg.Client> {
    const session = await this.#postgres.connect(this.#database.name);
    this.#closers.push(() => session.end());
    return session;
  }

  async sql(statements: string, values?: unknown[]): Promise<any[]> {
    return (await this.#database.session.query(statements, values)).rows;
  }

  async column(query: string) {
    return (await this.sql(query)).map((row) => Object.values(row)[0]);
  }

  async stop() {
    for (const close of this.#closers) await close();
    await this.kill();
    await this.#database.session.end();
  }
}
