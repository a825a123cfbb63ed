import type { ReactElement, ReactNode } from "react";
import type { Task } from "../model.js";
import { type Field, Fields } from "./Fields.js";

interface Props {
  heading: string;
  /** Null if this side has no card. */
  values: Partial<Task> | null;
  fields: readonly Field[];
  /** The button that chooses this side. */
  children: ReactNode;
}

export function Version({ heading, values, fields, children }: Props): ReactElement {
  return (
    <section className="version" aria-label={heading}>
      <h3>{heading}</h3>
      {values ? (
        <Fields values={values} fields={fields} />
      ) : (
        <p>
          <em>No card</em>
        </p>
      )}
      {children}
    </section>
  );
}
