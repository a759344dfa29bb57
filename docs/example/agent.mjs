// An agent's worker on `pg` and `ai` alone: node agent.mjs. The PG* variables name the server.
// It answers what turnlog.submit queues. Start as many as you like, and kill any of them at any time.
import { setTimeout as sleep } from "node:timers/promises";
import { jsonSchema, streamText } from "ai";
import pg from "pg";

const model = "anthropic/claude-sonnet-5-6"; // or a model of any provider's package
const leaseSeconds = Number(process.env.LEASE_SECONDS ?? 60);

// None has `execute`, so the SDK leaves each call to be stored before it is run.
const inputSchema = jsonSchema({ type: "object", properties: { order: { type: "integer" } }, required: ["order"] });
const tools = {
  look_up: { description: "Says where an order is.", inputSchema, run: async ({ order }) => ({ order, state: "lost" }) },
  refund: { description: "Refunds an order.", inputSchema, ask: true, run: async ({ order }) => refund(order) },
};

function refund(order) {
  console.log(`refunding order ${order}`);
  return `Refunded order ${order}.`;
}

const db = new pg.Pool().on("error", console.error);
const sql = async (query, ...values) => (await db.query(query, values)).rows[0];
// Calls a function whose $1, $2 and $3 are the claim. It raises once the turn is no longer this worker's.
const fenced = (claim, call, ...values) =>
  sql(`SELECT * FROM turnlog.${call}`, claim.task_id, claim.turn_id, claim.attempt, ...values);

async function reply(next, abortSignal) {
  const result = streamText({ model, ...next.context, tools, abortSignal, maxRetries: 0, onError() {} });
  let [text, sentAt] = ["", 0];
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
    if (text && Date.now() - sentAt > 50) {
      await fenced(next, "append_event($1, 'delta', $4, $2, attempt => $3)", JSON.stringify({ text }));
      [text, sentAt] = ["", Date.now()];
    }
  }
  // The step says how it finished and what it cost, so a call that was cut off is never handed out.
  const steps = JSON.stringify(await result.steps);
  await fenced(next, "append($1, $4, 'ai_sdk', $2, attempt => $3, seen => $5)", steps, next.next_cursor);
}

async function run(next) {
  const asking = next.calls.filter(({ name, approval }) => tools[name]?.ask && approval !== "approved");
  for (const { call, name, arguments: input, approval } of next.calls.filter((each) => !asking.includes(each))) {
    // A call that is dispatched is never handed out again, even if this process dies before its result.
    if (approval) await fenced(next, "dispatch($1, $2, $3, call => $4)", call);
    let [output, isError] = [null, false];
    try {
      // Arguments that are not a JSON object come as a string, in which every field would read as undefined.
      if (typeof input === "string") throw new SyntaxError("The arguments are not a JSON object.");
      output = await tools[name].run(input);
    } catch (error) {
      console.error(error);
      [output, isError] = [`The tool failed: ${error.name}.`, true];
    }
    await sql("SELECT turnlog.answer_json($1, $2, $3, $4)", next.task_id, call, JSON.stringify(output ?? ""), isError);
  }
  // This parks the turn. The last turnlog.decide queues it again, for any worker.
  if (asking.length) await fenced(next, "request_approval($1, $2, $3, $4)", asking.map(({ call }) => call));
}

// Keeps the lease during a piece of work, and stops the model if the turn is cancelled or lost.
async function holding(claim, work) {
  const lost = new AbortController();
  const renew = () => fenced(claim, "renew($1, $2, $3)");
  await renew();
  const timer = setInterval(() => renew().catch(() => lost.abort()), (leaseSeconds * 1000) / 3);
  await work(claim, lost.signal).finally(() => clearInterval(timer));
}

async function answer(claim) {
  try {
    while (claim.action !== "stop") {
      claim = await fenced(claim, "proceed($1, $2, $3, 'ai_sdk', done => $4)", claim.action === "complete");
      if (claim.action === "reply") await holding(claim, reply);
      if (claim.action === "run") await holding(claim, run);
    }
  } catch (error) {
    console.error(error);
    const ending = error.isRetryable === false ? "fail($1, $2, $3, 'model', $4)" : "postpone($1, $2, $3, reason => $4)";
    await fenced(claim, ending, error.name).catch(() => {}); // if the turn is still this worker's, its lease lapses
  }
}

for (;;) {
  const claim = await sql("SELECT * FROM turnlog.claim('node', $1)", `${leaseSeconds} s`).catch(console.error);
  await (claim ? answer(claim) : sleep(250));
}
