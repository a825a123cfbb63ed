// A socket.io server like SRI's broadcast. Usage: server.js VERSION PORT
// It prints each room that is joined, and sends an update to each room that it reads.
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { Server } from "socket.io";
import version2 from "socket.io-2";

const [version, port] = process.argv.slice(2);
const http = createServer();
const options = { pingInterval: 200, pingTimeout: 1500 };
const io = version === "2" ? version2(http, options) : new Server(http, options);

io.on("connection", (socket) =>
  socket.on("join", async (room) => {
    await socket.join(room);
    console.log(room);
  }),
);
createInterface(process.stdin).on("line", (room) =>
  io.to(room).emit("update", { permalink: `${room}/1`, type: "THING", operation: "UPDATE" }),
);
http.listen(Number(port), "127.0.0.1");
