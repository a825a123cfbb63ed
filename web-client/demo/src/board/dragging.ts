// Where a dragged card is. Nothing here knows of pgwake.

import type { Active, Announcements, ClientRect, CollisionDetection, Over } from "@dnd-kit/core";
import { type Card, type Status, STATUS_NAMES } from "../model.js";

export interface Place {
  status: Status;
  index: number;
}

/** What a card, or the gap in an empty column, tells dnd-kit about itself. */
export interface Target extends Place {
  title?: string;
}

export const targetOf = ({ data }: Active | Over): Target => data.current as Target;

/** A column's cards, with the dragged one where it hovers. Others' changes still show. */
export function cardsIn(cards: readonly Card[], dragged?: Card, index?: number): Card[] {
  const others = cards.filter((card) => card !== dragged);
  if (dragged && index !== undefined) others.splice(index, 0, dragged);
  return others;
}

export const middleOf = ({ top, height }: ClientRect): number => top + height / 2;

/** A column is as high as the highest, so that a card can be dropped below a short one. */
function isOverTheColumns({ x, y }: { x: number; y: number }): boolean {
  const boxes = [...document.querySelectorAll(".column")].map((it) => it.getBoundingClientRect());
  const isBetweenTheSides = boxes[0]!.left <= x && x <= boxes.at(-1)!.right;
  return isBetweenTheSides && boxes.some(({ top, bottom }) => top <= y && y <= bottom);
}

/** The nearest column, and then the nearest card in it. The keyboard has no pointer. */
export const nearestTarget: CollisionDetection = ({
  collisionRect,
  droppableRects,
  pointerCoordinates,
}) =>
  [...(pointerCoordinates && !isOverTheColumns(pointerCoordinates) ? [] : droppableRects)]
    .map(([id, rect]) => ({
      id,
      across: Math.round(Math.abs(rect.left - collisionRect.left)),
      down: Math.abs(middleOf(rect) - middleOf(collisionRect)),
    }))
    .sort((a, b) => a.across - b.across || a.down - b.down)
    .map(({ id }) => ({ id }));

function describe(over: Over): string {
  const { status, index } = targetOf(over);
  return `${STATUS_NAMES[status]}, place ${index + 1}`;
}

/** For screen readers, which would otherwise hear keys. */
export const announcements: Announcements = {
  onDragStart: ({ active }) => `Picked up ${targetOf(active).title}.`,
  onDragOver: ({ over }) => (over ? `${describe(over)}.` : "Outside the columns."),
  onDragEnd: ({ over }) => (over ? `Dropped in ${describe(over)}.` : "Put back."),
  onDragCancel: () => "Put back.",
};
