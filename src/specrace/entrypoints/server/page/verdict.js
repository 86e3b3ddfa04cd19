// Says what a finished race has shown. It gives a speed-up only where drafting can account for the difference.

import { counted, element } from "./dom.js";
import { tokensPerCall, tokensPerSecond } from "./reply.js";

const TIMING_NOISE = 1.1;

/** Return the verdict's nodes and strings. */
export const verdictOn = (turn) => [...onSpeed(turn), " ", onTexts(turn)];

function onSpeed({ reply, plain }) {
  const { drafted_tokens: numGuesses, accepted_tokens: numAccepted, plan } = reply.stats;
  const numShared = (reply.stats.shared_calls ?? 0) + (plain.stats.shared_calls ?? 0);
  const sharing = numShared ? ` The machine was shared with other requests in ${counted(numShared, "call")}.` : "";
  const noFigure = (headline, reason) => [element("b", {}, headline), ` ${reason}${sharing}`];
  if (!reply.rounds.length || !plain.rounds.length)
    return noFigure("Too short to time.", "A run ended with its first token.");
  if (!numGuesses) return noFigure("Nothing was drafted,", `so any difference in speed is noise. ${whyNoDrafts(plan)}`);
  if (numShared) return noFigure("No fair comparison.", "A race needs an idle server.");
  if (!numAccepted)
    return noFigure(
      "Drafts gained nothing.",
      `The target checked ${counted(numGuesses, "guess", "guesses")} and accepted none.`,
    );

  const speedUp = (options) => tokensPerSecond(reply, options) / tokensPerSecond(plain, options);
  // A call with guesses is never cheaper than one without, so the tokens per call bound the true speed-up.
  const excess = ` Drafts explain at most ${tokensPerCall(reply).toFixed(2)}×, so something else slowed the run without them.`;
  return [
    element("strong", {}, `${speedUp().toFixed(2)}× the speed`),
    ` (${speedUp({ withPrompt: true }).toFixed(2)}× with the prompt).`,
    speedUp() > TIMING_NOISE * tokensPerCall(reply) ? excess : "",
  ];
}

/** `plan` has the engine's choice, a colon and its reason. Where drafting was on, the reason only gives measurements. */
function whyNoDrafts(plan) {
  const reason = plan.slice(plan.indexOf(": ") + 2);
  const wasDraftingOn = /^(a target call takes|the first round measures)/.test(reason);
  return `Why: ${wasDraftingOn ? "the drafter had no guess that was worth checking" : reason}.`;
}

function onTexts({ reply, plain, expectsSameText }) {
  const longer = reply.tokens.length > plain.tokens.length ? reply : plain;
  const difference = longer.tokens.findIndex((_, index) => reply.tokens[index]?.id !== plain.tokens[index]?.id);
  const finding =
    difference < 0
      ? `The texts are identical: all ${reply.tokens.length} tokens.`
      : `The texts differ from token ${difference + 1} on.`;
  if (reply.stats.lossy)
    return `${finding} This server's rule is lossy: it keeps neither the text nor the distribution.`;
  if (expectsSameText === false) return `${finding} This server's rule keeps the distribution but not the text.`;
  return difference < 0
    ? element("span", { className: "same" }, `✓ ${finding}`)
    : element("span", { className: "failure" }, `✗ ${finding}`);
}
