// The types of what an app subscribes to, and of the rows that it then gets.

import type { Column, KeyColumn, Row, Selected, TableName, Tables } from "./types.js";
import type { Unchecked, WithLoaded } from "./types.js";

// eslint-disable-next-line @typescript-eslint/no-empty-object-type
export type None = {};

/** The value as a parameter. Times, `bigint` and `numeric` are strings in rows, but need not be here. */
type Operand<V> = V extends string ? (string extends V ? string | number | bigint | Date : V) : V;

interface Operators<V> {
  eq?: Operand<V> | null;
  /** A null differs from every value. */
  not?: Operand<V> | null;
  in?: readonly Operand<V>[];
  lt?: Operand<V>;
  lte?: Operand<V>;
  gt?: Operand<V>;
  gte?: Operand<V>;
  like?: V & string;
  ilike?: V & string;
}

/** All of its tests must hold. One that is `undefined` is left out. */
export type Where<T extends TableName = TableName> = {
  [K in Column<T>]?:
    Operand<Exclude<Row<T>[K], Record<string, unknown>>> | Operators<NonNullable<Row<T>[K]>>;
} & { OR?: readonly Where<T>[]; AND?: readonly Where<T>[]; NOT?: Where<T> };

type Trimmed<S> = S extends `${" " | "\n"}${infer Rest}` | `${infer Rest}${" " | "\n"}`
  ? Trimmed<Rest>
  : S;

/** The column that SQL starts with. Postgres reads a name without quotes in lower case. */
type NameIn<S> = S extends `"${infer Name}"${string}`
  ? Name
  : S extends `${infer Name} ${string}`
    ? Lowercase<Name>
    : Lowercase<S & string>;

type NamesIn<S> = S extends `${infer First},${infer Rest}`
  ? NamesIn<First> | NamesIn<Rest>
  : NameIn<Trimmed<S>>;

/** Nothing more is asked of `Given` if it is among `Known`, or not known until the program runs. */
type Among<Given, Known> = string extends Given | Known
  ? unknown
  : Lowercase<string> extends Given
    ? unknown
    : [Given] extends [Known]
      ? unknown
      : { noSuchColumn: Exclude<Given, Known> };

type Quoted<Name extends string> = `"${Name}"` | (Name extends Lowercase<Name> ? Name : never);
type Call<T extends TableName> =
  | "count(*)"
  | `${"count" | "sum" | "avg" | "min" | "max"}(${T extends keyof Tables ? Quoted<Column<T>> : string})`;

type HasTotals<G, A> = [G | keyof A] extends [never] ? false : true;
type Sortable<T extends TableName, G, A> = HasTotals<G, A> extends true ? G | keyof A : Column<T>;

/** A function is among the `Tables`, with its `args`. */
type Source<T extends TableName> =
  | { table: T; function?: never; args?: never }
  | ({ function: T; table?: never } & NoInfer<Arguments<T>>);

type Arguments<T> = T extends keyof Tables
  ? Tables[T] extends { args: infer Args }
    ? None extends Args
      ? { args?: Args }
      : { args: Args }
    : never
  : { args?: Unchecked };

export type Subset<
  T extends TableName = TableName,
  C extends Column<T> = Column<T>,
  I = None,
  G extends Column<T> = never,
  A = None,
  O extends string = string,
> = Source<T> & Clauses<T, C, I, G, A, O>;

interface Clauses<
  T extends TableName = TableName,
  C extends Column<T> = Column<T>,
  I = None,
  G extends Column<T> = never,
  A = None,
  O extends string = string,
> {
  /** A SQL condition, with `$1`, `$2` and so on for `params`, or an object such as `{ done: false }`. */
  where?: string | Where<NoInfer<T>>;
  params?: readonly unknown[];
  columns?: readonly C[] & WithLoaded<T, NoInfer<C>>;
  /** SQL, such as `"updated_at desc, title"`. */
  orderBy?: O & Among<NamesIn<NoInfer<O>>, NoInfer<Sortable<T, G, A>>>;
  limit?: number;
  offset?: number;
  groupBy?: readonly G[];
  /** Each is like `"count(*)"` or `"sum(points)"`. */
  aggregates?: A & NoInfer<{ [Name in keyof A]: Call<T> }>;
  /** Each row gets its related rows under these names. */
  include?: I & NoInfer<Includes<T, I>>;
}

/** What the client makes of any subset, or of an entry of `include`. */
export interface Included extends Omit<Clauses, "include" | "groupBy"> {
  table?: string;
  function?: string;
  args?: Unchecked;
  groupBy?: readonly string[];
  on?: Record<string, string>;
  through?: string | Included;
  include?: Record<string, Included | undefined>;
}

