// Shows the list of chats, and which of them have a reply running.

import { listChats } from "./chat_store.js";
import { button, byId, element } from "./dom.js";
import { placeChildren } from "./drawing.js";

export class ChatList {
  #items = new Map();
  #actions;

  /** `open` and `remove` are called with a chat's summary. */
  constructor(actions) {
    this.#actions = actions;
  }

  async load() {
    const summaries = await listChats();
    this.#items = new Map(
      summaries.map((summary) => [summary.id, this.#items.get(summary.id) ?? this.#newItem(summary)]),
    );
  }

  draw(openId, runningIds) {
    for (const [id, { opener, mark }] of this.#items) {
      opener.ariaCurrent = id === openId ? "page" : null;
      mark.hidden = !runningIds.has(id);
    }
    placeChildren(
      byId("chat-list"),
      [...this.#items.values()].map(({ node }) => node),
    );
  }

  #newItem(summary) {
    const { title } = summary;
    const opener = button(title, () => this.#actions.open(summary), { title });
    const mark = element("span", { className: "running-mark", role: "img", title: "A reply is running" });
    const remover = button("×", () => this.#actions.remove(summary), { ariaLabel: `Delete the chat ${title}` });
    return { opener, mark, node: element("li", {}, opener, mark, remover) };
  }
}
