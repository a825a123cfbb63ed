// What bundlers load in development: the same client, which also names the usual mistakes.

import { createClient as createPlainClient } from "./client.js";
import { hasIndexedDb } from "./engine.js";
import { engines } from "./engines.js";
import type { Client, ClientOptions } from "./types.js";

/** The open clients of each store. It outlasts a hot reload of the app. */
const openClients = new Map<string, Set<Client>>();

const warn = (message: string): void => console.warn(`pgwake: ${message}`);

export function createClient(options: ClientOptions): Client {
  if (!/^((ws|http)s?:\/\/[^/]+)?\/./.test(options.url)) {
    throw new TypeError(`"url" must be like ws://127.0.0.1:7070/sync, but is "${options.url}"`);
  }
  const client = createPlainClient(options);
  const subscribe = client.subscribe.bind(client);
  client.subscribe = (subset, listener) => {
    checkSubset(subset);
    return subscribe(subset, listener);
  };

  const said = new Set<string>();
  const warnOnce = (message: string): unknown =>
    said.has(message) || (said.add(message), warn(message));
  client.on("state", ({ error }) => {
    const isSilent = error?.message.startsWith("no connection");
    if (error)
      warnOnce(
        error.message + (isSilent ? "; is pgwake running, and does it allow this origin?" : ""),
      );
  });
  client.on("message", ({ type, payload }) => {
    if (type === "ERROR" && !payload.retryAfter) {
      const subset = engines.get(client)!.replica.withId(payload.subset);
      if (!subset?.isFirstToFail) return;
      warnOnce(
        `a subset of "${subset.table.name}" failed: ${payload.message}. It is tried again now and then.`,
      );
    }
  });
  const transact = client.transact.bind(client);
  client.transact = async (build, settings) => {
    const outcome = await transact(build, settings);
    if (outcome.status === "rejected" && !["conflict", "dependency"].includes(outcome.code)) {
      warn(`a write was rejected: ${outcome.message}`);
    }
    return outcome;
  };
  client.on("failures", ({ length }) => {
    if (length >= 100) warnOnce("100 failed writes are stored; resolve or dismiss client.failures");
  });
  client.on("change", (changes) => changes.forEach(({ post }) => freezeDeeply(post)));
  if (hasIndexedDb()) countOpen(options, client);
  return client;
}

function checkSubset(subset: { where?: unknown }): void {
  if (
    !["string", "object"].includes(typeof (subset?.where ?? "")) ||
    Array.isArray(subset?.where)
  ) {
    throw new TypeError(
      `"where" is like { list: 7 }, or is SQL, as in "list = $1" with params: [7]`,
    );
  }
}

/** A document that is changed in place would look unchanged, and so not be written. */
function freezeDeeply(row: object | undefined): void {
  const values: unknown[] = [row];
  for (const value of values) {
    if (typeof value !== "object" || !value) continue;
    for (const part of Object.values(Object.freeze(value))) values.push(part);
  }
}

function countOpen({ url, user, name }: ClientOptions, client: Client): void {
  const store = JSON.stringify([url, user, name]);
  const earlier = [...(openClients.get(store) ?? [])];
  const open = new Set([...earlier.filter(({ state }) => state.connection !== "closed"), client]);
  openClients.set(store, open);
  if (open.size === 3) {
    warn(
      "three clients are open for one user; make one, in a module of its own, or close the others",
    );
  }
}
