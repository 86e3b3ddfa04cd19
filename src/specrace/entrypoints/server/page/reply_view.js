// Shows one reply: its folded reasoning, its text, and how the drafter did.

import { button, counted, element } from "./dom.js";
import { followingEnd } from "./drawing.js";
import { MarkdownView } from "./markdown.js";
import { textOf, tokensPerCall, tokensPerSecond } from "./reply.js";
import { showRound } from "./round_view.js";
import { labelOf } from "./tinting.js";

const CUT_OFF = "This reply was cut off when its page was reloaded or closed.";
const ENDINGS = {
  length: "The reply reached its limit of tokens.",
  full: "This chat is full: the reply reached the end of the model's context. Start a new chat.",
  stopped: "You stopped this reply.",
  interrupted: CUT_OFF,
  null: CUT_OFF, // The page did not get to save the reply's end.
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

  /** `place` is "here" or "elsewhere" while the reply runs in this or another tab, and otherwise null. */
  update(reply, place) {
    this.#reply = reply;
    // In a race, the text scrolls within its lane.
    followingEnd(this.#text, () => {
      this.#reasoning.update(reply.tokens);
      this.#content.update(reply.tokens);
      this.#fold.hidden = !textOf(reply, "reasoning").trim();
      this.#summary.textContent = place && !reply.ending && !textOf(reply) ? "Thinking…" : "Reasoning";
      this.#note.textContent = noteOn(reply, place);
      this.#note.classList.toggle("failure", ["failed", "full"].includes(reply.ending));
      this.#footer.hidden = !reply.rounds.length;
      if (reply.rounds.length) this.#figures.replaceChildren(...figuresOf(reply));
    });
  }

  #onClick({ target }) {
    const span = target.closest("[data-token]");
    if (!span || target.closest("a") || !getSelection().isCollapsed || !this.#reply.rounds.length) return;
    const index = this.#reply.rounds.findLastIndex((round) => round.start <= Number(span.dataset.token));
    showRound(this.#reply, Math.max(index, 0)); // The first token comes with the prompt, and is the first round's root.
  }
}

function noteOn(reply, place) {
  if (place === "elsewhere" && !reply.ending) return "This reply is running in another tab.";
  if (place && !reply.ending && reply.awaitedModel) return `Waiting for ${reply.awaitedModel} to load…`;
  if (place && !reply.ending) return reply.tokens.length ? "" : "Waiting for the first token…";
  if (reply.isRefused) return `${reply.error} The model has not seen this message, and follow-ups leave it out.`;
  return (
    reply.error ?? ENDINGS[reply.ending] ?? (textOf(reply).trim() ? "" : "The model ended its turn without an answer.")
  );
}

function figuresOf(reply) {
  const guessed = Map.groupBy(
    reply.tokens.filter((token) => token.source),
    (token) => token.source,
  );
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
    ...(reply.stats?.shared_calls ? [element("span", {}, "shared with other requests")] : []),
    element("span", {}, `seed ${reply.seed}`),
  ];
}
