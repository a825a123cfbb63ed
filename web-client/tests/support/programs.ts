// Where the programs under test are. `scripts/test` sets these variables.

import { execFileSync } from "node:child_process";
import { fileURLToPath } from "node:url";

const output = (command: string) => execFileSync("sh", ["-c", command]).toString().trim();

export const PACKAGE = fileURLToPath(new URL("../..", import.meta.url));
export const PGWAKE = process.env.PGWAKE_BIN ?? `${PACKAGE}../target/debug/pgwake`;
export const CONNECT = `${PGWAKE}-connect`;
export const MYSQL_BIN = process.env.MYSQL_BIN ?? output("dirname $(command -v mysqld || echo .)");
export const PG_BIN = process.env.PG_BIN ?? output("pg_config --bindir");

/** Without what would point pgwake at the developer's own database. */
export const ENVIRONMENT = Object.fromEntries(
  Object.entries(process.env).filter(([name]) => !/^(PG|DATABASE_URL)/.test(name)),
);

export const chromiumOptions = () => ({
  executablePath: process.env.CHROMIUM || output("command -v chromium || true") || undefined,
  args: ["--disable-quic", "--disable-background-networking", "--disable-component-update"],
});

/**
 * The channel has Playwright drive a stock Firefox, over WebDriver BiDi. Playwright is held at 1.64,
 * since later ones send `emulation.setMediaFeaturesOverride`, which Firefox ESR 153 lacks.
 */
export const firefoxOptions = (preferences = {}) => ({
  channel: "moz-firefox",
  executablePath:
    process.env.FIREFOX ||
    output("command -v firefox-esr || command -v firefox || true") ||
    undefined,
  firefoxUserPrefs: preferences,
});
