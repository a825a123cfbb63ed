// What Linux knows of some processes, together with all their descendants.

import { readdirSync, readFileSync } from "node:fs";

function read(pid, file) {
  try {
    return readFileSync(`/proc/${pid}/${file}`, "utf8");
  } catch {
    // It has just ended.
    return "";
  }
}

/** The fields of `stat` from the state on. */
const stat = (pid) => read(pid, "stat").split(") ").at(-1).split(" ").map(Number);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function withDescendants(roots) {
  const all = readdirSync("/proc").map(Number).filter(Boolean);
  const parents = new Map(all.map((pid) => [pid, stat(pid)[1]]));
  const found = new Set(roots);
  for (const pid of found)
    for (const [child, parent] of parents) if (parent === pid) found.add(child);
  return [...found];
}

/** In user and kernel mode, with that of children that have ended. */
export const cpuMilliseconds = (roots) =>
  10 * sum(withDescendants(roots).flatMap((pid) => stat(pid).slice(11, 15)));

/** A page that they share counts once. */
export const megabytes = (roots) =>
  sum(
    withDescendants(roots).map((pid) => +/Pss: +(\d+)|$/.exec(read(pid, "smaps_rollup"))[1] || 0),
  ) * 0.001024;
