import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { promisify } from "node:util";
import { SECRET } from "./backend.ts";
import { CONNECT, ENVIRONMENT, MYSQL_BIN } from "./programs.ts";

const run = promisify(execFile);
const SETTINGS =
  "--no-defaults --user=root --skip-networking --mysqlx=OFF --innodb-use-native-aio=OFF --innodb-redo-log-capacity=32M";

/** Resolves with the first match in what the process logs. */
function logged(process: ReturnType<typeof spawn>, pattern: RegExp) {
  let log = "";
  return new Promise<string>((resolve, reject) => {
    process.on("exit", () => reject(new Error(log)));
    process.stderr!.on("data", (text) => {
      const found = pattern.exec((log += text));
      if (found) resolve(found[0]);
    });
  });
}

async function kill(process: ReturnType<typeof spawn> | undefined) {
  if (process?.kill("SIGKILL")) await once(process, "exit");
}

/** A throwaway MySQL on a socket in its own folder, with `pgwake-connect mysql-master` in front of it. */
export class MySqlMaster {
  url = "";
  readonly #home = mkdtempSync("/tmp/pgwake-mysql-");
  readonly #socket = `${this.#home}/socket`;
  #server: ReturnType<typeof spawn> | undefined;
  #master: ReturnType<typeof spawn> | undefined;

  async start(schema: string) {
    const flags = [
      ...SETTINGS.split(" "),
      `--datadir=${this.#home}/data`,
      `--socket=${this.#socket}`,
    ];
    await run(`${MYSQL_BIN}/mysqld`, [...flags, "--initialize-insecure"]);
    this.#server = spawn(`${MYSQL_BIN}/mysqld`, flags);
    await logged(this.#server, /ready for connections/);
    await this.sql(`create database shop; use shop; ${schema}`, "mysql");
  }

  /** Each start has a new port. */
  async serve(...tables: string[]) {
    await kill(this.#master);
    const DATABASE_URL = `mysql://root@localhost/shop?socket=${this.#socket}`;
    this.#master = spawn(CONNECT, ["mysql-master", "--listen", "127.0.0.1:0", ...tables], {
      env: { ...ENVIRONMENT, DATABASE_URL, PGWAKE_JWT_SECRET: SECRET },
    });
    this.url = await logged(this.#master, /ws:\S+\/sync/);
  }

  async sql(statements: string, database = "shop") {
    const flags = ["--no-defaults", "-uroot", `-S${this.#socket}`, "-Ne", statements, database];
    return (await run(`${MYSQL_BIN}/mysql`, flags)).stdout.trim();
  }

  async stop() {
    await kill(this.#master);
    await kill(this.#server);
    rmSync(this.#home, { recursive: true });
  }
}
