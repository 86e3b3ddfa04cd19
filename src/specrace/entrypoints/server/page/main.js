// Connects the parts of the page: the list of chats, the open chat and the composer.
//
// What the user does, and what other tabs report, changes the chats and the runs. `draw` then shows their state.

import { Chat, clearReplies, NO_PARENT } from "./chat.js";
import { ChatList } from "./chat_list.js";
import * as store from "./chat_store.js";
import { button, byId, element, showNotice, takeEnter } from "./dom.js";
import { followingEnd, perFrame, placeChildren } from "./drawing.js";
import { onModelChosen, refreshModel } from "./model.js";
import { changes, Run, runs, turnsInOtherTabs } from "./runs.js";
import { apiKey, askForKey, checkSettings, openSettings } from "./settings.js";
import { onOtherTab } from "./tabs.js";
import { TurnView } from "./turn_view.js";
import { editKey, forgetUnsent, keepUnsent, messageKey, unsentText } from "./unsent.js";

const [message, scroller] = [byId("message"), byId("scroller")];
const list = new ChatList({ open: ({ id }) => chooseChat(id), remove: removeChat });
const requestDraw = perFrame(draw);
const links = new WeakMap(); // For each run that is out of sight, the line that leads to it.

let chat = new Chat();
let views = new Map(); // A view for each turn that is shown.
let wantedId; // The id of the chat that the user asked for last, which may still be loading.

function draw() {
  const [shown, run] = [chat.shownTurns(), runs.get(chat.id)];
  views = new Map(shown.map((turn) => [turn, views.get(turn) ?? new TurnView(turn, { askAgain, showVersion })]));
  followingEnd(scroller, () => {
    placeChildren(
      byId("turns"),
      [...views.values()].map((view) => view.node),
    );
    for (const [turn, view] of views) {
      const place = run?.turn === turn ? "here" : turnsInOtherTabs.get(turn.id) === chat.id ? "elsewhere" : null;
      view.update(chat.childrenOf(turn.parentId), place);
    }
    placeChildren(byId("running-elsewhere"), [...runs.values()].filter(({ turn }) => !views.has(turn)).map(linkTo));
  });
  byId("welcome").hidden = shown.length > 0;
  byId("send").disabled = byId("race").disabled = document.body.classList.toggle("running", Boolean(run));
  byId("stop").hidden = !run;
  list.draw(chat.id, new Set([...runs.keys(), ...turnsInOtherTabs.values()]));
}

function linkTo(run) {
  const show = button("Show", () => {
    run.chat.choose(run.turn);
    chooseChat(run.chat.id);
  });
  if (!links.has(run))
    links.set(run, element("p", {}, element("span", {}, `A reply is running in “${run.chat.title}”`), show));
  return links.get(run);
}

function drawAtEnd() {
  history.replaceState(null, "", chat.title ? `#${chat.id}` : location.pathname);
  draw();
  scroller.scrollTop = scroller.scrollHeight;
}

async function loadList() {
  await list.load();
  requestDraw();
}

async function openChat(id) {
  wantedId = id;
  message.readOnly = true; // Text that is typed meanwhile would go to the wrong chat.
  const found = id ? (runs.get(id)?.chat ?? (await store.loadChat(id))) : null;
  if (wantedId !== id) return;
  chat = found ?? new Chat();
  Object.assign(message, { value: unsentText(messageKey(chat)), readOnly: false });
  drawAtEnd();
}

function chooseChat(id) {
  byId("show-chats").ariaExpanded = "false";
  message.focus();
  showNotice("");
  openChat(id);
}

async function removeChat({ id, title }) {
  if (!confirm(`Delete the chat "${title}"?`)) return;
  await store.deleteChat(id);
  byId("new-chat").focus();
  onDeleted(id);
}

function onDeleted(id) {
  runs.get(id)?.stop();
  forgetUnsent(id);
  if (id === chat.id) openChat("");
  loadList();
}

function showVersion(turn, side) {
  chat.choose(turn);
  if (runs.get(chat.id)?.isKept !== false) store.saveChoices(chat);
  draw();
  views.get(turn).focusArrow(side);
}

const mayAsk = () => !runs.has(chat.id) && checkSettings();

function ask(prompt, isRace) {
  const isNew = !chat.title;
  const turn = chat.addTurn(chat.shownTurns().at(-1)?.id ?? NO_PARENT, prompt, isRace);
  if (isNew) store.createChat(chat);
  start(new Run(chat, turn));
}

