// One connection: what to send next, and when each message may be acted on. No I/O.
//
// Three things are held back. Where the database makes a row's key, only `TXN_ACCEPTED` tells which
// row it is; until then the write's `TXN`, and any load, would put the row beside its stand-in.
// Likewise only the answer tells whether totals that were loaded meanwhile count the write already.
// And a conflict waits for a `READY`, by which the rows show what the write lost to.

import type { Change, Request, Response } from "../protocol.js";
import type { Replica } from "../rows/replica.js";
import type { Answer } from "../types.js";
import type { Queue } from "../writes/queue.js";
import { toRequest, type Write } from "../writes/write.js";

/** How long another tab's write is left to that tab. */
const AUTHORS_HEAD_START = 1_000;
const MAX_IN_FLIGHT = 64;
/** More would only queue up; two let a request get past one that waits for a lock. */
const MAX_UNANSWERED = 2;

export const isAnswer = (message: Response | Answer): message is Answer =>
  ["TXN_ACCEPTED", "TXN_REJECTED", "TXN_UNKNOWN"].includes(message.type);

export interface SessionEvents {
  send: (request: Request) => void;
  /** Takes messages that listeners must hear of as one step. */
  act: (messages: Response[]) => void;
}

export class Session {
  /** Known from its first `READY`. */
  position: number | undefined;
  readonly #replica: Replica;
  readonly #queue: Queue;
  readonly #events: SessionEvents;
  readonly #startedAt = performance.now();
  readonly #inFlight = new Set<string>();
  /** Sent, and with answers that other messages wait for. */
  readonly #undecided = new Set<string>();
  readonly #held: { message: Response; awaits: string[] }[] = [];
  /** Each with the `ref` of the `READY` that it waits for. */
  readonly #conflicts: { ref: number; rejection: Response }[] = [];
  /** Of a transaction that is coming in parts. */
  readonly #parts: Change[][] = [];
  #isSubscribeDue = true;
  #asked = 0;
  #answered = 0;

  constructor(replica: Replica, queue: Queue, events: SessionEvents) {
    this.#replica = replica;
    this.#queue = queue;
    this.#events = events;
  }

  /** Has `sendWhatIsDue` tell of changes to the subsets. Even with none, that brings a fresh position. */
  subscribeAgain(): void {
    this.#isSubscribeDue = true;
  }

  /** Returns writes that it has given their `since`, which are to be saved before the next call. */
  sendWhatIsDue(): Write[] {
    const { pending } = this.#queue;
    // Only the first request can replay, so it is not spent on nothing.
    if (!this.#asked && !pending.size && !this.#replica.unasked.length) return [];
    if (this.#isSubscribeDue && this.#asked - this.#answered < MAX_UNANSWERED) {
      this.#events.send(this.#replica.request(++this.#asked));
      this.#isSubscribeDue = !!this.#replica.unasked.length;
    }
    for (const id of this.#inFlight) if (!pending.has(id)) this.#inFlight.delete(id);
    for (const [id, { write, heardAt }] of pending) {
      if (this.#inFlight.has(id)) continue;
      const waited =
        heardAt === undefined ? Infinity : performance.now() - Math.max(heardAt, this.#startedAt);
      if (
        waited < AUTHORS_HEAD_START ||
        this.#isBlocked(write) ||
        this.#inFlight.size >= MAX_IN_FLIGHT
      )
        break;
      if (!write.since) return this.#stamp();
      this.#transmit(write);
    }
    return [];
  }

  receive(message: Response): void {
    const { type, payload } = message;
    if (type === "TXN") this.#askForKeys(payload.id);
    if (isAnswer(message)) this.#undecided.delete(message.payload.id);
    if (type === "TXN_ACCEPTED") this.#queue.noteAcceptance(payload);
    const awaits = type === "TXN" ? [payload.id] : type === "READY" ? [...this.#undecided] : [];
    const held = this.#held;
    held.push({ message, awaits });
    const step: Response[] = [];
    while (held[0] && !held[0].awaits.some((id) => this.#undecided.has(id))) {
      for (const due of this.#release(held.shift()!.message)) step.push(due);
    }
    if (step.length || isAnswer(message)) this.#events.act(step);
  }

  #stamp(): Write[] {
    const unsent = this.position ? this.#queue.writes.filter(({ since }) => !since) : [];
    for (const write of unsent) write.since = this.position;
    return unsent;
  }

  #isBlocked({ waits }: Write): boolean {
    return waits.some((id) => this.#queue.pending.has(id));
  }

  #transmit(write: Write): void {
    this.#inFlight.add(write.id);
    const queue = this.#queue;
    if (queue.newKeys.areAwaitedBy(write) || queue.isCounted(write)) this.#undecided.add(write.id);
    this.#events.send(toRequest(write));
  }

  /** If another tab has sent the write, and later ones use its keys, sending it again brings those. */
  #askForKeys(id: string): void {
    const queue = this.#queue;
    const write = !this.#inFlight.has(id) && queue.pending.get(id)?.write;
    if (!write || !queue.newKeys.areAwaitedBy(write) || this.#isBlocked(write)) return;
    if (queue.writes.some(({ waits }) => waits.includes(id))) this.#transmit(write);
  }

  /** Returns what may now be acted on. */
  #release(message: Response): Response[] {
    const { type, payload } = message;
    if (type === "TXN") {
      this.#parts.push(payload.changes);
      if (payload.more) return [];
      if (this.#parts.length > 1) payload.changes = this.#parts.flat();
      this.#parts.length = 0;
    }
    if (type === "TXN_REJECTED" && payload.code === "conflict") {
      this.subscribeAgain();
      this.#conflicts.push({ ref: this.#asked + 1, rejection: message });
      return [];
    }
    if (type === "READY") this.#answered = (payload.ref as number | undefined) ?? this.#answered;
    if (type === "READY" || type === "TXN" || type === "PROGRESS") this.position = payload.lsn;
    const step = [message];
    while (this.#conflicts[0] && this.#conflicts[0].ref <= this.#answered) {
      step.push(this.#conflicts.shift()!.rejection);
    }
    return step;
  }
}
