import { connect, post } from "./connection.js";

if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
onhashchange = () => location.reload();
const address = `/chats/${encodeURIComponent(location.hash.slice(1))}`;
const $ = Object.fromEntries([...document.querySelectorAll("[id]")].map(node => [node.id, node]));

// Text goes in through append alone, so markup in it stays text.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
const button = (label, onclick, more) => element("button", { onclick, ...more }, label);

// The conversation

const STATES = {
  running: "running…", asked: "needs your approval", answered: "done", error: "failed", denied: "denied",
  withdrawn: "withdrawn", stopped: "stopped", unknown: "may or may not have run",
};
const drawn = new Map();
const add = (id, node) => drawn.set(id, $.messages.appendChild(node)).get(id);
const partsOf = content => typeof content === "string" ? [{ type: "text", text: content }] : content;
const textOf = content => partsOf(content).map(part => part.text ?? "").join("");
const filesOf = content => partsOf(content).filter(part => part.source);
const nameOf = file => file.metadata?.filename ?? "File";

function drawFile(file) {
  const { type, value } = file.source, name = nameOf(file);
  if (type !== "url" || !value.startsWith("/chats/")) return element("span", { className: "file" }, name);
  return file.type === "image"
    ? element("a", { href: value, download: name }, element("img", { src: value, alt: name }))
    : element("a", { href: value, download: name, className: "file" }, name);
}

const bubble = ({ role, content }, ...more) => element("article", { className: role },
  ...filesOf(content).map(drawFile), element("p", { className: "text", dir: "auto" }, textOf(content)), ...more);

function drawQuestion(message) {
  const versions = element("span", { className: "versions" });
  versions.dataset.turn = message.id;
  inView.observe(versions);
  add(message.id, bubble(message, element("div", { className: "actions" },
    button("Edit", () => compose(message.content, message.id)),
    button("Regenerate", () => send({ messages: [message] }), { className: "again" }), versions)));
}

// Only the questions that come into view are asked for their versions.
const inView = new IntersectionObserver(entries => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) drawVersions(target).catch(() => {});
});

async function drawVersions(node) {
  const versions = await (await fetch(`${address}/versions?turn=${encodeURIComponent(node.dataset.turn)}`)).json();
  const at = versions.findIndex(version => version.current);
  const arrow = (label, ariaLabel, version) =>
    button(label, () => act("switch", { turn: version.turn_id }), { ariaLabel, disabled: !version });
  inView.unobserve(node);
  if (versions.length > 1) node.replaceChildren(arrow("‹", "Previous version", versions[at - 1]),
    `${at + 1} / ${versions.length}`, arrow("›", "Next version", versions[at + 1]));
}

function drawCall(id, name, json = "{}") {
  if (!drawn.has(id)) add(id, element("article", { className: "call" },
    element("code", {}, name), element("code", { className: "arguments" }),
    element("span", { className: "state" }), element("span", { className: "choices" })));
  setArguments(id, json);
  setState(id, "running");
}

function setArguments(id, json) { // only a call that awaits approval has any
  Object.assign(drawn.get(id).querySelector(".arguments"), { textContent: json, hidden: json === "{}" });
}

function setState(id, state, ...buttons) {
  const call = drawn.get(id);
  call.querySelector(".state").textContent = STATES[state];
  call.querySelector(".choices").replaceChildren(...buttons);
}

function draw(message) {
  if (message.toolCalls) message.toolCalls.forEach(({ id, function: f }) => drawCall(id, f.name, f.arguments));
  else if (message.toolCallId) setState(message.toolCallId, message.metadata.state);
  else if (message.role === "user") drawQuestion(message);
  else add(message.id, bubble(message));
}

function drawUnsent() {
  const isNews = message => textOf(message.content) !== drawn.get(message.id)?.querySelector(".text").textContent;
  $.unsent.replaceChildren(...chat.outbox().flatMap(request => request.messages).filter(isNews)
    .map(message => bubble(message, element("span", { className: "actions" }, "Not sent yet"))));
}

function setBusy(isBusy, ...ending) {
  $.messages.classList.toggle("busy", isBusy);
  $.messages.ariaBusy = isBusy;
  $.stop.hidden = !isBusy;
  $.ending.replaceChildren(...ending);
}

const retry = () => button("Retry", () => send({ forwardedProps: { retry: true } }));
const OFFLINE = "The service is not answering. Your messages are kept, and will be sent when it is back.";

