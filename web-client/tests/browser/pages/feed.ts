// An infinite list with related rows and counts, which counts its renders.

import { createClient } from "pgwake";
import { PgwakeProvider, useRows } from "pgwake/react";
import { createElement as h, memo } from "react";
import { createRoot } from "react-dom/client";

const query = new URLSearchParams(location.search);
const client = createClient({ url: query.get("url")! });
const renders: number[] = [];
Object.assign(window, { client, renders });

const Item = memo(function Item({ todo }: { todo: any }) {
  renders.push(todo.id);
  return h("li", null, `${todo.title} (${todo.total.n}) ${todo.steps.map((it: any) => it.title)}`);
});

function Feed() {
  const { rows, hasMore, loadMore } = useRows({
    table: "todo",
    where: { parent: null },
    orderBy: "title desc",
    limit: +query.get("limit")!,
    include: {
      steps: { table: "todo", on: { parent: "id" }, orderBy: "title", limit: 2 },
      total: { table: "todo", on: { parent: "id" }, aggregates: { n: "count(*)" } },
    },
  });
  const items = rows.map((todo) => h(Item, { key: todo.id, todo }));
  return h(
    "div",
    null,
    hasMore && h("button", { onClick: loadMore as any }, "More"),
    h("ul", null, items),
  );
}

function Detail() {
  const { rows } = useRows({ table: "todo", where: "id = $1", params: [+query.get("id")!] });
  return h("h1", null, rows[0]?.title);
}

const page = h(query.has("id") ? Detail : Feed);
createRoot(document.querySelector("main")!).render(h(PgwakeProvider, { client }, page));
