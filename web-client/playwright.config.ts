import { defineConfig } from "@playwright/test";
import { chromiumOptions, firefoxOptions } from "./tests/support/programs.ts";

export default defineConfig({
  testDir: "tests/browser",
  fullyParallel: true,
  workers: 3,
  forbidOnly: !!process.env.CI,
  reporter: "list",
  timeout: 120_000,
  expect: { timeout: 40_000 },
  projects: [
    { name: "chromium", use: { launchOptions: chromiumOptions() }, grepInvert: /@firefox/ },
    {
      name: "firefox",
      use: { browserName: "firefox", channel: "moz-firefox", launchOptions: firefoxOptions() },
      grepInvert: /@chromium/,
    },
  ],
});
