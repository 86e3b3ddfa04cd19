// A race: one prompt and seed, answered with drafts and then without, and replayed side by side.

import { button, element } from "./dom.js";
import { perFrame } from "./drawing.js";
import { fillReply, replyAt, secondsOf } from "./reply.js";
import { ReplyView } from "./reply_view.js";
import { verdictOn } from "./verdict.js";

const DEFAULT_MAX_TOKENS = 256;

/** With `reuse: false`, a run gains nothing from the prefix cache, or from what lookup remembers of other replies. */
export async function runRace(turn, fields, options) {
  const common = { max_tokens: DEFAULT_MAX_TOKENS, ...fields, reuse: false };
  turn.expectsSameText = options.model.keeps_text || fields.temperature === 0;
  await fillReply(turn.reply, common, options);
  await fillReply(turn.plain, { ...common, seed: turn.reply.seed, speculative: false }, options);
}

export class RaceView {
  #turn;
  #replayStartedAt = null;
  #requestFrame = perFrame(() => this.#drawReplay());
  #lanes = [newLane("With drafts"), newLane("Without drafts")];
  #verdict = element("p", { className: "verdict" });
  #replay = button("Replay", () => {
    this.node.scrollIntoView({ block: "nearest" });
    this.replay();
  });
  node = element(
    "div",
    { className: "race" },
    element("div", { className: "lanes" }, ...this.#lanes.map((lane) => lane.node)),
    element("div", { className: "result" }, this.#verdict, this.#replay),
  );

  update(turn, place) {
    this.#turn = turn;
    const isComplete = Boolean(turn.plain.stats);
    this.#replay.hidden = !isComplete;
    const progress = place ? "The two runs take turns, and are then replayed together." : "The race was not finished.";
    this.#verdict.replaceChildren(...(isComplete ? verdictOn(turn) : [progress]));
    this.#lanes[1].view.node.hidden = !turn.reply.stats; // The second run has not begun.
    if (this.#replayStartedAt === null)
      [turn.reply, turn.plain].forEach((reply, index) => this.#show(index, reply, place));
  }

  replay() {
    this.#replayStartedAt = performance.now();
    this.#requestFrame();
  }

  #drawReplay() {
    const runs = [this.#turn.reply, this.#turn.plain];
    const seconds = (performance.now() - this.#replayStartedAt) / 1000;
    runs.forEach((run, index) => this.#show(index, replyAt(run, seconds), "here"));
    if (seconds <= Math.max(...runs.map(secondsOf)) && this.node.isConnected) this.#requestFrame();
    else this.#replayStartedAt = null;
  }

  #show(index, reply, place) {
    const lane = this.#lanes[index];
    const state = `${reply.tokens.length} ${reply.ending} ${reply.error} ${reply.awaitedModel} ${place}`;
    if (lane.state === state) return;
    lane.state = state;
    lane.view.update(reply, place);
    lane.clock.textContent = `${secondsOf(reply).toFixed(2)} s`;
    const whole = [this.#turn.reply, this.#turn.plain][index].stats ?? this.#turn.reply.stats;
    lane.progress.value = reply.tokens.length / (whole?.new_tokens ?? Infinity);
  }
}

function newLane(title) {
  const [view, clock, progress] = [new ReplyView(), element("span"), element("progress", { ariaLabel: title })];
  const node = element("section", { ariaLabel: title }, element("h3", {}, title, clock), progress, view.node);
  return { view, clock, progress, node };
}
