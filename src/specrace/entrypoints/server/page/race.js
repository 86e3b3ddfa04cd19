// A race: one prompt and seed, answered with drafts and then without, and replayed side by side.

import { button, element } from "./dom.js";
import { fillReply, replyAt, secondsOf } from "./reply.js";
import { ReplyView } from "./reply_view.js";

const DEFAULT_MAX_TOKENS = 256;

/** With `reuse: false`, a run gains nothing from the prefix cache, or from what lookup remembers of other replies. */
export async function runRace(turn, fields, signal, onChange) {
  const common = { max_tokens: DEFAULT_MAX_TOKENS, ...fields, reuse: false };
  const error = await fillReply(turn.reply, common, signal, onChange);
  return error ?? fillReply(turn.plain, { ...common, seed: turn.reply.seed, speculative: false }, signal, onChange);
}

export class RaceView {
  #turn;
  #frame;
  #lanes = [newLane("With drafts"), newLane("Without drafts")];
  #verdict = element("p", { className: "verdict" });
  #replay = button("Replay", () => this.replay());
  node = element(
    "div",
    { className: "race" },
    element("div", { className: "lanes" }, ...this.#lanes.map((lane) => lane.node)),
    element("div", { className: "result" }, this.#verdict, this.#replay),
  );

  update(turn, isRunning) {
    this.#turn = turn;
    cancelAnimationFrame(this.#frame);
    const isComplete = Boolean(turn.plain.stats);
    this.#show(0, turn.reply, isRunning);
    this.#show(1, turn.plain, isRunning);
    this.#lanes[1].view.node.hidden = !turn.reply.stats; // Its turn has not come.
    this.#replay.hidden = !isComplete;
    const progress = isRunning ? "The two runs take turns, so each has the whole machine." : "The race was not finished.";
    this.#verdict.replaceChildren(...(isComplete ? verdictOn(turn) : [progress]));
  }

  replay() {
    cancelAnimationFrame(this.#frame);
    const runs = [this.#turn.reply, this.#turn.plain];
    const startedAt = performance.now();
    const draw = () => {
      const seconds = (performance.now() - startedAt) / 1000;
      runs.forEach((run, index) => this.#show(index, replyAt(run, seconds), true));
      if (seconds <= Math.max(...runs.map(secondsOf))) this.#frame = requestAnimationFrame(draw);
    };
    draw();
  }

  #show(index, reply, isRunning) {
    const lane = this.#lanes[index];
    const state = `${reply.tokens.length} ${reply.ending} ${isRunning}`;
    if (lane.state === state) return;
    lane.state = state;
    lane.view.update(reply, isRunning);
    lane.clock.textContent = `${secondsOf(reply).toFixed(2)} s`;
    lane.progress.value = reply.stats ? 1 : reply.tokens.length / (this.#turn.reply.stats?.new_tokens ?? Infinity);
  }
}

function newLane(title) {
  const [view, clock, progress] = [new ReplyView(), element("span"), element("progress", { ariaLabel: title })];
  const node = element("section", { ariaLabel: title }, element("h3", {}, title, clock), progress, view.node);
  return { view, clock, progress, node };
}

function verdictOn({ reply, plain }) {
  const longer = reply.tokens.length > plain.tokens.length ? reply : plain;
  const difference = longer.tokens.findIndex((_, index) => reply.tokens[index]?.id !== plain.tokens[index]?.id);
  const check =
    difference < 0
      ? element("span", { className: "same" }, `✓ The texts are identical: all ${reply.tokens.length} tokens.`)
      : element("span", { className: "failure" }, `✗ The texts differ from token ${difference + 1} on.`);
  if (!reply.rounds.length || !plain.rounds.length) return [check];

  const speedUp = (seconds) => {
    const [drafted, undrafted] = [reply, plain].map((run) => run.tokens.length / seconds(run));
    return (drafted / undrafted).toFixed(2);
  };
  const withPrompt = speedUp((run) => secondsOf(run) + run.stats.prefill_s);
  return [element("strong", {}, `${speedUp(secondsOf)}× the speed`), ` (${withPrompt}× with the prompt). `, check];
}
