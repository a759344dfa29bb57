// A page without a browser. Each line of input is the JSON of a function's body, and is answered with a line of JSON.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const chatOf = (sdk) => class extends sdk.AbstractChat {
  constructor({ messages, ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
      snapshot: structuredClone,
    };
    super({ ...options, state });
  }

  setMessages(messages) {
    this.messages = messages;
  }
};

async function until(condition) {
  for (const deadline = Date.now() + 30_000; !condition(); await sleep(5)) {
    if (Date.now() > deadline) throw new Error(`never: ${condition}`);
  }
}

const realFetch = fetch;
globalThis.fetch = (url, request) => realFetch(new URL(url, globalThis.service), request);
const client = await import(process.argv[2]);
Object.assign(globalThis, client, { Chat: client.AbstractChat && chatOf(client), chatOf, until });
for await (const line of createInterface({ input: process.stdin })) {
  let answer;
  try {
    answer = { value: (await eval(`(async () => { ${JSON.parse(line)} })`)()) ?? null };
  } catch (error) {
    answer = { error: `${error.stack} ${JSON.stringify((globalThis.chat ?? globalThis.agent)?.messages)}` };
  }
  console.log(JSON.stringify(answer));
}
