import { useDroppable } from "@dnd-kit/core";
import { SortableContext, verticalListSortingStrategy } from "@dnd-kit/sortable";
import { useClient } from "pgwake/react";
import type { ReactElement } from "react";
import { type Status, STATUS_NAMES, type Task } from "../model.js";
import { addTask } from "../writes.js";
import { Card } from "./Card.js";
import type { Target } from "./dragging.js";
import { NewCard } from "./NewCard.js";

interface Props {
  board: number;
  status: Status;
  cards: Task[];
  onOpen: (task: Task) => void;
}

export function Column({ board, status, cards, onOpen }: Props): ReactElement {
  const client = useClient();

  return (
    <section className="column" data-status={status} aria-label={STATUS_NAMES[status]}>
      <h2>
        {STATUS_NAMES[status]} <span>{cards.length}</span>
      </h2>
      {cards.length === 0 ? (
        <Gap status={status} />
      ) : (
        <SortableContext items={cards} strategy={verticalListSortingStrategy}>
          <ul>
            {cards.map((task, index) => (
              <Card key={task.id} task={task} place={{ status, index }} onOpen={onOpen} />
            ))}
          </ul>
        </SortableContext>
      )}
      <NewCard onAdd={(title) => addTask(client, { board, status, title }, cards)} />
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
