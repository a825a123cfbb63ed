// The rows that a transaction's function is given tell which of their columns it reads.
//
// They have getters, since a Proxy cannot be cloned or posted.

import type { Row } from "../protocol.js";

/** The plain row behind each, and behind each that has its children in it. */
export const originals = new WeakMap<object, Row>();

/** What promises and `JSON.stringify` look for in any object. */
const PROBES = ["then", "toJSON"];

/** With `onMissing`, a read of any other column is noticed too. */
export function watched(
  row: Row,
  onRead: (column: string) => void,
  onMissing?: (column: string) => void,
): Row {
  const trap: ProxyHandler<object> = {
    get(usual, name, receiver): unknown {
      if (typeof name === "string" && !(name in usual) && !PROBES.includes(name)) onMissing!(name);
      return Reflect.get(usual, name, receiver);
    },
  };
  const watcher = (onMissing ? Object.create(new Proxy({}, trap)) : {}) as Row;
  for (const name of Object.keys(row)) {
    const get = (): unknown => {
      onRead(name);
      return row[name];
    };
    Object.defineProperty(watcher, name, { get, enumerable: true });
  }
  originals.set(watcher, row);
  return Object.freeze(watcher);
}

/** So that the client's own reads do not count. */
export const unwatched = <T>(value: T): T => (originals.get(value as object) as T) ?? value;
