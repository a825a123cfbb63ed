import type { Failure } from "pgwake";
import { resolve } from "pgwake/conflicts";
import { useClient, useConflicts, useFailures } from "pgwake/react";
import { type ReactElement, useEffect } from "react";
import type { Board } from "../model.js";
import { ConflictDialog } from "./ConflictDialog.js";
import { fieldsAmong } from "./Fields.js";
import { Notice } from "./Notice.js";

interface Props {
  boards: readonly Board[];
}

/** Shows each write that was not accepted. The client keeps them, through reloads, until they are settled. */
export function Failures(props: Props): ReactElement {
  const failures = useFailures();
  const conflicts = failures.filter(({ code }) => code === "conflict");
  // Those that were built on a conflict go with it.
  const goesWith = (conflict: Failure) => (it: Failure) =>
    it.status === "rejected" && it.cause === conflict.id;
  const others = failures.filter(
    (it) => !conflicts.some((conflict) => it === conflict || goesWith(conflict)(it)),
  );
  const [first] = conflicts;
  return (
    <div className="notices">
      {first && (
        <Conflicted
          key={first.id}
          failure={first}
          dependents={failures.filter(goesWith(first))}
          {...props}
        />
      )}
      {others.map((failure) => (
        <Notice key={failure.id} failure={failure} />
      ))}
    </div>
  );
}

function Conflicted(
  props: Props & { failure: Failure; dependents: Failure[] },
): ReactElement[] | ReactElement {
  const { failure, dependents, boards } = props;
  const client = useClient();
  const conflicts = useConflicts(failure);
  // Of two moves, the last wins with no question.
  const dispute = conflicts.find(
    ({ table, columns }) => table === "task" && fieldsAmong(columns).length,
  );
  const isHidden = conflicts.some(({ mine, theirs }) => mine && !theirs);
  // Both did the same, or changed different things.
  const isUndisputed = conflicts.length > 0 && !dispute && !isHidden;
  useEffect(() => {
    if (isUndisputed) void resolve(client, failure);
  }, [client, failure, isUndisputed]);

  // A card is only ever put back on its own board.
  const board = boards.find(({ id }) => id === (dispute?.theirs ?? dispute?.mine)?.board);
  if (dispute && board)
    return <ConflictDialog failure={failure} conflict={dispute} board={board} />;
  return isUndisputed
    ? []
    : [failure, ...dependents].map((it) => <Notice key={it.id} failure={it} />);
}
