// Names for the rows of sql/demo.sql. Their types come from tables.ts, which `pgwake types` writes.

import type { Row } from "pgwake";

export type Board = Row<"board">;
export type Task = Row<"task">;
export type Card = Task & { person: Row<"person"> | null };
export type Status = Task["status"];

export const STATUSES: readonly Status[] = ["todo", "doing", "done"];
export const STATUS_NAMES: Record<Status, string> = { todo: "To do", doing: "Doing", done: "Done" };

/** Those whom `pgwake dev` signs tokens for. */
export const USERS = ["ann", "bob", "cam"] as const;
export type User = (typeof USERS)[number];
export const USER_NAMES: Record<User, string> = { ann: "Ann", bob: "Bob", cam: "Cam" };

export const anotherUser = (user: User): User => (user === "ann" ? "bob" : "ann");
