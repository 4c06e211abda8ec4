#!/usr/bin/env node
// A worker written from proto/worker.proto alone. It shouts each message back, a word at a time.
//
//     npm install @grpc/grpc-js @grpc/proto-loader
//     a2ad proto schema
//     a2ad serve --worker 'node examples/worker.mjs schema'

import { setTimeout as sleep } from "node:timers/promises";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

/**
 * The parts of the server's messages that this worker reads.
 * @typedef {{id: string, message: {parts: {text?: string}[]}, checkpoint: string}} Turn
 * @typedef {{welcome: {leaseMillis: string} | null, ping: string, turns: Turn[], stops: {turn: string}[]}} FromServer
 * @typedef {grpc.ClientDuplexStream<object, FromServer>} Stream
 */

const { A2AD_URL = "http://127.0.0.1:50051", A2AD_KEY, A2AD_AGENT } = process.env;
const FATAL = ["UNAUTHENTICATED", "PERMISSION_DENIED", "INVALID_ARGUMENT", "UNIMPLEMENTED"];

const schema = loadSync("worker.proto", { includeDirs: [process.argv[2]], longs: String, defaults: true });
const { WorkerService } = /** @type {any} */ (grpc.loadPackageDefinition(schema)).a2ad.worker.v1;
const credentials = A2AD_URL.startsWith("https:") ? grpc.credentials.createSsl() : grpc.credentials.createInsecure();
const client = new WorkerService(A2AD_URL.replace(/^https?:\/\/|\/$/g, ""), credentials, {
  "grpc.max_receive_message_length": -1,
});
const headers = new grpc.Metadata();
if (A2AD_KEY) headers.set("authorization", `Bearer ${A2AD_KEY}`);

/**
 * Runs one turn, and yields its reports.
 * @param {Turn} turn
 */
async function* shout({ message, checkpoint }) {
  const text = message.parts.flatMap((part) => part.text ?? []).join(" ");
  const words = text.toUpperCase().split(/(?<= )/);
  // A checkpoint commits with its chunk, so a rerun after a crash neither skips nor repeats one.
  for (let index = Number(checkpoint); index < words.length; index++) {
    await sleep(50); // This stands for a model at work.
    const artifact = { artifactId: "answer", parts: [{ text: words[index] }] };
    const artifactUpdate = { artifact, append: true, lastChunk: index === words.length - 1 };
    yield { event: { artifactUpdate }, checkpoint: JSON.stringify(index + 1) };
  }
  yield { finished: true };
}

/**
 * Runs the turns of one connection, until it ends.
 * @param {Stream} stream
 * @returns {Promise<grpc.StatusObject>}
 */
function work(stream) {
  /** @type {Set<string>} */
  const running = new Set();
  /** @type {NodeJS.Timeout | undefined} */
  let lease;

  /** @param {Turn} turn */
  async function run(turn) {
    running.add(turn.id);
    try {
      for await (const report of shout(turn)) {
        if (!running.has(turn.id)) return console.error(`Turn ${turn.id} was stopped.`);
        stream.write({ reports: [{ turn: turn.id, ...report }] });
      }
    } catch (error) {
      stream.write({ reports: [{ turn: turn.id, error: String(error) }] });
    }
    running.delete(turn.id);
  }

  stream.write({ hello: { agent: A2AD_AGENT, slots: 100, name: `node-${process.pid}` } });
  stream.on("data", (/** @type {FromServer} */ { welcome, ping, turns, stops }) => {
    if (welcome) lease = setTimeout(() => stream.cancel(), Number(welcome.leaseMillis));
    lease?.refresh();
    if (ping !== "0") stream.write({ pong: ping });
    turns.forEach(run);
    for (const stop of stops) running.delete(stop.turn);
  });
  stream.on("error", () => {}); // The status says the same.
  return new Promise((resolve) =>
    stream.on("status", (status) => {
      clearTimeout(lease);
      running.clear();
      resolve(status);
    }),
  );
}

/** @type {Stream} */
let stream;
let draining = false;
let wasWelcomed = false;
process.on("SIGTERM", () => {
  draining = true;
  stream.write({ draining });
});

while (!draining) {
  stream = client.work(headers);
  stream.once("data", () => (wasWelcomed = true));
  const { code, details } = await work(stream);
  if (code !== grpc.status.OK) console.error(`${grpc.status[code]}: ${details}`);
  // A proxy answers in the server's place while that is down, which is no refusal.
  const isFromProxy = code === grpc.status.UNIMPLEMENTED || details.startsWith("Received HTTP status code");
  if (FATAL.includes(grpc.status[code]) && !(wasWelcomed && isFromProxy)) process.exit(1);
  if (!draining) await sleep(1000);
}
