import type { Engine } from "./engine.js";

/** The inside of each client, for the package's other entries. */
export const engines = new WeakMap<object, Engine>();
