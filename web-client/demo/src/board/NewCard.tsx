import { type ReactElement, useState } from "react";
import { Icon } from "../ui/Icon.js";
import { storable } from "../writes.js";

/** A field that stays ready after Enter, for the next card. */
export function NewCard({ onAdd }: { onAdd: (title: string) => void }): ReactElement {
  const [title, setTitle] = useState("");
  return (
    <form
      className="new-card"
      onSubmit={(event) => {
        event.preventDefault();
        if (title.trim()) onAdd(title.trim());
        setTitle("");
      }}
    >
      <Icon name="plus" />
      <input
        aria-label="Add a card"
        placeholder="Add a card"
        enterKeyHint="done"
        value={title}
        onChange={(event) => setTitle(storable(event.target.value))}
        onKeyDown={(event) => event.key === "Escape" && setTitle("")}
      />
      {title.trim() && <button className="button primary">Add</button>}
    </form>
  );
}
