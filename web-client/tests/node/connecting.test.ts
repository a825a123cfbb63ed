import { afterEach, expect, onTestFinished, vi } from "vitest";
import { tokenFor } from "../support/backend.ts";
import { film, test, titles } from "./fixtures.ts";

afterEach(() => void vi.useRealTimers());

/** Only the clock and the tick are simulated. Sockets and time-outs stay real. */
const simulateTicks = () => vi.useFakeTimers({ toFake: ["setInterval", "clearInterval", "Date"] });
const realPoll = (holds: () => unknown) =>
  new Promise<void>((resolve) => {
    const check = () => (holds() ? resolve() : setTimeout(check, 5));
    check();
  });

test("it resumes by replay, and says when its rows may be stale", async ({
  backend,
  wire,
  connect,
}) => {
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  const frames = film(client, () => [client.state.connection, todos.status]);
  wire.down();
  wire.forget();
  await backend.sql("insert into todo (title) values ('a')");
  wire.up();
  await expect
    .poll(() => frames.slice(1))
    .toEqual([
      ["offline", "loading"],
      ["online", "loading"],
      ["online", "live"],
    ]);
  expect(titles(todos.rows)).toEqual(["a"]);
  expect(wire.types("received").filter((type) => type !== "PROGRESS")).toEqual([
    "PONG",
    "TXN",
    "READY",
  ]);
});

test("pauses between tries grow, vary, and honour retryAfter", async ({ wire, connect }) => {
  const timers = vi.spyOn(globalThis, "setTimeout");
  const pauses: number[] = [];
  const client = connect();
  await client.subscribe({ table: "todo" }).live();
  const lastPause = () =>
    timers.mock.calls.findLast(([, delay]) => !Number.isInteger(delay ?? 0))![1]!;
  wire.down();
  for (let failures = 0; failures < 10; failures++) {
    await realPoll(() => client.state.connection === "offline");
    pauses.push(lastPause());
    client.disconnect();
    client.connect();
  }
  pauses.forEach((pause, n) =>
    expect(pause / Math.min(30_000, 250 * 2 ** n)).toBeCloseTo(0.75, 0.3),
  );
  expect(new Set(pauses.slice(-3)).size).toBe(3);

  wire.up();
  client.connect();
  await client.subscribe({ table: "todo" }).live();
  const [tries, askedAt] = [wire.attempts.length, Date.now()];
  wire.inject({
    type: "ERROR",
    payload: { code: "unavailable", message: "busy", retryAfter: 700 },
  });
  await realPoll(() => client.state.error?.message === "busy");
  client.connect();
  await realPoll(() => wire.attempts.length > tries);
  expect(wire.attempts.at(-1)! - askedAt).toBeGreaterThanOrEqual(690);
  timers.mockRestore();
});

test.for([
  ["silence", 26, 0],
  ["sleep", 7, 300_000],
] as const)(
  "a dead socket is noticed after %s",
  async ([, ticks, slept], { backend, wire, connect }) => {
    simulateTicks();
    const client = connect();
    const todos = client.subscribe({ table: "todo" });
    await todos.live();
    wire.blackhole();
    await backend.sql("insert into todo (title) values ('a')");
    vi.setSystemTime(Date.now() + slept);
    vi.advanceTimersByTime((ticks - 2) * 1000);
    expect(client.state.connection).toBe("online");
    vi.advanceTimersByTime(2000);
    expect(client.state).toMatchObject({
      connection: "offline",
      error: { message: expect.stringMatching(/no answer/) },
    });
    expect(titles(await todos.live())).toEqual(["a"]);
  },
);

test("a quiet socket that answers is kept", async ({ wire, connect }) => {
  simulateTicks();
  const client = connect();
  const pongs: unknown[] = [];
  client.on("message", ({ type }) => type === "PONG" && pongs.push(type));
  client.connect();
  await realPoll(() => client.state.connection === "online");
  for (const count of [1, 2, 3]) {
    vi.advanceTimersByTime(16_000);
    await realPoll(() => pongs.length === count);
  }
  expect([client.state.connection, wire.attempts.length]).toEqual(["online", 1]);
});

test("a token function that fails or hangs is asked again", async ({ connect }) => {
  simulateTicks();
  const token = vi.fn(async () => tokenFor("ann"));
  token.mockRejectedValueOnce(new Error("no session")).mockReturnValueOnce(new Promise(() => {}));
  const client = connect({ token });
  const errors = film(client, () => client.state.error?.message);
  const live = client.subscribe({ table: "note" }).live();
  await realPoll(() => token.mock.calls.length === 2);
  vi.advanceTimersByTime(11_000);
  await live;
  expect(errors).toEqual([undefined, "no session", "no answer from token()", undefined]);
});

test.for([tokenFor("bob"), null])(
  "one user's writes are not sent as anyone else",
  async (next, { backend, wire, connect }) => {
    let token: string | null = tokenFor("ann");
    const client = connect({ token: () => token });
    await client.subscribe({ table: "note" }).live();
    token = next;
    client.connect();
    await expect.poll(() => client.state.connection).toBe("offline");
    wire.down();
    const outcome = client.transact((tx) => tx.insert("note", { id: 1, team: 1 }));
    wire.up();
    await expect
      .poll(() => client.state.error)
      .toEqual({ code: "unauthorized", message: expect.stringContaining('the user is "ann"') });
    token = tokenFor("ann");
    await outcome;
    expect(await backend.column("select author from note")).toEqual(["ann"]);
  },
);

test("after a restore, rows go back and pending writes still settle", async ({
  backend,
  wire,
  connect,
}) => {
  await backend.sql("insert into todo (title) values ('undone')");
  const client = connect();
  const todos = client.subscribe({ table: "todo" });
  await todos.live();
  await backend.kill();
  await backend.sql("delete from todo; update pgwake.installation set history = gen_random_uuid()");
  const outcome = client.transact((tx) => tx.insert("todo", { title: "kept" }));
  await backend.serve();
  await outcome;
  expect(wire.received).toContainEqual({
    type: "RESET",
    payload: expect.objectContaining({ reason: "history" }),
  });
  expect(await todos.live()).toEqual(await backend.sql("table todo"));
});

test.for([-600_000, 600_000])(
  "a short token is renewed though the clock is off by %i ms",
  async (skew, { wire, connect }) => {
    const { now } = Date;
    const token = vi.fn(() => tokenFor("ann", 6, now()));
    const clock = vi.spyOn(Date, "now").mockImplementation(() => now() + skew);
    onTestFinished(() => clock.mockRestore());
    const client = connect({ token });
    await client.subscribe({ table: "note" }).live();
    await realPoll(() => wire.types("received").filter((type) => type === "AUTH_OK").length === 2);
    expect(wire.attempts).toHaveLength(1);
  },
);
