// The screen in pgwake's client. Its server is running already.

import { createClient } from "../../web-client/dist/index.js";

export const start = ({ url, server }, tokenFor) => ({
  processes: () => [server],
  view(workspace, show) {
    const screen = {
      table: "issue",
      where: { workspace, is_open: true },
      orderBy: "updated_at desc",
      limit: 50,
      include: {
        person: { table: "person" },
        comments: { table: "comment", orderBy: "created_at desc", limit: 3 },
      },
    };
    const client = createClient({ url, token: tokenFor(workspace) });
    client.subscribe(screen, ({ status, rows }) => status === "live" && show(rows));
  },
});
