// Sorting rows by named columns.

import type { ColumnInfo, Row } from "../protocol.js";

export type Compare<T> = (a: T, b: T) => number;

export const byValue = <T>(a: T, b: T): number => (a < b ? -1 : a > b ? 1 : 0);

/** Such numbers may be strings, with more digits than a `number` holds. NaN is the greatest. */
export function byDecimal(a: string, b: string): number {
  return +isNaN(+a) - +isNaN(+b) || byValue(+a, +b) || byDigits(`${a}`, `${b}`) * (+a < 0 ? -1 : 1);
}

/** For two that are the same as a `number`. Short ones are equal, however they are spelt. */
function byDigits(a: string, b: string): number {
  if (Math.max(a.length, b.length) < 16) return 0;
  const [x, y] = [a, b].map((text) => text.replace(/(\.\d*[1-9])0+$|\.0*$/, "$1")) as [
    string,
    string,
  ];
  return byValue(x.split(".")[0]!.length, y.split(".")[0]!.length) || byValue(x, y);
}

function comparerFor(column: ColumnInfo | undefined): Compare<string> {
  const type = column?.baseType ?? column?.type ?? "";
  if (/^(bigint|numeric|real|double precision)(\(.*\))?$/.test(type)) return byDecimal;
  if (/^(date|time|timestamp|uuid)\b/.test(type)) return byValue;
  const byLanguage = new Intl.Collator(undefined, { numeric: true }).compare;
  return (a, b) => (typeof a === "string" ? byLanguage(a, b) : byValue(a, b));
}

/** A name that starts with `-` sorts downwards. Null counts as the greatest value, as in Postgres. */
export function byColumns(names: readonly string[], columns: readonly ColumnInfo[]): Compare<Row> {
  const terms = names.map((term) => {
    const name = term.replace(/^-/, "");
    const compare = comparerFor(columns.find((column) => column.name === name));
    return { name, compare, sign: name === term ? 1 : -1 };
  });
  return (left, right) => {
    for (const { name, compare, sign } of terms) {
      const a = (left[name] ?? null) as string | null;
      const b = (right[name] ?? null) as string | null;
      const order = a === null || b === null ? +(a === null) - +(b === null) : compare(a, b);
      if (order) return sign * order;
    }
    return 0;
  };
}
