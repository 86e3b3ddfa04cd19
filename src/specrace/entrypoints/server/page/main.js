// Connects the parts of the page: the list of chats, the open chat and the composer. One reply runs at a time.

import { fetchModel } from "./api.js";
import * as store from "./chat_store.js";
import { button, byId, element } from "./dom.js";
import { runRace } from "./race.js";
import { fillReply, messagesOf, newReply } from "./reply.js";
import { openSettings, samplingFields, showModelDefaults, systemPrompt } from "./settings.js";
import { takeEnter, TurnView } from "./turn_view.js";

const SAVE_EVERY_MS = 2000;
const [message, scroller] = [byId("message"), byId("scroller")];

let chat = store.newChat();
let views = new Map(); // This has a view for each turn of the open chat.
let running = null; // While a reply runs, this is {chat, turn, controller}, with any turn that it has `replaced`.

function showNotice(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

async function showModel({ mayAskForKey }) {
  try {
    const model = await fetchModel();
    const caveat = model.keeps_text ? "" : ", under a rule that may change a seed's text";
    byId("model").textContent = `${model.id}, ${model.drafter ? `drafted by ${model.drafter}` : "with no drafter"}${caveat}`;
    byId("model").title = byId("model").textContent;
    showModelDefaults(model);
    showNotice("");
  } catch (error) {
    showNotice(error.message);
    if (error.status === 401 && mayAskForKey) openSettings({ atKey: true });
  }
}

function showChat(next) {
  chat = next;
  history.replaceState(null, "", chat.turns.length ? `#${chat.id}` : location.pathname);
  views = new Map(chat.turns.map((turn, index) => [turn, views.get(turn) ?? newView(turn, index)]));
  byId("turns").replaceChildren(...[...views.values()].map((view) => view.node));
  byId("welcome").hidden = chat.turns.length > 0;
  scroller.scrollTop = scroller.scrollHeight;
}

function newView(turn, index) {
  const view = new TurnView(turn, (prompt) => askAgain(index, prompt));
  view.update(running?.turn === turn);
  return view;
}

async function openChat(id) {
  showChat(running?.chat.id === id ? running.chat : ((await store.loadChat(id)) ?? store.newChat()));
  await showList();
}

async function showList() {
  const items = (await store.listChats()).map(({ id, title }) => {
    const open = button(title, () => chooseChat(id), { ariaCurrent: id === chat.id ? "page" : null, title });
    return element("li", {}, open, button("×", () => removeChat(id, title), { ariaLabel: `Delete the chat ${title}` }));
  });
  byId("chat-list").replaceChildren(...items);
}

async function chooseChat(id) {
  byId("show-chats").ariaExpanded = "false";
  message.focus();
  await openChat(id);
}

async function removeChat(id, title) {
  if (!confirm(`Delete the chat "${title}"?`)) return;
  if (running?.chat.id === id) {
    running.chat.isDeleted = true;
    running.controller.abort();
  }
  await store.deleteChat(id);
  byId("new-chat").focus();
  await openChat(id === chat.id ? "" : chat.id);
}

/** A replaced turn is given up only once its successor has some text. */
const isStillReplacing = () => running.replaced && !running.turn.reply.tokens.length;

async function save(changed) {
  if (changed.isDeleted || (running?.chat === changed && isStillReplacing())) return;
  await store.saveChat(changed).catch((error) => showNotice(`The browser could not save this chat: ${error.message}`));
}

/** The last turn is replaced. An earlier one starts a new chat, so that the turns after it are not lost. */
function askAgain(index, prompt) {
  if (running) return;
  const [turn, earlier, isLast] = [chat.turns[index], chat.turns.slice(0, index), index === chat.turns.length - 1];
  if (isLast) chat.turns = earlier;
  else chat = store.newChat(earlier);
  message.focus();
  ask(prompt, Boolean(turn.plain), isLast ? turn : null);
}

async function ask(prompt, isRace, replaced = null) {
  const [asked, turn] = [chat, { prompt, reply: newReply(), ...(isRace && { plain: newReply() }) }];
  asked.turns.push(turn);
  setRunning({ chat: asked, turn, controller: new AbortController(), replaced });
  showNotice("");
  showChat(asked);
  save(asked).then(showList);

  const fields = { ...samplingFields(), messages: messagesOf(asked.turns, systemPrompt()) };
  const saving = setInterval(() => save(asked), SAVE_EVERY_MS);
  let frame = null;
  const onChange = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      redraw(turn, true);
    });
  };
  const { signal } = running.controller;
  const error = await (isRace ? runRace(turn, fields, signal, onChange) : fillReply(turn.reply, fields, signal, onChange));
  cancelAnimationFrame(frame);
  clearInterval(saving);
  await save(asked);
  if (isStillReplacing()) {
    asked.turns.splice(-1, 1, replaced);
    if (asked === chat) showChat(asked);
    if (prompt !== replaced.prompt) message.value ||= prompt;
    if (!signal.aborted) showNotice(`${error.message} The earlier reply stays.`);
  }

  setRunning(null);
  redraw(turn, false);
  if (!matchMedia("(prefers-reduced-motion)").matches) views.get(turn)?.replayIfRaced();
  byId("announcement").textContent = signal.aborted ? "Stopped." : (error?.message ?? "The reply is complete.");
  if (error?.status === 401) openSettings({ atKey: true });
}

function redraw(turn, isRunning) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  views.get(turn)?.update(isRunning);
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(value) {
  running = value;
  if (byId("composer").contains(document.activeElement)) message.focus(); // The button that had the focus is hidden.
  byId("send").hidden = byId("race").hidden = document.body.classList.toggle("running", Boolean(value));
  byId("stop").hidden = !value;
  byId("announcement").textContent = "";
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !message.value.trim()) return;
  ask(message.value, event.submitter === byId("race"));
  message.value = "";
};
message.onkeydown = (event) => {
  if (takeEnter(event)) byId("composer").requestSubmit(byId(event.ctrlKey || event.metaKey ? "race" : "send"));
};
document.onkeydown = ({ key, target }) => {
  if (key === "Escape" && !target.closest("dialog, .editor")) running?.controller.abort();
};
byId("stop").onclick = () => running?.controller.abort();
byId("new-chat").onclick = () => chooseChat("");
byId("show-chats").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
byId("show-settings").onclick = () => openSettings();
byId("settings").onclose = () => showModel({ mayAskForKey: false });
addEventListener("hashchange", () => openChat(location.hash.slice(1)));
addEventListener("pagehide", () => running && save(running.chat));
store.onChangeInOtherTab((id) => (id === chat.id ? openChat(id) : showList()));

showModel({ mayAskForKey: true });
await (location.hash ? openChat(location.hash.slice(1)) : showList());
