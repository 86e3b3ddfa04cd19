// Shows one reply: its folded reasoning, its text, and how the drafter did.

import { button, counted, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { textOf, tokensPerCall, tokensPerSecond } from "./reply.js";
import { showRound } from "./round_view.js";
import { labelOf } from "./tinting.js";

const ENDINGS = {
  length: "The reply reached its limit of tokens.",
  stopped: "You stopped this reply.",
  null: "This reply is not complete.",
};

export class ReplyView {
  #reply;
  #reasoning = new MarkdownView("reasoning");
  #content = new MarkdownView("content");
  #summary = element("summary");
  #fold = element("details", { className: "reasoning" }, this.#summary, this.#reasoning.node);
  #note = element("p", { className: "note" });
  #figures = element("span", { className: "figures" });
  #rounds = button("Rounds", () => showRound(this.#reply, 0));
  #footer = element("div", { className: "statistics" }, this.#figures, this.#rounds);
  #text = element("div", { className: "text" }, this.#fold, this.#content.node, this.#note);
  node = element("div", { className: "reply", onclick: (event) => this.#onClick(event) }, this.#text, this.#footer);

  update(reply, isRunning) {
    this.#reply = reply;
    const wasAtEnd = this.#text.scrollHeight - this.#text.scrollTop - this.#text.clientHeight < 40;
    this.#reasoning.update(reply.tokens);
    this.#content.update(reply.tokens);
    this.#fold.hidden = !textOf(reply, "reasoning").trim();
    this.#summary.textContent = isRunning && !textOf(reply) ? "Thinking…" : "Reasoning";
    this.#note.textContent = noteOn(reply, isRunning);
    this.#note.classList.toggle("failure", reply.ending === "failed");
    this.#footer.hidden = !reply.rounds.length;
    if (reply.rounds.length) this.#figures.replaceChildren(...figuresOf(reply));
    if (wasAtEnd) this.#text.scrollTop = this.#text.scrollHeight; // In a race, the text scrolls within its lane.
  }

  #onClick({ target }) {
    const span = target.closest("[data-token]");
    if (!span || target.closest("a") || !getSelection().isCollapsed || !this.#reply.rounds.length) return;
    const index = this.#reply.rounds.findLastIndex((round) => round.start <= Number(span.dataset.token));
    showRound(this.#reply, Math.max(index, 0)); // The first token comes with the prompt, and is the first round's root.
  }
}

function noteOn(reply, isRunning) {
  if (isRunning && !reply.ending) return reply.tokens.length ? "" : "Reading the prompt…";
  return reply.error ?? ENDINGS[reply.ending] ?? "";
}

function figuresOf(reply) {
  const guessed = Map.groupBy(reply.tokens.filter((token) => token.source), (token) => token.source);
  const legend = [...guessed].map(([kind, tokens]) => {
    const entry = element("span", { className: "legend" }, `${tokens.length} from ${labelOf(kind)}`);
    entry.dataset.source = kind;
    return entry;
  });
  return [
    element("strong", {}, `${tokensPerSecond(reply).toFixed(1)} tokens/s`),
    element("strong", {}, `${tokensPerCall(reply).toFixed(2)} tokens per call`),
    element("span", {}, counted(reply.tokens.length, "token")),
    ...legend,
    element("span", {}, `seed ${reply.seed}`),
  ];
}
