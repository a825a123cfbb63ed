// What a tab holds of one table.

import type { Reset, Row } from "../protocol.js";
import type { Edit } from "../writes/edits.js";
import { RowSet } from "./listing.js";
import type { LocalSubset } from "./subset.js";

export type Shape = Pick<Reset, "key" | "columns" | "order" | "on" | "single"> &
  Partial<Pick<Reset, "follow">>;

/** One key of a table. */
export interface Slot {
  readonly table: Table;
  readonly key: string;
  /** As the app sees it. */
  row: Row | undefined;
  /** The subsets that have a confirmed row with this key. Never changed in place. */
  holders: readonly LocalSubset[];
  /** The subsets in which the app sees it. Pending writes can make these others. */
  members: readonly LocalSubset[];
  /** The row that listeners last heard of. */
  announced: Row | undefined;
  /** `row` and `members` are yet to be worked out. */
  isDirty: boolean;
  isToBeAnnounced: boolean;
}

export class Table {
  readonly name: string;
  /** With the columns of all its subsets. */
  shape: Shape | undefined;
  readonly subsets = new Set<LocalSubset>();
  /** The subsets that have its totals. Each keeps those in a table of its own. */
  readonly totals = new Set<LocalSubset>();
  /** Whether it is such a table, whose rows are not among those of its name. */
  isOfTotals = false;
  /** Likewise, whether it has one subset's rows of a function. */
  isOfFunction = false;
  /** The names under which screens put children into its rows. */
  readonly included = new Set<string>();
  readonly slots = new Map<string, Slot>();
  /** By key, in the order of the queue. */
  readonly edits = new Map<string, Edit[]>();
  readonly shown = new RowSet(() =>
    [...this.slots.values()].map(({ row }) => row).filter((row) => !!row),
  );

  constructor(name: string) {
    this.name = name;
  }

  row(key: string | undefined): Row | undefined {
    return this.slots.get(key!)?.row;
  }

  /** Whether the subsets that have this row may leave out some of its columns. */
  isPartial(key: string | undefined): boolean {
    const { holders } = this.slots.get(key!) ?? {};
    return (holders?.length ? holders : [...this.subsets]).every(({ request }) => request.columns);
  }
}
