import { DndContext, DragOverlay, useSensor, useSensors } from "@dnd-kit/core";
import { KeyboardSensor, MouseSensor, TouchSensor } from "@dnd-kit/core";
import type { DragEndEvent, DragOverEvent, DragStartEvent } from "@dnd-kit/core";
import { sortableKeyboardCoordinates } from "@dnd-kit/sortable";
import { useClient } from "pgwake/react";
import { type ReactElement, useState } from "react";
import { STATUSES, type Task } from "../model.js";
import { Placeholder } from "../Placeholder.js";
import { moveTask } from "../writes.js";
import { LiftedCard } from "./Card.js";
import { Column } from "./Column.js";
import { announcements, cardsIn, middleOf, nearestTarget, targetOf } from "./dragging.js";
import type { Place } from "./dragging.js";
import { useColumns } from "./windows.js";

interface Props {
  board: number;
  onOpen: (task: Task) => void;
}

// The thresholds leave clicks and scrolling alone.
const MOUSE = { activationConstraint: { distance: 5 } };
const TOUCH = { activationConstraint: { delay: 200, tolerance: 8 } };
const KEYBOARD = { coordinateGetter: sortableKeyboardCoordinates };

export function Columns({ board, onOpen }: Props): ReactElement {
  const client = useClient();
  const { windows, error } = useColumns(board);
  const sensors = useSensors(
    useSensor(MouseSensor, MOUSE),
    useSensor(TouchSensor, TOUCH),
    useSensor(KeyboardSensor, KEYBOARD),
  );
  // Nothing is written until the drop.
  const [drag, setDrag] = useState<Place & { id: unknown }>();
  if (!windows) return <Placeholder error={error} isLoaded={false} />;
  const dragged = STATUSES.flatMap((it) => windows[it].cards).find(({ id }) => id === drag?.id);

  const start = ({ active }: DragStartEvent): void => {
    const { status, index } = targetOf(active);
    setDrag({ id: active.id, status, index });
  };

  // Within a column, dnd-kit makes room by itself.
  const hover = ({ active, over }: DragOverEvent): void => {
    if (!over || targetOf(over).status === drag?.status) return;
    const { status, index } = targetOf(over);
    const isBelow = (active.rect.current.translated?.top ?? 0) > middleOf(over.rect);
    setDrag({ id: active.id, status, index: isBelow ? index + 1 : index });
  };

  const drop = ({ over }: DragEndEvent): void => {
    setDrag(undefined);
    if (!over || !dragged) return;
    const { status, index } = targetOf(over);
    const { cards, hasMore } = windows[status];
    if (cards[index] === dragged) return;
    const others = cardsIn(cards, dragged);
    // Below the last that is loaded, it could land among those that are not.
    moveTask(client, dragged.id, status, others, Math.min(index, others.length - +hasMore));
  };

  return (
    <DndContext
      sensors={sensors}
      collisionDetection={nearestTarget}
      accessibility={{ announcements }}
      onDragStart={start}
      onDragOver={hover}
      onDragEnd={drop}
      onDragCancel={() => setDrag(undefined)}
    >
      <div className="columns" data-dragging={!!dragged}>
        {STATUSES.map((status) => (
          <Column
            key={status}
            board={board}
            status={status}
            {...windows[status]}
            cards={cardsIn(
              windows[status].cards,
              dragged,
              drag?.status === status ? drag.index : undefined,
            )}
            onOpen={onOpen}
          />
        ))}
      </div>
      <DragOverlay>{dragged && <LiftedCard task={dragged} />}</DragOverlay>
    </DndContext>
  );
}
