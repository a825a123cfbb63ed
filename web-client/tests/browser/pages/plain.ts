// Lets a test drive the client from outside, and shows its rows.

import { createClient } from "pgwake";
import { resolve } from "pgwake/conflicts";

const query = new URLSearchParams(location.search);
const person = query.get("person");
const globals = window as any;

const client = createClient({
  url: query.get("url")!,
  user: query.has("unnamed") ? undefined : (person ?? undefined),
  token: person ? async () => (await fetch(`/token${location.search}`)).text() : undefined,
  linger: 0,
});
const table = query.get("table")!;
const subset = client.subscribe({ table });
Object.assign(globals, { client, subset, createClient, resolve, failures: [], shown: [] });
client.on("failure", (failure) => globals.failures.push(failure));

function render() {
  const texts = subset.rows.map((row) => row.title ?? row.body).sort();
  const { connection, pending, storage } = client.state;
  if (globals.shown.at(-1) !== texts.join()) globals.shown.push(texts.join());
  document.querySelector("main")!.textContent = texts.join();
  document.querySelector("output")!.textContent =
    `${connection} ${subset.status} ${pending} ${storage}`;
}
client.subscribe({ table }, render);
client.on("state", render);
render();