type Field<Q, Name extends string, Otherwise> = Name extends keyof Q
  ? NonNullable<Q[Name]>
  : Otherwise;
type Entry<T> = T extends keyof Tables ? Tables[T] : None;
type Items<List> = List extends readonly (infer Item)[] ? Item : never;
type TableOf<Q> = (Q extends string ? Q : Field<Q, "table", never>) & TableName;
type GroupsOf<Q> = Items<Field<Q, "groupBy", never>>;
type Exactly<Given, Allowed> = Allowed & { [Name in Exclude<keyof Given, keyof Allowed>]: never };

type Includes<Parent extends TableName, I> = { [Name in keyof I]: Child<Parent, I[Name]> };

type Child<Parent extends TableName, Q> = Q extends { through: infer Join }
  ? Exactly<
      Q,
      Omit<Related<TableOf<Join>, Q>, "offset" | "groupBy" | "aggregates"> & {
        /** The join table, alone or with the `on` that relates it to the parent. */
        through: Join extends string
          ? TableName
          : Exactly<Join, Omit<Related<Parent, Join>, "include">>;
      }
    >
  : Exactly<Q, Related<Parent, Q>>;

interface Related<Parent extends TableName, Q, T extends TableName = TableOf<Q>> {
  table: TableName;
  /** From a column of this table to one of the parent's. By default, their one foreign key. */
  on?: Exactly<Field<Q, "on", None>, { [Name in Column<T>]?: Column<Parent> }>;
  where?: string | Exactly<Exclude<Field<Q, "where", None>, string>, Where<T>>;
  params?: readonly unknown[];
  columns?: readonly Column<T>[] & WithLoaded<T, Items<Field<Q, "columns", never>>>;
  orderBy?: string &
    Among<
      NamesIn<Field<Q, "orderBy", string>>,
      Sortable<T, GroupsOf<Q>, Field<Q, "aggregates", None>>
    >;
  limit?: number;
  offset?: number;
  groupBy?: readonly Column<T>[];
  aggregates?: Record<string, Call<T>>;
  include?: Includes<T, Field<Q, "include", None>>;
}

type Flat<T> = { [Name in keyof T]: T[Name] } & {};

/** A sum or an average is a string, so that it loses no digit, unless its column is a float. */
type Total<T extends TableName, Sql> = Sql extends `count${string}`
  ? string
  : Sql extends `${"min" | "max"}(${infer Name})`
    ? Row<T>[NameIn<Name> & keyof Row<T>] | null
    : Sql extends `${string}(${infer Name})`
      ? (NameIn<Name> extends Field<Entry<T>, "floats", never> ? number : string) | null
      : never;

type Own<T extends TableName, C, G, A> =
  HasTotals<G, A> extends true
    ? Flat<Pick<Row<T>, G & keyof Row<T>> & { -readonly [Name in keyof A]: Total<T, A[Name]> }>
    : Selected<T, C>;

/** A row of a subset. */
export type Result<T extends TableName, C, I = None, G = never, A = None> = [keyof I] extends [
  never,
]
  ? Own<T, C, G, A>
  : T extends keyof Tables
    ? Flat<Omit<Own<T, C, G, A>, keyof I> & { -readonly [Name in keyof I]: Nested<T, I[Name]> }>
    : Unchecked;

type ResultOf<Q> = Result<
  TableOf<Q>,
  Items<Field<Q, "columns", Column<TableOf<Q>>[]>>,
  Field<Q, "include", None>,
  GroupsOf<Q>,
  Field<Q, "aggregates", None>
>;

type Nested<Parent extends TableName, Q> = Q extends { through: unknown } | { groupBy: unknown }
  ? readonly ResultOf<Q>[]
  : Q extends { aggregates: unknown }
    ? ResultOf<Q>
    : IsSingle<Parent, Q> extends true
      ? ResultOf<Q> | null
      : readonly ResultOf<Q>[];

/** `toOne` has the tables in which a foreign key finds at most one row, each with its columns there. */
type IsSingle<
  Parent extends TableName,
  Q,
  ToOne = Field<Entry<Parent>, "toOne", None>,
> = Q extends {
  on: infer On;
}
  ? [KeyColumn<TableOf<Q>>] extends [keyof On]
    ? true
    : [Field<ToOne, TableOf<Q> & string, unknown>] extends [keyof On]
      ? true
      : false
  : TableOf<Q> extends keyof ToOne
    ? true
    : false;
