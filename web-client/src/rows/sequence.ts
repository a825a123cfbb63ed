// Keys in the order that the server gave them. Placing one costs the same however many there are.

/** `null` stands before the first key and after the last. */
type Link = string | null;

export class Sequence {
  readonly #next = new Map<Link, Link>([[null, null]]);
  readonly #previous = new Map<Link, Link>();

  constructor(keys: string[] = []) {
    keys.forEach((key, place) => this.place(key, keys[place - 1] ?? null));
  }

  get keys(): string[] {
    const keys: string[] = [];
    for (let key: Link = null; (key = this.#next.get(key)!) !== null;) keys.push(key);
    return keys;
  }

  place(key: string, after: Link): void {
    this.remove(key);
    // A key that is not here would leave the list without an end.
    if (!this.#next.has(after)) throw new Error("a row follows one that is not held");
    this.#join(key, this.#next.get(after)!);
    this.#join(after, key);
  }

  remove(key: string): void {
    if (!this.#next.has(key)) return;
    this.#join(this.#previous.get(key)!, this.#next.get(key)!);
    this.#next.delete(key);
    this.#previous.delete(key);
  }

  #join(first: Link, second: Link): void {
    this.#next.set(first, second);
    this.#previous.set(second, first);
  }
}
