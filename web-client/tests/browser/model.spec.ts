// Two users edit the same rows from several tabs, which go offline, reload and close at random.
// PGWAKE_TEST_SEED and PGWAKE_TEST_CASES explore further. The seed fixes each choice, though not the
// order of arrival.

import { expect, type Page } from "@playwright/test";
import { dice } from "../support/dice.ts";
import { SETTLED, status, test } from "./fixtures.ts";

const FIRST_SEED = Number(process.env.PGWAKE_TEST_SEED ?? 1);
const CASES = Number(process.env.PGWAKE_TEST_CASES ?? 1);
const STEPS = 160;
/** Every edit writes a text of its own, which a trigger notes when it is applied. */
const SCHEMA = `
  create table card (id serial primary key, title text check (title not like '%!'), body text, parent int references card);
  create table applied (edit text);
  create function note_edits() returns trigger language plpgsql security definer as $$ begin
    insert into applied select edit from (values (new.title, old.title), (new.body, old.body)) pair (edit, earlier)
    where edit is distinct from earlier and edit is not null;
    return new;
  end $$;
  insert into card (title) values ('first'), ('second'), ('third');
  create trigger note_edits after insert or update on card for each row execute function note_edits();
  select pgwake.enable('card', writable => true)`;

type Edit = { edit: string; kind: number; place: number; options: object };

function makeEdit({ edit, kind, place, options }: Edit) {
  const rows = subset.rows.toSorted((a, b) => a.id - b.id);
  const row = rows.at(place % 2 ? place % 3 : -1);
  void client.transact((tx) => {
    if (!row || kind === 0) tx.insert("card", { title: edit, parent: row?.id });
    else if (kind === 1) tx.update("card", row, { title: edit });
    else if (kind === 2) tx.update("card", row.id, { title: edit });
    else if (kind === 3) tx.update("card", row, { body: edit });
    else tx.update("card", row.id, ({ title }) => ({ body: title === edit ? "" : edit }));
  }, options);
}

const listedEdits = (page: Page) =>
  page.evaluate(() =>
    client.failures.map(({ changes: [change] }) => change!.post!.title ?? change!.post!.body),
  );

for (let seed = FIRST_SEED; seed < FIRST_SEED + CASES; seed++) {
  test(`every edit ends applied once or in the list of failures (seed ${seed})`, async ({
    backend,
    browser,
    tab,
  }) => {
    await backend.sql(SCHEMA);
    const { below, pick } = dice(seed);
    const users = [];
    for (const person of ["ann", "bob"]) {
      const settings = {
        person,
        table: "card",
        context: await browser.newContext(),
        wire: await backend.wire(),
      };
      users.push({
        ...settings,
        open: () => tab(settings),
        pages: [await tab(settings), await tab(settings)],
      });
    }

    const made: string[] = [];
    for (let step = 0; step < STEPS; step++) {
      const { pages, wire, open } = pick(users)!;
      const [place, roll] = [below(2), below(40)];
      const page = pages[place]!;
      if (roll < 26) {
        made.push(`edit ${step}${below(10) ? "" : "!"}`);
        const options = { retry: pick([0, 0, 2]), check: pick([undefined, "columns"]) };
        await page.evaluate(makeEdit, {
          edit: made.at(-1)!,
          kind: below(5),
          place: below(6),
          options,
        });
      } else if (roll < 28) await page.reload();
      else if (roll < 29) [, pages[place]] = await Promise.all([page.close(), open()]);
      else if (roll < 31) wire.holdFrom();
      else if (roll < 33) wire.down();
      else if (roll < 34) await page.evaluate(() => client.disconnect());
      else {
        wire.up();
        wire.release();
        await page.evaluate(() => client.connect());
      }
    }

    for (const { pages, wire, open } of users) {
      wire.up();
      wire.release();
      await pages[0]!.evaluate(() => client.connect());
      for (const page of pages) await expect(status(page)).toHaveText(SETTLED);
      // What counts is what a later visit finds.
      for (const page of pages.splice(0)) await page.close();
      pages.push(await open());
      await expect(status(pages[0]!)).toHaveText(SETTLED);
    }
    const pages = users.map(({ pages }) => pages[0]!);
    const ends = async () => {
      const listed = (await Promise.all(pages.map(listedEdits))).flat();
      return [...(await backend.column("table applied")), ...listed].sort();
    };
    await expect.poll(ends).toEqual(made.toSorted());
    const codes = await Promise.all(
      pages.map((page) => page.evaluate(() => client.failures.map((it) => it.code))),
    );
    expect(codes.flat()).toContain("conflict");
    expect(codes.flat()).not.toContain("lost");
    expect(codes.flat().length).toBeLessThan(made.length * 0.8);

    const truth = await backend.sql("select * from card order by id");
    for (const page of pages) {
      await expect
        .poll(() => page.evaluate(() => subset.rows.toSorted((a, b) => a.id - b.id)))
        .toEqual(truth);
    }
  });
}
