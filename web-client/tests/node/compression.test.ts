import { once } from "node:events";
import { expect } from "vitest";
import WebSocket from "ws";
import { test } from "./fixtures.ts";

async function open(url: string, perMessageDeflate: boolean) {
  const socket = new WebSocket(url, { perMessageDeflate });
  const [[{ socket: tcp }]] = await Promise.all([once(socket, "upgrade"), once(socket, "open")]);
  const frames: string[] = [];
  socket.on("message", (data) => frames.push(String(data)));
  const until = (type: string) =>
    expect.poll(() => frames.some((it) => it.startsWith(`{"type":"${type}"`))).toBe(true);
  return { socket, frames, until, bytes: (): number => tcp.bytesRead };
}

test("a snapshot is compressed for those who offer that, and a transaction is not", async ({
  backend,
}) => {
  await backend.sql(
    "insert into task (title, count) select 'Issue number ' || n, n from generate_series(1, 20000) n",
  );
  const both = [await open(backend.url, true), await open(backend.url, false)] as const;
  for (const { socket, until } of both) {
    socket.send(JSON.stringify({ type: "SUBSCRIBE", payload: { subsets: [{ table: "task" }] } }));
    await until("READY");
  }
  const [compressed, plain] = both;
  const snapshots = ({ frames }: typeof plain) => frames.filter((it) => it.includes("SNAPSHOT"));
  expect(snapshots(compressed)).toEqual(snapshots(plain));
  expect(compressed.bytes()).toBeLessThan(plain.bytes() / 4);

  const before = compressed.bytes();
  await backend.sql("insert into task (title) values (repeat('x', 50000))");
  await compressed.until("TXN");
  expect(compressed.bytes() - before).toBeGreaterThan(50_000);
  for (const { socket } of both) socket.close();
});

test("a compressed request counts by its full size", async ({ backend }) => {
  const { socket, frames, until } = await open(backend.url, true);
  const ping = `{"type":"PING","payload":{}${" ".repeat(2e6)}}`;
  socket.send(ping.slice(0, 1e6), { fin: false });
  socket.send(ping.slice(1e6));
  await until("PONG");
  socket.send(" ".repeat(1e8));
  expect((await once(socket, "close"))[0]).toBe(1009);
  expect(frames.at(-1)).toContain("too_large");
});
