// A tracker that shows the first 50 of its issues, in each of the ways that an app can read them.

import { configureStore } from "@reduxjs/toolkit";
import { createClient } from "pgwake";
import { PgwakeProvider, useRows } from "pgwake/react";
import { pgwakeMiddleware, pgwakeReducer, selectRows, subscribe } from "pgwake/redux";
import { createElement as h, memo, useEffect } from "react";
import { createRoot } from "react-dom/client";

const SCREEN = 50;
const query = new URLSearchParams(location.search);
const main = document.querySelector("main")!;

export const measured = {
  /** Of the first load. */
  frames: [] as string[],
  handlingMs: 0,
  longTasks: [] as number[],
  /** When each table first had all its rows, since the page began. */
  loadedAt: {} as Record<string, number>,
  size: 0,
  renders: 0,
};

new PerformanceObserver((list) => {
  measured.longTasks.push(...list.getEntries().map(({ duration }) => duration));
}).observe({ type: "longtask", buffered: true });

/** A first load is held until all of it has come, so that the servers take no core while it is timed. */
class TimedSocket extends WebSocket {
  set onmessage(handle: (event: MessageEvent) => void) {
    let timer: ReturnType<typeof setTimeout> | undefined;
    const release = () => {
      const start = performance.now();
      for (const data of measured.frames) handle({ data } as MessageEvent);
      measured.handlingMs = performance.now() - start;
    };
    super.onmessage = (event) => {
      if (measured.handlingMs || !(timer || event.data.startsWith('{"type":"RESET"')))
        return handle(event);
      measured.frames.push(event.data);
      clearTimeout(timer);
      timer = setTimeout(release, 1000);
    };
  }
}

const client = createClient({ url: query.get("url")!, WebSocket: TimedSocket });
const subset = { table: "issue", where: "number <= $1", params: [Number(query.get("size"))] };

function note(rows: readonly unknown[], isLoaded: boolean | undefined): void {
  measured.renders++;
  if (!isLoaded) return;
  measured.size = rows.length;
  measured.loadedAt.issue ??= performance.now();
}

function show(rows: readonly any[], isLoaded: boolean | undefined): void {
  const text = rows
    .slice(0, SCREEN)
    .map(({ title }) => title)
    .join("\n");
  if (main.textContent !== text) main.textContent = text;
  note(rows, isLoaded);
}

const Item = memo(({ row }: { row: any }) => h("li", null, row.title));

function List() {
  const { rows, loaded } = useRows({ ...subset, sort: ["-priority", "number"] });
  useEffect(() => note(rows, loaded), [rows, loaded]);
  return h(
    "ul",
    null,
    rows.slice(0, SCREEN).map((row) => h(Item, { key: row.id, row })),
  );
}

const views: Record<string, () => unknown> = {
  rows: () => client.subscribe(subset, ({ rows, loaded }) => show(rows, loaded)),
  react: () => createRoot(main).render(h(PgwakeProvider, { client }, h(List))),
  redux() {
    const store = configureStore({
      reducer: { pgwake: pgwakeReducer },
      middleware: (defaults) => defaults().prepend(pgwakeMiddleware(client)),
    });
    store.subscribe(() => {
      const { pgwake } = store.getState();
      show(selectRows(pgwake, "issue"), pgwake.subsets.issue?.loaded);
    });
    store.dispatch(subscribe([subset]));
  },
};

views[query.get("view")!]?.();
client.subscribe({ table: "todo" }, ({ loaded }) => {
  if (loaded) measured.loadedAt.todo ??= performance.now();
});
Object.assign(window, { client, measured });
