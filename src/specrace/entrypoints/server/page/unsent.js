// Keeps what the user has typed but not sent, under a key that starts with its chat's id.
//
// sessionStorage has this tab's own text, which outlasts a reload whatever is typed in other tabs. localStorage has the
// latest text of any tab, which outlasts the tab.

import { showNotice } from "./dom.js";

const PREFIX = "specrace.unsent.v1.";
const tooLong = new Map(); // Texts that the browser's storage has no room for.

export const unsentText = (key) =>
  tooLong.get(key) ?? sessionStorage.getItem(PREFIX + key) ?? localStorage.getItem(PREFIX + key) ?? "";

export function keepUnsent(key, text) {
  if (localStorage.getItem(PREFIX + key) === unsentText(key)) localStorage.removeItem(PREFIX + key);
  sessionStorage.removeItem(PREFIX + key);
  tooLong.delete(key);
  if (!text) return;
  try {
    for (const storage of [sessionStorage, localStorage]) storage.setItem(PREFIX + key, text);
  } catch {
    tooLong.set(key, text);
    showNotice("The browser has no room for this unsent text, so a reload would lose it.");
  }
}

export function forgetUnsent(chatId) {
  for (const storage of [sessionStorage, localStorage]) {
    for (const key of Object.keys(storage).filter((key) => key.startsWith(`${PREFIX}${chatId}/`)))
      storage.removeItem(key);
  }
}

/** All chats without a turn are one to the user: the new chat. */
export const messageKey = (chat) => `${chat.title ? chat.id : "new"}/message`;

export const editKey = (turn) => `${turn.chatId}/${turn.id}`;
