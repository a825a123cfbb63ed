// The screen in Zero: its cache, the endpoint that adds the membership to each query, and its client.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { json } from "node:stream/consumers";
import { setTimeout as pause } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import * as zero from "@rocicorp/zero";
import { handleQueryRequest } from "@rocicorp/zero/server";
import { withDescendants } from "./processes.js";

const { boolean, number, relationships, string, table } = zero;
const OUT = fileURLToPath(new URL("node_modules/@rocicorp/zero/out", import.meta.url));

const person = table("person")
  .columns({ id: number(), workspace: number(), name: string() })
  .primaryKey("id");
const membership = table("membership")
  .columns({ person: number(), workspace: number() })
  .primaryKey("person", "workspace");
const issue = table("issue")
  .columns({
    ...{ id: number(), workspace: number(), is_open: boolean(), title: string() },
    ...{ description: string(), assignee: number().optional(), updated_at: number() },
  })
  .primaryKey("id");
const comment = table("comment")
  .columns({ id: number(), issue: number(), body: string(), created_at: number() })
  .primaryKey("id");
const by = (source, destSchema, dest) => ({ sourceField: [source], destSchema, destField: [dest] });
const links = relationships(issue, ({ one, many }) => ({
  person: one(by("assignee", person, "id")),
  comments: many(by("id", comment, "issue")),
  members: many(by("workspace", membership, "workspace")),
}));
const schema = zero.createSchema({
  tables: [person, membership, issue, comment],
  relationships: [links],
});

const screenOf = (workspace, user) =>
  zero
    .createBuilder(schema)
    .issue.where("workspace", workspace)
    .where("is_open", true)
    .whereExists("members", (it) => it.where("person", user).where("workspace", workspace), {
      scalar: true,
    })
    .orderBy("updated_at", "desc")
    .limit(50)
    .related("person")
    .related("comments", (it) => it.orderBy("created_at", "desc").limit(3));
const queries = zero.defineQueries({
  screen: zero.defineQuery(({ args, ctx }) => screenOf(args, ctx.user)),
});

async function serveQueries(tokenFor) {
  const endpoint = createServer(async (request, response) => {
    const token = request.headers.authorization.replace("Bearer ", "");
    const { sub } = JSON.parse(Buffer.from(token.split(".")[1], "base64url"));
    if (token !== tokenFor(sub)) return response.writeHead(401).end();
    const answer = await handleQueryRequest({
      handler: (_, workspace) => screenOf(workspace, +sub),
      ...{ schema, userID: sub, query: {}, body: await json(request) },
    });
    response.setHeader("content-type", "application/json").end(JSON.stringify(answer));
  });
  await once(endpoint.listen(0, "127.0.0.1"), "listening");
  return `http://127.0.0.1:${endpoint.address().port}/`;
}

export async function start({ database, ports }, tokenFor) {
  // It has no setting for its address, and would listen on all of them.
  const service = `${OUT}/zero-cache/src/services/http-service.js`;
  writeFileSync(service, readFileSync(service, "utf8").replace(`host: "::"`, `host: "127.0.0.1"`));
  const [folder, endpoint] = [mkdtempSync(`${tmpdir()}/zero-`), await serveQueries(tokenFor)];
  const options = {
    ENABLE_TELEMETRY: false,
    ENABLE_CRUD_MUTATIONS: false,
    LOG_LEVEL: "error",
    UPSTREAM_DB: database,
    REPLICA_FILE: `${folder}/replica.db`,
    ADMIN_PASSWORD: crypto.randomUUID(),
    PORT: ports[0],
    CHANGE_STREAMER_PORT: ports[1],
    CHANGE_STREAMER_ADDRESS: `127.0.0.1:${ports[1]}`,
    CHANGE_STREAMER_STARTUP_DELAY_MS: 0,
    QUERY_URL: endpoint,
    MUTATE_URL: endpoint,
  };
  const env = { PATH: process.env.PATH, NODE_ENV: "production", DO_NOT_TRACK: "1" };
  for (const [name, value] of Object.entries(options)) env[`ZERO_${name}`] = value;
  const cache = spawn(process.execPath, [`${OUT}/zero/src/cli.js`], {
    env,
    stdio: ["ignore", 2, 2],
  });
  const cacheURL = `http://127.0.0.1:${ports[0]}`;
  while (!(await fetch(cacheURL).catch(() => undefined))?.ok) {
    if (cache.exitCode !== null) throw new Error("Zero did not start");
    await pause(200);
  }

  return {
    processes: () => [cache.pid],
    view(workspace, show) {
      const user = {
        userID: `${workspace}`,
        auth: tokenFor(workspace),
        context: { user: workspace },
      };
      const client = new zero.Zero({
        cacheURL,
        schema,
        kvStore: "mem",
        logLevel: "error",
        ...user,
      });
      const view = client.materialize(queries.screen(workspace));
      view.addListener((rows, result) => result === "complete" && show(rows));
    },
    stop() {
      for (const pid of withDescendants([cache.pid])) process.kill(pid, "SIGKILL");
      rmSync(folder, { recursive: true });
    },
  };
}
