// The same agents on @a2a-js/sdk.
const { randomUUID } = require("node:crypto");
const express = require("express");
const { AgentCard, Artifact, Message, TaskStatus } = require("@a2a-js/sdk");
const { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } = require("@a2a-js/sdk/server");
const routers = require("@a2a-js/sdk/server/express");

const ENDINGS = { ask: "INPUT_REQUIRED", fail: "FAILED", reject: "REJECTED" };
const waiting = new Map();

const saying = (text) => ({ messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] });
const status = (state, text) =>
  TaskStatus.fromJSON({
    state: `TASK_STATE_${state}`,
    message: text && saying(text),
    timestamp: new Date().toISOString(),
  });

const obedient = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    const text = userMessage.parts[0].content.value;
    const update = (...how) =>
      bus.publish(AgentEvent.statusUpdate({ taskId, contextId, status: status(...how) }));
    const add = (parts, append) => {
      const artifact = Artifact.fromJSON({ artifactId: "a", parts });
      bus.publish(AgentEvent.artifactUpdate({ taskId, contextId, artifact, append }));
    };
    if (text === "message") {
      bus.publish(AgentEvent.message(Message.fromJSON(saying("bare"))));
      return;
    }
    const fresh = { id: taskId, contextId, status: status("SUBMITTED"), artifacts: [] };
    bus.publish(AgentEvent.task(task ?? { ...fresh, history: [userMessage] }));
    if (text === "slowly") await new Promise((resolve) => setTimeout(resolve, 200));
    update("WORKING");
    if (text in ENDINGS) {
      update(ENDINGS[text], `I ${text}`);
    } else if (text === "wait") {
      await new Promise((resolve) => waiting.set(taskId, () => resolve(update("CANCELED"))));
    } else if (text === "raise") {
      throw new Error("boom");
    } else if (text === "chunks") {
      add([{ text: "Hel" }], false);
      add([{ text: "lo" }], true);
      update("COMPLETED");
    } else {
      add(Message.toJSON(userMessage).parts, false);
      update("COMPLETED");
    }
  },
  async cancelTask(taskId) {
    waiting.get(taskId)?.();
  },
};

const app = express();
for (const [path, protocolBinding, streaming] of [
  ["/poll", "JSONRPC", false],
  ["/stream", "JSONRPC", true],
  ["/rest-poll", "HTTP+JSON", false],
  ["/rest-stream", "HTTP+JSON", true],
]) {
  const url = `http://localhost:1${path}/a2a`;
  const card = AgentCard.fromJSON({
    name: "obedient",
    supportedInterfaces: [{ url, protocolBinding, protocolVersion: "1.0" }],
    capabilities: { streaming },
  });
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), obedient);
  const serve = protocolBinding === "JSONRPC" ? routers.jsonRpcHandler : routers.restHandler;
  const userBuilder = routers.UserBuilder.noAuthentication;
  app.use(
    `${path}/.well-known/agent-card.json`,
    routers.agentCardHandler({ agentCardProvider: requestHandler }),
  );
  app.use(`${path}/a2a`, serve({ requestHandler, userBuilder }));
}
const server = app.listen(0, "127.0.0.1", () => console.log(server.address().port));
