// Whether a pending row meets a subset's `where`, by the server's description of it.

import type { Condition, Row, ValueKind } from "../protocol.js";
import { byDecimal, byValue } from "./order.js";

/** `undefined` where only Postgres can tell. */
export type Verdict = boolean | undefined;

const NUMBER = /^-?(\d+\.?\d*(e[+-]?\d+)?|Infinity)$|^NaN$/i;
const UUID = /^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/i;
const MOMENT = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d)?)?$/;

export function meets(condition: Condition, row: Row): Verdict {
  switch (condition.op) {
    case "and":
      return allOf(condition.of.map((part) => meets(part, row)));
    case "or":
      return anyOf(condition.of.map((part) => meets(part, row)));
    case "not":
      return not(meets(condition.of, row));
  }
  const value = "column" in condition ? row[condition.column] : undefined;
  if (value === undefined) return undefined;
  if (condition.op === "null") return value === null;
  if (value === null) return false;
  const compare = (kind: ValueKind, a: unknown, b: unknown, sign: number): Verdict => {
    const order = orderOf(kind, a, b);
    return order === undefined ? undefined : Math.sign(order) === sign;
  };
  switch (condition.op) {
    case "in": {
      // An array column is in the list if any of its elements is.
      const elements = [value].flat(Infinity).filter((element) => element !== null);
      const { kind, values } = condition;
      return anyOf(elements.flatMap((a) => values.map((b) => compare(kind, a, b, 0))));
    }
    case "less":
      return compare(condition.kind, value, condition.value, -1);
    case "greater":
      return compare(condition.kind, value, condition.value, 1);
    default:
      return undefined;
  }
}

const not = (verdict: Verdict): Verdict => (verdict === undefined ? undefined : !verdict);
const anyOf = (verdicts: Verdict[]): Verdict =>
  verdicts.includes(true) || (verdicts.includes(undefined) ? undefined : false);
const allOf = (verdicts: Verdict[]): Verdict => not(anyOf(verdicts.map(not)));

/** A pending value is as the app gave it, and may be in a notation that only Postgres reads. */
function orderOf(kind: ValueKind, left: unknown, right: unknown): number | undefined {
  if (typeof left === "object") return undefined;
  const [a, b] = [`${left as string}`, `${right as string}`];
  switch (kind) {
    case "number":
      return NUMBER.test(a) ? byDecimal(a, b) : undefined;
    case "text":
      return byValue(a, b);
    case "boolean":
      return typeof left === "boolean" ? byValue(a, b) : undefined;
    case "uuid":
      return UUID.test(a) ? byValue(a.toLowerCase(), b) : undefined;
    case "date":
    case "timestamp":
    case "timestamptz": {
      const [x, y] = [momentOf(a, kind), momentOf(b, "timestamptz")];
      return x && y && (x[0] - y[0] || x[1] - y[1]);
    }
    default:
      return undefined;
  }
}

/** Whole seconds in milliseconds, and the fraction. A column drops the parts that its type lacks. */
function momentOf(text: string, kind: ValueKind): [number, number] | undefined {
  const [, day, time = "00:00:00", fraction = "0", zone = "Z"] = MOMENT.exec(text) ?? [];
  const whole = Date.parse(
    kind === "date" ? `${day}` : `${day}T${time}${kind === "timestamp" ? "Z" : zone}`,
  );
  return day && !isNaN(whole) ? [whole, kind === "date" ? 0 : +fraction] : undefined;
}
