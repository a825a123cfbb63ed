/** Those who hear of one thing. One that throws stops neither the others nor the client. */
export class Listeners<T> {
  readonly #all = new Set<(value: T) => void>();

  get size(): number {
    return this.#all.size;
  }

  /** Returns a function that removes it, and says whether it was still there. */
  add(listener: (value: T) => void): () => boolean {
    const own = (value: T): void => listener(value);
    this.#all.add(own);
    return () => this.#all.delete(own);
  }

  call(value: T): void {
    for (const listener of [...this.#all]) {
      try {
        if (this.#all.has(listener)) listener(value);
      } catch (error) {
        queueMicrotask(() => {
          throw error;
        });
      }
    }
  }
}
