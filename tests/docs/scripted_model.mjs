// Loaded before docs/example/agent.mjs: every model's name now means one that streams the replies in REPLIES.
import { APICallError } from "ai";
import { MockLanguageModelV3 } from "ai/test";

const replies = JSON.parse(process.env.REPLIES);
const usage = { inputTokens: { total: 11 }, outputTokens: { total: 7 } };

async function doStream({ prompt, abortSignal }) {
  console.log(`prompt ${JSON.stringify(prompt)}`);
  const { status, text, calls = [], finish = calls.length ? "tool-calls" : "stop", hangs } = replies.shift();
  if (status) throw new APICallError({ message: "no", url: "", requestBodyValues: {}, statusCode: status });
  const start = (stream) => {
    if (text) {
      stream.enqueue({ type: "text-start", id: "t" });
      stream.enqueue({ type: "text-delta", id: "t", delta: text });
    }
    if (hangs) return abortSignal.addEventListener("abort", () => stream.error(abortSignal.reason));
    if (text) stream.enqueue({ type: "text-end", id: "t" });
    for (const [toolName, input] of calls) {
      stream.enqueue({ type: "tool-call", toolCallId: crypto.randomUUID(), toolName, input });
    }
    stream.enqueue({ type: "finish", finishReason: { unified: finish, raw: finish }, usage });
    stream.close();
  };
  return { stream: new ReadableStream({ start }) };
}

globalThis.AI_SDK_DEFAULT_PROVIDER = { languageModel: (modelId) => new MockLanguageModelV3({ modelId, doStream }) };
