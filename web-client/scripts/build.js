// Builds dist/: the source as plain modules, with declarations and source maps. Apps minify it themselves.

import { execFileSync } from "node:child_process";
import { copyFile, rm } from "node:fs/promises";
import { fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));
await rm("dist", { recursive: true, force: true });
execFileSync("npx", ["tsc", "-p", "tsconfig.build.json"], { stdio: "inherit" });
for (const name of ["LICENSE-MIT", "LICENSE-APACHE"]) await copyFile(`../${name}`, `dist/${name}`);
