// Tells the app what has changed, once after each whole step.

import { isEqual } from "./json.js";
import { Listeners } from "./listeners.js";
import type { View } from "./rows/view.js";
import type { ClientEvents, Failure, ServerMessage, SyncState } from "./types.js";
import type { Failures } from "./writes/failures.js";

export class Announcer {
  /** As listeners last heard them. */
  state: SyncState = { connection: "connecting", storage: "memory", pending: 0 };
  failures: readonly Failure[];
  readonly #listeners: { [E in keyof ClientEvents]: Listeners<ClientEvents[E]> } = {
    change: new Listeners(),
    state: new Listeners(),
    failure: new Listeners(),
    failures: new Listeners(),
    message: new Listeners(),
  };
  readonly #view: View;
  readonly #failures: Failures;
  readonly #finishStep: () => SyncState;
  /** Failures that neither a promise nor a listener has told of. */
  readonly #unheard: Failure[] = [];
  /** Each tells of one message or failure. */
  #news: (() => void)[] = [];
  #hasNews = false;
  #depth = 0;

  /** `finishStep` runs before listeners do, and gives the state. */
  constructor(view: View, failures: Failures, finishStep: () => SyncState) {
    this.#view = view;
    this.#failures = failures;
    this.#finishStep = finishStep;
    this.failures = failures.list;
  }

  on<E extends keyof ClientEvents>(
    event: E,
    listener: (value: ClientEvents[E]) => void,
  ): () => void {
    const remove = this.#listeners[event].add(listener);
    if (event === "failure") {
      queueMicrotask(() => {
        if (this.state.connection === "closed") return;
        for (const failure of this.#unheard.splice(0)) this.#tellOf(failure);
      });
    }
    return () => void remove();
  }

  /** Listeners hear of all that `work` does as one step, after it. */
  step<T>(work: () => T): T {
    this.#depth++;
    try {
      return work();
    } finally {
      this.#view.workOut();
      this.#hasNews = true;
      // What a listener does in its turn is the next step.
      while (this.#depth === 1 && this.#hasNews) this.#announce();
      this.#depth--;
    }
  }

  message(message: ServerMessage): void {
    this.#news.push(() => this.#listeners.message.call(message));
  }

  failure(failure: Failure, isHeard: boolean): void {
    this.#news.push(() => this.#tellOf(failure, isHeard));
  }

  #tellOf(failure: Failure, isHeard = false): void {
    if (!isHeard && !this.#listeners.failure.size) this.#unheard.push(failure);
    this.#listeners.failure.call(failure);
  }

  #announce(): void {
    const state = this.#finishStep();
    const { rows, subsets } = this.#view.takeChanges(this.#listeners.change.size > 0);
    const news = this.#news;
    this.#news = [];
    this.#hasNews = false;

    const failures = this.#failures.list;
    const isNewState = !isEqual(state, this.state);
    const areNewFailures = failures !== this.failures;
    if (isNewState) this.state = state;
    this.failures = failures;

    for (const subset of subsets) subset.listeners.call();
    if (rows.length) this.#listeners.change.call(rows);
    if (isNewState) this.#listeners.state.call(state);
    if (areNewFailures) this.#listeners.failures.call(failures);
    for (const tell of news) tell();
  }
}
