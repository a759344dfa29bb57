// The page's side of AG-UI: requests go out in order, through any outage, and events come back.

// Sends each request once it can, then follows the conversation. `on` has a function for each event.
export function connect(address, on) {
  const key = `outbox:${address}`; // in localStorage, so that a reload loses nothing
  const outbox = () => JSON.parse(localStorage[key] ?? "[]");
  const keep = requests => requests.length ? localStorage[key] = JSON.stringify(requests) : delete localStorage[key];
  let current;

  // A request keeps its runId, so the service does it once however often it arrives.
  function send(request) {
    keep([...outbox(), { runId: crypto.randomUUID(), messages: [], ...request }]);
    follow();
  }

  async function follow() {
    current?.abort();
    const { signal } = current = new AbortController();
    while (!signal.aborted) {
      const slow = setTimeout(() => signal.aborted || on.offline(), 3000);
      try {
        if (await run(signal, slow)) return;
      } catch {
        if (!signal.aborted) on.offline();
        await new Promise(resolve => setTimeout(resolve, 1000));
      } finally {
        clearTimeout(slow);
      }
    }
  }

  // Returns whether there is nothing left to send or to wait for.
  async function run(signal, slow) {
    const [request] = outbox();
    const body = { threadId: address, ...request ?? { runId: crypto.randomUUID(), messages: [] } };
    const response = await post(address, body, signal);
    if (response.status >= 500) throw new Error("unavailable");
    const refusal = response.ok ? null : await response.text();
    keep(outbox().filter(({ runId }) => runId !== body.runId));
    if (!response.ok) {
      on.refused(refusal, body);
      return !request;
    }
    if (outbox().length) {
      await response.body.cancel();
      return false;
    }
    for await (const event of events(response)) {
      if (event.type === "MESSAGES_SNAPSHOT") clearTimeout(slow);
      on[event.type]?.(event);
      if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return true;
    }
    throw new Error("the stream broke off");
  }

  return { send, follow, outbox };
}

export const post = (url, body, signal) =>
  fetch(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}