const chat = connect(address, {
  MESSAGES_SNAPSHOT({ messages }) {
    inView.disconnect();
    drawn.clear();
    $.messages.replaceChildren();
    messages.forEach(draw);
    drawUnsent();
    setBusy(true);
    if ($.problem.value === OFFLINE) $.problem.value = "";
  },
  TEXT_MESSAGE_START: ({ messageId: id, role }) => drawn.has(id) || draw({ id, role, content: "" }),
  TEXT_MESSAGE_CONTENT: ({ messageId, delta }) => drawn.get(messageId).querySelector(".text").append(delta),
  TOOL_CALL_START: ({ toolCallId, toolCallName }) => drawCall(toolCallId, toolCallName),
  TOOL_CALL_ARGS: ({ toolCallId, delta }) => setArguments(toolCallId, delta),
  TOOL_CALL_RESULT: draw,
  RUN_ERROR: ({ message }) => setBusy(false, drawn.size ? retry() : message), // a failure is in the conversation
  RUN_FINISHED({ outcome }) {
    setBusy(false, ...outcome?.type === "cancelled" ? ["Stopped.", retry()] : []);
    for (const { id } of outcome?.interrupts ?? []) {
      const decide = approved => () => send({ resume: [{ interruptId: id, status: "resolved", payload: { approved } }] });
      setState(id, "asked", button("Approve", decide(true), { className: "primary" }), button("Deny", decide(false)));
    }
  },
  offline: () => $.problem.value = OFFLINE,
  refused(words, { messages: [message] }) {
    $.problem.value = words;
    if (message) compose([...partsOf(message.content), ...partsOf($.text.value && `\n${$.text.value}`), ...draft.files]);
    drawUnsent();
  },
});

function send(request) {
  try {
    chat.send(request);
  } catch {
    $.problem.value = "That is too large for this browser to keep until it is sent.";
    return false;
  }
  $.problem.value = "";
  drawUnsent();
  return true;
}

async function act(path, body = {}) {
  const response = await post(`${address}/${path}`, body).catch(() => null);
  $.problem.value = response?.ok ? "" : await response?.text() ?? "The service is not answering. Try again.";
  if (response?.ok) chat.follow();
}

// The message being written. One that has the id of an earlier one is an edit of it.

let draft = { id: null, files: [] };

function compose(content, id = null) {
  draft = { id, files: filesOf(content) };
  sessionStorage[address] = $.text.value = textOf(content);
  $.editing.hidden = !id;
  drawChosen();
  $.text.focus();
}

function drawChosen() {
  const remove = file => () => { draft.files = draft.files.filter(other => other !== file); drawChosen() };
  $.chosen.replaceChildren(...draft.files.map(file =>
    button(`${nameOf(file)} ×`, remove(file), { ariaLabel: `Remove ${nameOf(file)}` })));
}

function choose(file) {
  const reader = new FileReader();
  reader.onload = () => {
    const source = { type: "data", value: reader.result.split(",")[1], mimeType: file.type || "application/octet-stream" };
    draft.files.push({ type: file.type.startsWith("image/") ? "image" : "document", source, metadata: { filename: file.name } });
    drawChosen();
  };
  reader.readAsDataURL(file);
}

$.composer.onsubmit = event => {
  event.preventDefault();
  const text = $.text.value.trim();
  if (!text && !draft.files.length) return;
  const content = [...draft.files, ...text ? partsOf(text) : []];
  if (send({ messages: [{ id: draft.id ?? crypto.randomUUID(), role: "user", content }] })) compose("");
  main.scrollTop = main.scrollHeight;
};
$.text.onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $.composer.requestSubmit();
};
$.text.oninput = () => sessionStorage[address] = $.text.value;
$.attach.onclick = () => $.picker.click();
$.picker.onchange = () => { [...$.picker.files].forEach(choose); $.picker.value = "" };
$.cancel.onclick = () => compose("");
$.stop.onclick = () => act("stop");

// The page follows new content, unless the reader has scrolled up.
const main = document.querySelector("main");
let isAtEnd = true, lastTop = 0;
main.onscroll = () => {
  isAtEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 40 || isAtEnd && main.scrollTop >= lastTop;
  lastTop = main.scrollTop;
};
const growth = new ResizeObserver(() => { if (isAtEnd) main.scrollTop = main.scrollHeight });
[main, $.page].forEach(node => growth.observe(node));

document.onvisibilitychange = () => document.hidden || chat.follow(); // another tab may have written
compose(sessionStorage[address] ?? "");
drawUnsent();
chat.follow();
