import type { Row } from "pgwake";
import { useClient } from "pgwake/react";
import { type ReactElement, useState } from "react";
import type { Board, User } from "../model.js";
import { Avatar } from "../ui/Avatar.js";
import { onFirstClick } from "../ui/clicks.js";
import { Dialog } from "../ui/Dialog.js";
import { invite, removeMember } from "../writes.js";

interface Props {
  user: User;
  board: Board;
  people: readonly Row<"person">[];
  memberships: readonly Row<"membership">[];
}

export function Members(props: Props): ReactElement {
  const [isOpen, setOpen] = useState(false);
  const members = props.memberships.map(({ person }) => person).sort();
  return (
    <>
      <button className="button members-button" onClick={() => setOpen(true)}>
        <span className="faces wide-only">
          {members.map((person) => (
            <Avatar key={person} person={person} />
          ))}
        </span>
        Members
      </button>
      {isOpen && <MembersDialog {...props} onClose={() => setOpen(false)} />}
    </>
  );
}

function MembersDialog(props: Props & { onClose: () => void }): ReactElement {
  const { user, board, people, memberships, onClose } = props;
  const client = useClient();
  return (
    <Dialog title={`Members of ${board.name}`} onClose={onClose}>
      <p>
        Row-level security shows this board only to its members. Invite or remove someone, and it
        appears or vanishes for them at once.
      </p>
      <ul className="members">
        {people.map(({ id, name }) => {
          const membership = memberships.find(({ person }) => person === id);
          const action = membership ? "Remove" : "Invite";
          return (
            <li key={id}>
              <Avatar person={id} />
              <strong>{name}</strong>
              <span>{id === user ? "You" : membership ? "Member" : "Not a member"}</span>
              {id !== user && (
                <button
                  className="button"
                  aria-label={`${action} ${name}`}
                  onClick={onFirstClick(() =>
                    membership ? removeMember(client, membership) : invite(client, board.id, id),
                  )}
                >
                  {action}
                </button>
              )}
            </li>
          );
        })}
      </ul>
      <div className="actions">
        <button className="button primary" onClick={onClose}>
          Done
        </button>
      </div>
    </Dialog>
  );
}
