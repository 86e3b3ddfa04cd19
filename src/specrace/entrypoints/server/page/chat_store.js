// Keeps the chats in the browser's IndexedDB. A change to their format needs a new VERSION that migrates the old one.
//
// "summaries" has {id, title, changedAt, choices} for each chat, and "turns" a record for each turn. A tab writes only the
// turns that it runs, so tabs cannot overwrite each other's. A chat exists as long as its summary does.

import { Chat, NO_PARENT } from "./chat.js";
import { showNotice } from "./dom.js";
import { tellOtherTabs } from "./tabs.js";

const VERSION = 2;
const LEFT_BEHIND = "specrace.left-behind.v2."; // With a turn's id, this is a key in localStorage.
// What could not be written is tried again with its chat's next change, as a later turn is of no use without it.
const [unsavedSummaries, unsavedTurns] = [new Map(), new Set()];

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("specrace", VERSION);
opening.onblocked = () =>
  showNotice("Close or reload the other tabs of this page, so that the stored chats can be opened.");
opening.onupgradeneeded = ({ oldVersion }) => {
  showNotice("");
  const turns = opening.result.createObjectStore("turns", { keyPath: ["chatId", "id"] });
  if (oldVersion === 1) migrateVersion1(opening.transaction.objectStore("chats"), turns);
  else opening.result.createObjectStore("summaries", { keyPath: "id" });
};
const database = resultOf(opening).then((opened) => {
  opened.onversionchange = () => {
    opened.close();
    showNotice("Another tab has a newer version of this page. Reload this one, as it cannot save any more.");
  };
  return opened;
});

/** Version 1 had a record {id, turns} for each chat in "chats". If anything here fails, the browser keeps that version. */
function migrateVersion1(chats, turns) {
  chats.openCursor().onsuccess = ({ target: { result: cursor } }) => {
    if (!cursor) return opening.result.deleteObjectStore("chats");
    for (const [index, turn] of cursor.value.turns.entries()) {
      turn.reply.isRefused = Boolean(turn.reply.error?.startsWith("The server refused"));
      turns.put({
        ...turn,
        id: `${index}`,
        chatId: cursor.key,
        parentId: index ? `${index - 1}` : NO_PARENT,
        createdAt: 0,
      });
    }
    cursor.continue();
  };
}

/** Run `work` in one transaction, and return its result. A failure is shown to the user, and gives undefined. */
async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(["summaries", "turns"], mode);
    const completion = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([
      work(transaction.objectStore("summaries"), transaction.objectStore("turns")),
      completion,
    ]);
    return result;
  } catch (error) {
    showNotice(
      `The browser could not ${mode === "readonly" ? "read the stored chats" : "save this chat"}: ${error.message || error.name}`,
    );
  }
}

const turnsOf = (chatId) => IDBKeyRange.bound([chatId], [chatId, []]); // An array sorts after every string.

export async function listChats() {
  const summaries = (await transact("readonly", (summaries) => resultOf(summaries.getAll()))) ?? [];
  return summaries.sort((first, second) => second.changedAt - first.changedAt);
}

export const loadChat = (id) =>
  transact("readonly", async (summaries, turns) => {
    const summary = await resultOf(summaries.get(id));
    return summary && new Chat(summary, await resultOf(turns.getAll(turnsOf(id))));
  });

export const loadTurn = (chatId, id) => transact("readonly", (_, turns) => resultOf(turns.get([chatId, id])));

/** The chat is written with its first change. */
export const createChat = ({ id, title }) => unsavedSummaries.set(id, { id, title, changedAt: Date.now() });

/** Change a chat's summary and write its unsaved turns, unless the chat has been deleted. Return true if nothing failed. */
async function updateChat(id, changes) {
  const written = [...unsavedTurns].filter((turn) => turn.chatId === id);
  const isSaved = await transact("readwrite", async (summaries, turns) => {
    const summary = (await resultOf(summaries.get(id))) ?? unsavedSummaries.get(id);
    if (summary) {
      summaries.put({ ...summary, ...changes });
      written.forEach((turn) => turns.put(turn));
    }
    return true;
  });
  if (isSaved) {
    unsavedSummaries.delete(id);
    written.forEach((turn) => unsavedTurns.delete(turn));
  }
  return isSaved;
}

export const saveChoices = ({ id, choices }) => updateChat(id, { choices });

export async function saveTurn(turn) {
  unsavedTurns.add(turn);
  const isSaved = await updateChat(turn.chatId, { changedAt: Date.now() });
  tellOtherTabs("saved", turn.chatId, turn.id);
  return isSaved;
}

/** A page that is closing cannot finish a write to IndexedDB. So it leaves the turn for the next page to save. */
export function leaveBehind(turn) {
  try {
    localStorage.setItem(LEFT_BEHIND + turn.id, JSON.stringify(turn));
  } catch {
    // The turn is too large for localStorage, so it stays as it was last saved.
  }
}

/** Save the turns that pages have left behind, except one that had no reply and has been run again since. */
export async function saveWhatWasLeftBehind() {
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith(LEFT_BEHIND))) {
    const turn = JSON.parse(localStorage.getItem(key));
    if (!turn) continue; // Another tab was quicker.
    const stored = await loadTurn(turn.chatId, turn.id);
    if (stored?.reply.tokens.length > turn.reply.tokens.length || (await saveTurn(turn))) localStorage.removeItem(key);
  }
}

export async function deleteChat(id) {
  await transact("readwrite", (summaries, turns) => {
    summaries.delete(id);
    turns.delete(turnsOf(id));
  });
  tellOtherTabs("deleted", id);
}
