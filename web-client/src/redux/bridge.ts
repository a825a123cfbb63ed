// Turns what a client hears into actions.

import { engines } from "../engines.js";
import { isEqual } from "../json.js";
import { keyOf } from "../rows/keys.js";
import type { Included, None } from "../subset-types.js";
import type { LocalSubset } from "../rows/subset.js";
import type {
  Unchecked,
  Column,
  Client,
  RowChange,
  ServerMessage,
  Subscription,
  Subset,
  TableName,
} from "../types.js";
import { type Action, INITIAL, type PgwakeState, UPDATE, type UpdateAction } from "./state.js";

export type NamedSubset = {
  [T in TableName]: Omit<Subset<T, Column<T>, None, Column<T>>, "include"> &
    Pick<Included, "include"> & { id?: string };
}[TableName];
export type ServerAction = ServerMessage & { meta: { fromServer: true } };

export class Bridge {
  readonly #client: Client;
  readonly #dispatch: (action: Action) => unknown;
  #subscriptions = new Map<string, Subscription<unknown>>();
  /** From the client's id for a subset to the app's. */
  #names = new Map<string, string>();
  /** Those of which the store is known to have all rows. */
  readonly #seeded = new Set<string>();
  #sent: Omit<PgwakeState, "tables"> = INITIAL;

  constructor(client: Client, dispatch: (action: Action) => unknown) {
    this.#client = client;
    this.#dispatch = dispatch;
    client.on("change", (changes) => this.#update(changes));
    client.on("state", () => this.#update([]));
    client.on("failures", () => this.#update([]));
    client.on("message", (message) => {
      this.#update([]);
      const action: ServerAction = { ...this.#renamed(message), meta: { fromServer: true } };
      dispatch(action);
    });
  }

  follow(subsets: NamedSubset[]): void {
    const earlier = this.#subscriptions;
    const named = subsets.map(
      ({ id, ...subset }) => [id ?? subset.table ?? subset.function!, subset as Subset] as const,
    );
    if (new Map(named).size < named.length) {
      throw new TypeError("two subsets have one name; give each its own `id`");
    }
    // Deferred, since the rows that go with a new status follow in the same step.
    const notify = (): void => queueMicrotask(() => this.#update([]));
    this.#subscriptions = new Map(
      named.map(([name, subset]) => [name, this.#client.subscribe(subset, notify)]),
    );
    this.#names = new Map([...this.#subscriptions].map(([name, { id }]) => [id, name]));
    earlier.forEach((subscription) => subscription.unsubscribe());
    this.#update([]);
  }

  /** Rows that the client had before the store was made, and so never told of. */
  #seed(): RowChange[] {
    const { view } = engines.get(this.#client)!;
    const subsets = [...this.#subscriptions.values()].flatMap(
      (it) => this.#subsetOf(it)?.group ?? [],
    );
    return subsets.flatMap(({ table: { name: table } }) => {
      const { shape, shown } = view.tableOf(table);
      if (!shape || this.#seeded.has(table)) return [];
      this.#seeded.add(table);
      return shown.rows.map((post) => ({ table, key: keyOf(shape.key, post), post }));
    });
  }

  #subsetOf({ id }: Subscription<unknown>): LocalSubset | undefined {
    return engines.get(this.#client)!.replica.withId(id);
  }

  #update(told: readonly RowChange[]): void {
    const changes = [...told, ...this.#seed()];
    const statuses = [...this.#subscriptions].map(([name, subscription]) => {
      const { status, loaded, error } = subscription;
      const subset = this.#subsetOf(subscription);
      const screen = (subset?.part ?? subset?.table.isOfFunction) && {
        rows: subscription.rows as Unchecked[],
        hasMore: subscription.hasMore,
      };
      return [name, { status, loaded, error, ...screen }] as const;
    });
    const latest = Object.fromEntries(statuses);
    const sent = this.#sent;
    const subsets = isEqual(latest, sent.subsets) ? sent.subsets : latest;
    const { state: sync, failures } = this.#client;
    const isSame = subsets === sent.subsets && sync === sent.sync && failures === sent.failures;
    if (isSame && !changes.length) return;
    this.#sent = { sync, subsets, failures };
    this.#dispatch({ type: UPDATE, payload: { ...this.#sent, changes } } as UpdateAction);
  }

  #renamed(message: ServerMessage): ServerMessage {
    const name = (id: string): string => this.#names.get(id) ?? id;
    const { type, payload } = message;
    const renamed = (fields: object): ServerMessage =>
      ({ type, payload: { ...payload, ...fields } }) as ServerMessage;
    const renamedKeys = (byId: object): object =>
      Object.fromEntries(Object.entries(byId).map(([id, it]) => [name(id), it]));
    if (type === "TXN") {
      return renamed({
        changes: payload.changes.map((it) => ({ ...it, subset: name(it.subset!) })),
      });
    }
    if (type === "READY") {
      const { handles, conditions, covers } = payload;
      return renamed({
        handles: renamedKeys(handles),
        ...(conditions && { conditions: renamedKeys(conditions) }),
        ...(covers && { covers: renamedKeys(covers) }),
      });
    }
    return payload && "subset" in payload ? renamed({ subset: name(payload.subset!) }) : message;
  }
}
