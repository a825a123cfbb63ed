// What is to be looked at again, so that a change costs the same however many writes are pending.

import type { LocalSubset } from "./subset.js";

/** If no one takes them, it is better to start afresh when someone does. */
const MAX_ITEMS = 10_000;

export class Touched<T> {
  #items = new Set<T>();
  /** What the items were last taken under. */
  #basis: Pick<LocalSubset, "shape" | "condition"> | undefined;

  add(item: T): void {
    if (this.#basis && this.#items.add(item).size > MAX_ITEMS) this.#basis = undefined;
  }

  /** `undefined` if everything is to be worked out afresh. */
  take({ shape, condition }: LocalSubset): Set<T> | undefined {
    const [basis, items] = [this.#basis, this.#items];
    this.#basis = { shape, condition };
    this.#items = new Set();
    return basis && basis.shape === shape && basis.condition === condition ? items : undefined;
  }
}
