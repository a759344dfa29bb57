// Runs one of these on the JSON of stdin, with the real `ai` package, and prints the result.
import { readFileSync } from "node:fs";
import * as ai from "ai";
import { MockLanguageModelV3 } from "ai/test";

const usage = {
  inputTokens: { total: 11, noCache: 6, cacheRead: 3, cacheWrite: 2 },
  outputTokens: { total: 7, text: 6, reasoning: 1 },
};

function modelOf(replies) {
  const doGenerate = async () => {
    const [content, unified = "stop", raw] = replies.shift() ?? [[]];
    const response = { id: `r${replies.length}`, headers: { cookie: "secret" }, body: "secret" };
    return { content, finishReason: { unified, raw }, usage, warnings: [], response, request: { body: "secret" } };
  };
  return new MockLanguageModelV3({ modelId: "m", doGenerate, supportedUrls: { "*/*": [/.*/] } });
}

const lookUp = { inputSchema: ai.jsonSchema({ type: "object" }) };

const jobs = {
  // generateText checks a prompt by the SDK's schemas, and that each call has its result.
  async refusals(contexts) {
    const found = [];
    for (const [name, context] of contexts) {
      await ai
        .generateText({ model: modelOf([]), ...context, allowSystemInMessages: false })
        .catch((error) => found.push([name, error.message, JSON.stringify(context).slice(-600)]));
    }
    return found;
  },
  converted: async (messages) => ai.convertToModelMessages(await ai.validateUIMessages({ messages })),
  async steps(runs) {
    const made = [];
    for (const { replies, executes } of runs) {
      const tools = { look_up: executes ? { ...lookUp, execute: () => ({ found: 1 }) } : lookUp };
      const options = { model: modelOf(replies), tools, prompt: "q", stopWhen: ai.stepCountIs(5) };
      const { steps, response } = await ai.generateText(options);
      made.push({ steps, messages: response.messages });
    }
    return made;
  },
};

console.log(JSON.stringify(await jobs[process.argv[2]](JSON.parse(readFileSync(0, "utf8")))));
