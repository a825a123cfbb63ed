import { useRow } from "pgwake/react";
import type { ReactElement, ReactNode } from "react";
import { STATUS_NAMES, type Task } from "../model.js";

/** Those that mean something to a user, as a position does not. */
export const FIELDS = ["title", "notes", "status", "assignee"] as const;
export type Field = (typeof FIELDS)[number];

export const fieldsAmong = (columns: readonly string[]): Field[] =>
  FIELDS.filter((name) => columns.includes(name));

export function Fields({
  values,
  fields,
}: {
  values: Partial<Task>;
  fields: readonly Field[];
}): ReactElement {
  const assignee = useRow("person", values.assignee ?? null);
  const texts: Record<Field, ReactNode> = {
    title: values.title,
    notes: values.notes || <em>None</em>,
    status: values.status && STATUS_NAMES[values.status],
    assignee: assignee?.name ?? <em>Unassigned</em>,
  };
  return (
    <dl className="fields">
      {fields.map((name) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{texts[name]}</dd>
        </div>
      ))}
    </dl>
  );
}
