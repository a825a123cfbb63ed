import type { MouseEvent } from "react";

/** For a button that is another one once it is clicked, which a double click would hit unseen. */
export const onFirstClick =
  (action: () => void) =>
  ({ detail }: MouseEvent): void => {
    if (detail <= 1) action();
  };
