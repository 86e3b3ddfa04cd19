// A chat is a tree of turns. Retrying or editing a turn adds a sibling, so every earlier version stays.
//
// A turn is {id, chatId, parentId, createdAt, prompt, reply}, and reply.js describes a reply. A race has its run without
// drafts as `plain`, and says in `expectsSameText` whether the server's rule promises that the two are identical.

import { newReply, textOf } from "./reply.js";

export const NO_PARENT = "";
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export class Chat {
  /** `choices` maps a turn's id to that of the child that is shown. A chat gets its title with its first turn. */
  constructor({ id = newId(), title = "", choices = {} } = {}, turns = []) {
    Object.assign(this, { id, title, choices, turns: new Map(turns.map((turn) => [turn.id, turn])) });
  }

  childrenOf(parentId) {
    const children = [...this.turns.values()].filter((turn) => turn.parentId === parentId);
    return children.sort((first, second) => first.createdAt - second.createdAt);
  }

  /** Return the turns that are shown. A turn stays chosen once it was shown, whatever other tabs add beside it. */
  shownTurns() {
    const shown = [];
    for (
      let id = NO_PARENT, next;
      (next = this.turns.get(this.choices[id]) ?? this.childrenOf(id).at(-1));
      id = next.id
    ) {
      this.choices[id] = next.id;
      shown.push(next);
    }
    return shown;
  }

  /** Return the turns from the first down to this one. */
  pathTo(turn) {
    const path = [];
    for (; turn; turn = this.turns.get(turn.parentId)) path.unshift(turn);
    return path;
  }

  choose(turn) {
    for (const { parentId, id } of this.pathTo(turn)) this.choices[parentId] = id;
  }

  addTurn(parentId, prompt, isRace) {
    const turn = { id: newId(), chatId: this.id, parentId, createdAt: Date.now(), prompt };
    this.title ||= prompt.trim().slice(0, 80);
    this.turns.set(turn.id, clearReplies(turn, isRace));
    this.choose(turn);
    return turn;
  }
}

export const clearReplies = (turn, isRace) =>
  Object.assign(turn, { reply: newReply() }, isRace && { plain: newReply() });

/**
 * Return the messages that put the last turn's prompt to the model.
 *
 * They hold all that the user sees, except a message that the server refused, which its turn says. Many templates demand
 * that the roles alternate, so a message without an answer is joined to the next.
 */
export function messagesOf(turns, system) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { prompt, reply } of turns.filter((turn) => !turn.reply.isRefused)) {
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${prompt}`;
    else messages.push({ role: "user", content: prompt });
    if (textOf(reply)) messages.push({ role: "assistant", content: textOf(reply) });
  }
  return messages;
}
