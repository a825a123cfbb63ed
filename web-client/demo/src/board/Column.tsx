import { useDroppable } from "@dnd-kit/core";
import { SortableContext, verticalListSortingStrategy } from "@dnd-kit/sortable";
import { useClient } from "pgwake/react";
import type { ReactElement } from "react";
import { type Status, STATUS_NAMES, type Task } from "../model.js";
import { addTask } from "../writes.js";
import { Card } from "./Card.js";
import type { Target } from "./dragging.js";
import { NewCard } from "./NewCard.js";
import type { Window } from "./windows.js";

interface Props extends Window {
  board: number;
  status: Status;
  onOpen: (task: Task) => void;
}

export function Column(props: Props): ReactElement {
  const { board, status, cards, count, hasMore, loadMore, onOpen } = props;
  const client = useClient();
  // In a long column, the end is out of sight.
  const add = (title: string): void =>
    addTask(client, { board, status, title }, cards, hasMore ? 0 : cards.length);

  return (
    <section className="column" data-status={status} aria-label={STATUS_NAMES[status]}>
      <h2>
        {STATUS_NAMES[status]} <span>{count.toLocaleString()}</span>
      </h2>
      {cards.length === 0 ? (
        <Gap status={status} />
      ) : (
        <SortableContext items={[...cards]} strategy={verticalListSortingStrategy}>
          <ul>
            {cards.map((task, index) => (
              <Card key={task.id} task={task} place={{ status, index }} onOpen={onOpen} />
            ))}
          </ul>
        </SortableContext>
      )}
      {hasMore && (
        <button className="button more" onClick={() => loadMore()}>
          Show more
        </button>
      )}
      <NewCard onAdd={add} />
    </section>
  );
}

/** Gives a dragged card somewhere to land in an empty column. */
function Gap({ status }: { status: Status }): ReactElement {
  const { setNodeRef } = useDroppable({ id: status, data: { status, index: 0 } satisfies Target });
  return (
    <p className="gap" ref={setNodeRef}>
      No cards
    </p>
  );
}
