// Uses Routebook with nothing but NATS. Run `npm install`, and then:
//
//   node client.js ask "Why is the VPN slow?" [ID]   publish a task and wait for its Result
//   node client.js result ID                         fetch a Result, however late
//   node client.js follow NAME                       print every Result; NAME keeps the place

import { createHash, randomUUID } from "node:crypto";
import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { Objm } from "@nats-io/obj";
import { connect } from "@nats-io/transport-node";

const namespace = process.env.ROUTEBOOK_NAMESPACE ?? "routebook";
const resultStream = `${namespace.toUpperCase()}_RESULTS`;
const nats = await connect({ servers: process.env.NATS_URL ?? "nats://127.0.0.1:4222" });
const js = jetstream(nats);
const manager = await jetstreamManager(nats, { checkAPI: false });

// An id with dots, spaces or other such characters is hashed to fit in a subject.
const keyOf = (id) =>
  /^[A-Za-z0-9_-]+$/.test(id) ? id : `=${createHash("sha256").update(id).digest("hex")}`;

// A large Result is in the object store, and its message says where.
async function whole(result) {
  if (!result.body_ref) return result;
  const bucket = await new Objm(nats).open(result.body_ref.bucket);
  return JSON.parse(Buffer.from(await bucket.getBlob(result.body_ref.name)));
}

async function fetchResult(id) {
  const subject = `${namespace}.results.${keyOf(id)}`;
  const message = await manager.streams.getMessage(resultStream, { last_by_subj: subject });
  return message && whole(message.json());
}

async function ask(text, id = randomUUID()) {
  // The server repeats a Result on `stored` once it is in the stream. That is only a prompt to
  // look: it is missed during a reconnect, so look every few seconds as well.
  let wake = () => {};
  let heard = false;
  const stored = nats.subscribe(`${namespace}.stored.${keyOf(id)}`, {
    callback: () => {
      heard = true;
      wake();
    },
  });
  try {
    // With an id, publishing again after a time-out is safe: the task runs once.
    await js.publish(`${namespace}.tasks`, JSON.stringify({ id, text }));
    for (;;) {
      heard = false;
      const result = await fetchResult(id);
      if (result) return result;
      if (heard) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, 5000).unref();
      });
    }
  } finally {
    stored.unsubscribe();
  }
}

async function follow(name) {
  await manager.consumers.add(resultStream, { durable_name: name, ack_policy: AckPolicy.Explicit });
  const consumer = await js.consumers.get(resultStream, name);
  const messages = await consumer.consume({ max_messages: 10 });
  process.once("SIGINT", () => messages.stop());
  for await (const message of messages) {
    const result = await whole(message.json());
    if (result.status !== "erased") console.log(JSON.stringify(result));
    message.ack(); // last, so that a crash repeats a Result instead of losing it
  }
}

const [command, first, second] = process.argv.slice(2);
if (command === "ask" && first) console.log(JSON.stringify(await ask(first, second)));
else if (command === "result" && first) console.log(JSON.stringify(await fetchResult(first)));
else if (command === "follow" && first) await follow(first);
else {
  console.error("usage: node client.js ask TEXT [ID] | result ID | follow NAME");
  process.exitCode = 2;
}
await nats.drain();
