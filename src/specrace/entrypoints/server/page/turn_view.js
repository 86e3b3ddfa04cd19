// Shows one turn: the user's message or its editor, the reply or the race, and the buttons that belong to them.

import { button, copyButton, element, takeEnter } from "./dom.js";
import { RaceView } from "./race.js";
import { textOf } from "./reply.js";
import { ReplyView } from "./reply_view.js";
import { editKey, keepUnsent, unsentText } from "./unsent.js";

export class TurnView {
  #turn;
  #actions;
  #answer;
  #state;
  #neighbours = [];
  #prompt = element("div", { className: "prompt" });
  #edit = button("Edit", () => this.#openEditor(this.#turn.prompt).focus(), { className: "needs-idle" });
  #count = element("span");
  #arrows = [
    ["‹", "Previous version"],
    ["›", "Next version"],
  ].map(([arrow, ariaLabel], side) =>
    button(arrow, () => this.#actions.showVersion(this.#neighbours[side], side), { ariaLabel, title: ariaLabel }),
  );
  #versions = element("span", { className: "versions" }, this.#arrows[0], this.#count, this.#arrows[1]);

  /** `actions` has askAgain(turn, editedPrompt) and showVersion(turn, side), where side 0 is the previous one. */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.#answer = turn.plain ? new RaceView() : new ReplyView();
    this.#prompt.append(turn.prompt);
    const copy = copyButton("Copy", () => textOf(turn.reply));
    const retry = button("Retry", () => actions.askAgain(turn), { className: "needs-idle" });
    const buttons = element("div", { className: "actions" }, this.#versions, copy, retry, this.#edit);
    this.node = element("article", { className: "turn" }, this.#prompt, this.#answer.node, buttons);
    if (unsentText(editKey(turn))) this.#openEditor(unsentText(editKey(turn)));
  }

  /** `versions` are the turn and its siblings. `place` is "here" or "elsewhere" while it runs in this or another tab. */
  update(versions, place) {
    const turn = this.#turn;
    const index = versions.indexOf(turn);
    this.#neighbours = [versions[index - 1], versions[index + 1]];
    const lanes = [turn.reply, turn.plain].flatMap((reply) => [reply?.tokens.length, reply?.ending, reply?.error]);
    const state = JSON.stringify([index, versions.length, place, lanes, turn.reply.awaitedModel]);
    if (state === this.#state) return;
    this.#state = state;
    this.#versions.hidden = versions.length < 2;
    this.#count.textContent = `${index + 1}/${versions.length}`;
    this.#arrows.forEach((arrow, side) => (arrow.disabled = !this.#neighbours[side]));
    this.#prompt.classList.toggle("refused", Boolean(turn.reply.isRefused));
    this.#answer.update(turn.plain ? turn : turn.reply, place);
  }

  focusArrow(side) {
    this.#arrows[this.#arrows[side].disabled ? 1 - side : side].focus();
  }

  focusEditor() {
    this.node.querySelector(".editor textarea")?.focus();
  }

  replayIfRaced() {
    if (this.#turn.plain?.stats) this.#answer.replay();
  }

  /** The editor's text counts as unsent until its reply has begun, so an edit that fails is still there. */
  #openEditor(value) {
    const key = editKey(this.#turn);
    const field = element("textarea", {
      value,
      ariaLabel: "Edited message",
      oninput: () => keepUnsent(key, field.value),
    });
    const cancel = () => {
      keepUnsent(key, "");
      form.replaceWith(this.#prompt);
      this.#edit.hidden = false;
      this.#edit.focus();
    };
    const send = element("button", { className: "primary needs-idle" }, "Send edit");
    const form = element("form", { className: "editor" }, field, send, button("Cancel", cancel));
    form.onsubmit = (event) => {
      event.preventDefault();
      keepUnsent(key, field.value);
      if (field.value.trim()) this.#actions.askAgain(this.#turn, field.value);
    };
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      else if (takeEnter(event)) form.requestSubmit();
    };
    this.#prompt.replaceWith(form);
    this.#edit.hidden = true;
    return field;
  }
}
