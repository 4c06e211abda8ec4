#!/usr/bin/env node
// An agent with no SDK: it orders a card in a step, asks for a name, then streams a greeting.
//
//     a2ad serve --exec-json 'node examples/agent.mjs'

import { Socket } from "node:net";
import { createInterface } from "node:readline";
import { json } from "node:stream/consumers";

/**
 * The part of a2ad's input line that this agent reads.
 * @typedef {object} Turn
 * @property {{parts: {text?: string}[]}} message
 * @property {{greeting: string, sent: number} | null} [checkpoint]
 */

/** @param {object} line */
const emit = (line) => console.log(JSON.stringify(line));

/**
 * Runs `work` and stores its outcome, so that a rerun gets that without the call. Steps run one at a time.
 * @template T
 * @param {{name: string, input?: unknown, attempts?: number}} options
 * @param {(idempotencyKey: string) => Promise<T>} work
 * @returns {Promise<T>}
 */
async function step(options, work) {
  let reply = await ask({ step: options });
  let outcome = reply;
  while (reply.run) {
    outcome = await work(reply.run.idempotencyKey).then(
      (output) => ({ output: output ?? null }),
      (error) => ({ error: String(error) }),
    );
    reply = await ask({ stepResult: outcome });
  }
  if ("error" in outcome) throw new Error(outcome.error);
  return outcome.output;
}

/** @type {Socket | undefined} */
let channel;
/** @type {AsyncIterator<string> | undefined} */
let replies;

/**
 * Prints a line, and reads its reply from file descriptor 3.
 * @param {object} line
 */
async function ask(line) {
  channel ??= new Socket({ fd: 3, writable: false });
  replies ??= createInterface({ input: channel })[Symbol.asyncIterator]();
  emit(line);
  // The channel keeps the program from exiting only while a reply is due.
  channel.ref();
  const { value } = await replies.next();
  channel.unref();
  return JSON.parse(value);
}

const { message, checkpoint } = /** @type {Turn} */ (await json(process.stdin));
const text = message.parts.flatMap((part) => part.text ?? []).join(" ");

if (text === "ping") {
  // A message on the first line is a direct reply, so no task is made.
  emit({ message: { parts: [{ text: "pong" }] } });
} else if (!checkpoint) {
  // This stands for a call to a shop, which uses the key to take each order only once.
  const order = await step({ name: "order-card", input: { text }, attempts: 3 }, async (key) => `card-${key}`);
  const question = { parts: [{ text: "Who is it for?" }] };
  emit({
    statusUpdate: { status: { state: "TASK_STATE_INPUT_REQUIRED", message: question }, metadata: { order } },
    checkpoint: { greeting: text, sent: 0 },
  });
} else {
  // A checkpoint commits with its chunk, so a rerun after a crash neither skips nor repeats one.
  const chunks = [checkpoint.greeting, ", ", text, "!"];
  for (let index = checkpoint.sent; index < chunks.length; index++) {
    const artifact = { artifactId: "greeting", parts: [{ text: chunks[index] }] };
    emit({
      artifactUpdate: { artifact, append: true, lastChunk: index === chunks.length - 1 },
      checkpoint: { ...checkpoint, sent: index + 1 },
    });
  }
}
