import type { Row } from "pgwake";
import { useClient } from "pgwake/react";
import { type ReactElement, useState } from "react";
import { type Status, STATUS_NAMES, STATUSES, type Task } from "../model.js";
import { Dialog } from "../ui/Dialog.js";
import { deleteTask, editTask, storable } from "../writes.js";

interface Props {
  /** The card as it was when the editor opened. */
  seen: Task;
  people: readonly Row<"person">[];
  onClose: () => void;
}

export function Editor({ seen, people, onClose }: Props): ReactElement {
  const client = useClient();
  const [title, setTitle] = useState(seen.title);
  const [notes, setNotes] = useState(seen.notes);
  const [status, setStatus] = useState(seen.status);
  const [assignee, setAssignee] = useState(seen.assignee);

  const save = (): void => {
    // The client sends only the columns that differ from `seen`.
    const patch = { title: title.trim(), notes, status, assignee };
    const isChanged = Object.entries(patch).some(([name, it]) => it !== seen[name as keyof Task]);
    if (isChanged) editTask(client, seen, patch);
    onClose();
  };

  const remove = (): void => {
    deleteTask(client, seen);
    onClose();
  };

  return (
    <Dialog title="Edit card" onClose={onClose}>
      <form
        className="editor"
        onSubmit={(event) => {
          event.preventDefault();
          save();
        }}
      >
        <label>
          Title
          <input
            required
            pattern=".*\S.*"
            value={title}
            onChange={(event) => setTitle(storable(event.target.value))}
          />
        </label>
        <label>
          Notes
          <textarea
            rows={3}
            value={notes}
            onChange={(event) => setNotes(storable(event.target.value))}
          />
        </label>
        <label className="half">
          Status
          <select value={status} onChange={(event) => setStatus(event.target.value as Status)}>
            {STATUSES.map((it) => (
              <option key={it} value={it}>
                {STATUS_NAMES[it]}
              </option>
            ))}
          </select>
        </label>
        <label className="half">
          Assignee
          <select
            value={assignee ?? ""}
            onChange={(event) => setAssignee(event.target.value || null)}
          >
            <option value="">Unassigned</option>
            {people.map(({ id, name }) => (
              <option key={id} value={id}>
                {name}
              </option>
            ))}
          </select>
        </label>
        <div className="actions">
          <button type="button" className="button danger" onClick={remove}>
            Delete
          </button>
          <button type="button" className="button" onClick={onClose}>
            Cancel
          </button>
          <button className="button primary">Save</button>
        </div>
      </form>
    </Dialog>
  );
}
