import { defineConfig } from "@playwright/test";
import { chromiumOptions } from "../tests/support/programs.ts";

export default defineConfig({
  workers: 1,
  repeatEach: Number(process.env.PGWAKE_BENCH_ROUNDS ?? 5),
  reporter: "line",
  outputDir: "../test-results",
  timeout: 600_000,
  expect: { timeout: 120_000 },
  use: { launchOptions: chromiumOptions() },
});
