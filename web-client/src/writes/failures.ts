// The writes that were not accepted, until the app dismisses them. No I/O.

import type { Failure } from "../types.js";
import type { FailedWrite } from "./write.js";

export class Failures {
  readonly #byId = new Map<string, FailedWrite>();
  /** So that a tab which reports one late does not bring it back. */
  readonly dismissed = new Set<string>();
  #list: readonly Failure[] | undefined;

  /** In the order in which they were made. */
  get all(): FailedWrite[] {
    return [...this.#byId.values()].sort((a, b) => a.write.order - b.write.order);
  }

  /** The same array until it changes. */
  get list(): readonly Failure[] {
    return (this.#list ??= this.all.map(({ failure }) => failure));
  }

  has(id: string): boolean {
    return this.#byId.has(id);
  }

  /** Returns whether it is new. */
  add(failed: FailedWrite): boolean {
    const { id } = failed.write;
    if (this.dismissed.has(id) || this.has(id)) return false;
    this.#byId.set(id, failed);
    this.#list = undefined;
    return true;
  }

  remove(id: string): void {
    this.dismissed.add(id);
    if (this.#byId.delete(id)) this.#list = undefined;
  }
}
