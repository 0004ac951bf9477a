// Drives an A2A gateway with @a2a-js/sdk, and prints what it saw.
const { randomUUID } = require("node:crypto");
const { Message, Task } = require("@a2a-js/sdk");
const { ClientFactory } = require("@a2a-js/sdk/client");

const say = (text, taskId) =>
  Message.fromJSON({ messageId: randomUUID(), role: "ROLE_USER", parts: [{ text }], taskId });

async function main(url) {
  const client = await new ClientFactory().createFromUrl(url);
  const asked = await client.sendMessage({ message: say("Refund my invoice, ask") });
  const kinds = [];
  for await (const event of client.sendMessageStream({ message: say("number 12", asked.id) })) {
    kinds.push(event.payload.$case);
  }
  const done = Task.toJSON(await client.getTask({ id: asked.id }));
  const slow = await client.sendMessage({
    message: say("Refund my invoice, slowly"),
    configuration: { returnImmediately: true },
  });
  const canceled = Task.toJSON(await client.cancelTask({ id: slow.id }));
  const states = [Task.toJSON(asked), done, canceled].map((task) => task.status.state);
  console.log(JSON.stringify({ states, first: kinds[0], answer: done.artifacts[0].parts[0].text }));
}

main(process.argv[2]);