/** Retry or edit a turn, as a new version. A turn that has no reply and no follow-up needs none, and just runs again. */
async function askAgain(turn, editedPrompt) {
  if (!mayAsk()) return;
  const [asked, isRace, isEdit] = [chat, Boolean(turn.plain), editedPrompt !== undefined];
  const isEmpty = !turn.reply.tokens.length && !chat.childrenOf(turn.id).length && !turnsInOtherTabs.has(turn.id);
  if (isEmpty && !isEdit) return start(new Run(chat, clearReplies(turn, isRace)));

  const version = chat.addTurn(turn.parentId, editedPrompt ?? turn.prompt, isRace);
  const run = new Run(chat, version, { isTentative: true, onKept: () => isEdit && keepUnsent(editKey(turn), "") });
  const error = await start(run, () => {
    if (asked.choices[turn.parentId] === version.id) asked.choices[turn.parentId] = turn.id;
    store.saveChoices(asked); // The user may have moved to another version meanwhile.
  });
  if (run.isKept) return;
  if (asked === chat) views.get(turn)?.focusEditor();
  const subject = asked === chat ? "" : `In “${asked.title}”: `;
  if (!run.isStopped) showNotice(`${subject}${error.message} The earlier reply stays.`);
}

/** Show a run from its start to its end, and return its error. `onDropped` is called if its turn is not kept. */
async function start(run, onDropped) {
  showNotice("");
  byId("announcement").textContent = "";
  if (!matchMedia("(pointer: coarse)").matches) message.focus(); // The button that had the focus cannot keep it.
  const completion = run.complete();
  drawAtEnd();
  loadList();
  const error = await completion;
  if (!run.isKept) onDropped();
  if (document.activeElement === byId("stop")) message.focus({ preventScroll: true });
  draw();
  if (!matchMedia("(prefers-reduced-motion)").matches) views.get(run.turn)?.replayIfRaced();
  byId("announcement").textContent = run.isStopped ? "Stopped." : (error?.message ?? "The reply is complete.");
  if (error?.status === 401) askForKey(error.message);
  return error;
}

async function showModel({ mayAskForKey }) {
  try {
    await refreshModel();
  } catch (error) {
    showNotice(error.message);
    if (error.status === 401 && mayAskForKey) askForKey(error.message);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (message.readOnly || !message.value.trim() || !mayAsk()) return;
  const prompt = message.value;
  keepUnsent(messageKey(chat), (message.value = ""));
  ask(prompt, event.submitter === byId("race"));
};
message.oninput = () => keepUnsent(messageKey(chat), message.value);
message.onkeydown = (event) => {
  if (takeEnter(event)) byId("composer").requestSubmit(byId(event.ctrlKey || event.metaKey ? "race" : "send"));
};
document.onkeydown = ({ key, target, isComposing }) => {
  if (key === "Escape" && !isComposing && !target.closest("dialog, .editor")) runs.get(chat.id)?.stop();
};
byId("stop").onclick = () => runs.get(chat.id)?.stop();
byId("new-chat").onclick = () => chooseChat("");
byId("show-chats").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
byId("show-settings").onclick = () => openSettings();
byId("settings").onclose = ({ target }) => {
  showNotice("");
  showModel({ mayAskForKey: target.returnValue === "done" && apiKey() !== "" });
};
onModelChosen(() => {
  showNotice("");
  showModel({ mayAskForKey: true });
});
addEventListener("hashchange", () => openChat(location.hash.slice(1)));
changes.addEventListener("change", requestDraw);

onOtherTab("saved", async (chatId, turnId) => {
  const changed = chatId === chat.id ? chat : runs.get(chatId)?.chat;
  const turn = changed && (await store.loadTurn(chatId, turnId));
  if (turn) changed.turns.set(turnId, Object.assign(changed.turns.get(turnId) ?? {}, turn));
  loadList();
});
onOtherTab("deleted", (id) => {
  const [wasOpen, unsent] = [id === chat.id, message.value];
  onDeleted(id);
  if (!wasOpen) return;
  showNotice("The chat was deleted in another tab.");
  keepUnsent(messageKey(chat), (message.value = [message.value, unsent].filter(Boolean).join("\n\n")));
});

showModel({ mayAskForKey: true });
await store.saveWhatWasLeftBehind();
loadList();
openChat(location.hash.slice(1));
