// agent.py's twin on the official JavaScript SDK: BINDING streaming|polling HTTP_PORT GRPC_PORT.

import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";
import * as a2a from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, restHandler } from "@a2a-js/sdk/server/express";
import { A2AService, grpcService } from "@a2a-js/sdk/server/grpc";
import grpc from "@grpc/grpc-js";
import express from "express";

const [binding, mode, httpPort, grpcPort] = process.argv.slice(2);
const ENDINGS = { ask: "INPUT_REQUIRED", auth: "AUTH_REQUIRED", fail: "FAILED", reject: "REJECTED" };
const contexts = new Map();
const canceled = new Set();

const reply = (text, ids) => ({ ...ids, messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] });

function setState(bus, ids, state, text) {
  const status = { state: `TASK_STATE_${state}`, message: text && reply(text, ids), timestamp: new Date().toISOString() };
  bus.publish(AgentEvent.statusUpdate(a2a.TaskStatusUpdateEvent.fromJSON({ ...ids, status })));
}

function addArtifact(bus, ids, artifact, append = false) {
  bus.publish(AgentEvent.artifactUpdate(a2a.TaskArtifactUpdateEvent.fromJSON({ ...ids, artifact, append })));
}

const agent = {
  async execute({ taskId, contextId, task, userMessage, context }, bus) {
    const ids = { taskId, contextId };
    const message = a2a.Message.toJSON(userMessage);
    const [, command, argument] = /^(\S*) ?(.*)/.exec(message.parts[0].text ?? "");
    if (command === "say") {
      return bus.publish(AgentEvent.message(a2a.Message.fromJSON(reply(argument, { contextId }))));
    }

    contexts.set(taskId, contextId);
    const fresh = { id: taskId, contextId, status: { state: "TASK_STATE_SUBMITTED" }, history: [message] };
    bus.publish(AgentEvent.task(task ?? a2a.Task.fromJSON(fresh)));
    if (!task) {
      const data = { ...ids, references: message.referenceTaskIds ?? [], headers: context.user.headers };
      addArtifact(bus, ids, { artifactId: "seen", parts: [{ data }] });
    }
    setState(bus, ids, "WORKING");

    if (command in ENDINGS) return setState(bus, ids, ENDINGS[command], `because of ${command}`);
    if (command === "count") {
      for (let number = 0; number < 3000; number++) {
        addArtifact(bus, ids, { artifactId: "out", parts: [{ text: `${number} ` }] }, number > 0);
        await setTimeout(20);
        if (canceled.has(taskId)) return;
        if (existsSync(argument)) break;
      }
    } else {
      addArtifact(bus, ids, { artifactId: "out", name: "echo", parts: message.parts });
    }
    setState(bus, ids, "COMPLETED");
  },

  async cancelTask(taskId, bus) {
    canceled.add(taskId);
    setState(bus, { taskId, contextId: contexts.get(taskId) }, "CANCELED");
  },
};

const url = {
  GRPC: `127.0.0.1:${grpcPort}`,
  JSONRPC: `http://127.0.0.1:${httpPort}/rpc`,
  "HTTP+JSON": `http://127.0.0.1:${httpPort}/rest`,
}[binding];
const card = a2a.AgentCard.fromJSON({
  name: "SDK agent",
  description: "Does as it is told",
  version: "1",
  supportedInterfaces: [{ url, protocolBinding: binding, protocolVersion: "1.0" }],
  capabilities: { streaming: mode === "streaming" },
  defaultInputModes: ["*/*"],
  defaultOutputModes: ["text/plain", "image/png"],
  skills: [{ id: "obey", name: "Obey", description: "Follows a command", tags: ["test"] }],
});
const store = new InMemoryTaskStore();
const requestHandler = new DefaultRequestHandler(card, store, agent);
// The SDK refuses a binding that its card lacks, and the tests read the store over REST.
const restCard = { ...card, supportedInterfaces: [{ protocolBinding: "HTTP+JSON", protocolVersion: "1.0" }] };
const inspector = new DefaultRequestHandler(restCard, store, agent);

async function userBuilder(call) {
  const all = call.headers ?? call.metadata.getMap();
  const headers = Object.fromEntries(["authorization", "x-api-key", "traceparent"].map((name) => [name, all[name] ?? ""]));
  return { isAuthenticated: false, userName: "", headers };
}

const grpcServer = new grpc.Server();
grpcServer.addService(A2AService, grpcService({ requestHandler, userBuilder }));
await promisify(grpcServer.bindAsync).call(grpcServer, `127.0.0.1:${grpcPort}`, grpc.ServerCredentials.createInsecure());

express()
  .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
  .use("/rpc", jsonRpcHandler({ requestHandler, userBuilder }))
  .use("/rest", restHandler({ requestHandler, userBuilder }))
  .use("/inspect", restHandler({ requestHandler: inspector, userBuilder }))
  .listen(Number(httpPort), "127.0.0.1");
