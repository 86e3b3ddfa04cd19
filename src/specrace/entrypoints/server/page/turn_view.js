// Shows one turn: the user's message, the reply or the race, and the buttons that belong to them.

import { button, copyButton, element } from "./dom.js";
import { RaceView } from "./race.js";
import { textOf } from "./reply.js";
import { ReplyView } from "./reply_view.js";

export class TurnView {
  #turn;
  #answer;
  #askAgain;
  #prompt = element("div", { className: "prompt" });
  #edit = button("Edit", () => this.#startEditing(), { className: "needs-idle" });

  /** `askAgain` is called with the prompt that shall replace this turn's. */
  constructor(turn, askAgain) {
    this.#turn = turn;
    this.#askAgain = askAgain;
    this.#answer = turn.plain ? new RaceView() : new ReplyView();
    this.#prompt.append(turn.prompt);
    const copy = copyButton("Copy", () => textOf(turn.reply));
    const retry = button("Retry", () => askAgain(turn.prompt), { className: "needs-idle" });
    const actions = element("div", { className: "actions" }, copy, retry, this.#edit);
    this.node = element("article", { className: "turn" }, this.#prompt, this.#answer.node, actions);
  }

  update(isRunning) {
    this.#answer.update(this.#turn.plain ? this.#turn : this.#turn.reply, isRunning);
  }

  replayIfRaced() {
    if (this.#turn.plain?.stats) this.#answer.replay();
  }

  #startEditing() {
    const field = element("textarea", { value: this.#turn.prompt, ariaLabel: "Edited message" });
    const cancel = () => {
      form.replaceWith(this.#prompt);
      this.#edit.hidden = false;
      this.#edit.focus();
    };
    const send = element("button", { className: "primary needs-idle" }, "Send edit");
    const form = element("form", { className: "editor" }, field, send, button("Cancel", cancel));
    form.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim()) this.#askAgain(field.value);
    };
    field.onkeydown = (event) => {
      if (event.key === "Escape") cancel();
      else if (takeEnter(event)) form.requestSubmit();
    };
    this.#prompt.replaceWith(form);
    this.#edit.hidden = true;
    field.focus();
  }
}

/** Enter sends a message. With Shift, on a touch screen or in an input method, it keeps its usual meaning. */
export function takeEnter(event) {
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
  if (sends) event.preventDefault();
  return sends;
}
