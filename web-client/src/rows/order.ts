// Sorting rows by named columns.

import type { ColumnInfo, OrderTerm, Row } from "../protocol.js";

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

function comparerFor(
  term: OrderTerm,
  column: ColumnInfo | undefined,
  numeric: boolean,
): Compare<string> {
  const { labels, collated } = term;
  const type = column?.baseType ?? column?.type ?? "";
  if (labels) return (a, b) => labels.indexOf(a) - labels.indexOf(b);
  if (/^(bigint|numeric|real|double precision)(\(.*\))?$/.test(type)) return byDecimal;
  if (!collated || /^(date|time|timestamp|uuid)\b/.test(type)) return byValue;
  const byLanguage = new Intl.Collator(undefined, { numeric }).compare;
  return (a, b) => (typeof a === "string" ? byLanguage(a, b) : byValue(a, b));
}

/** With `numeric`, text that a language orders has "2" before "10". */
export function byTerms(
  order: readonly OrderTerm[],
  columns: readonly ColumnInfo[],
  numeric = false,
): Compare<Row> {
  const terms = order.map((term) => {
    const column = columns.find(({ name }) => name === term.column);
    return { ...term, compare: comparerFor(term, column, numeric) };
  });
  return (left, right) => {
    for (const { column, compare, descending, nullsFirst } of terms) {
      const a = (left[column] ?? null) as string | null;
      const b = (right[column] ?? null) as string | null;
      const isNull = a === null || b === null;
      const order = isNull ? +(a === null) - +(b === null) : compare(a, b);
      if (order) return (isNull ? nullsFirst : descending) ? -order : order;
    }
    return 0;
  };
}

/** A name that starts with `-` sorts downwards. Null counts as the greatest value, as in Postgres. */
export function byColumns(names: readonly string[], columns: readonly ColumnInfo[]): Compare<Row> {
  const terms = names.map((name) => {
    const descending = name.startsWith("-");
    return { column: name.slice(+descending), descending, nullsFirst: descending, collated: true };
  });
  return byTerms(terms, columns, true);
}

/** After its equals, and not before `start`. */
export function placeFor(
  row: Row,
  sorted: readonly Row[],
  start: number,
  compare: Compare<Row>,
): number {
  let [low, high] = [start, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (compare(sorted[middle]!, row) > 0) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** -1 if it is not there. */
export function placeOf(row: Row, sorted: readonly Row[], compare: Compare<Row>): number {
  const place = placeFor(row, sorted, 0, compare) - 1;
  // An app's own function can find two rows equal.
  return sorted[place] === row ? place : sorted.indexOf(row);
}
