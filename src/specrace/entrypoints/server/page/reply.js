// A reply, and the figures that follow from it. It holds the server's trace: `tokens`, `rounds` and, once it is
// complete, `stats`. `ending` is null until it ends, and then "stop", "length", "stopped" or "failed".

import { streamChat } from "./api.js";

export const newReply = () => ({ tokens: [], rounds: [], stats: null, seed: null, ending: null, error: null });

export const textOf = (reply, part = "content") => reply.tokens.map((token) => token[part]).join("");

/** Fill a reply from the server. If that fails, the reply keeps what has arrived, and the error is returned. */
export async function fillReply(reply, fields, signal, onChange) {
  try {
    for await (const { seed, choices: [{ trace, finish_reason }] } of streamChat(fields, signal)) {
      reply.tokens.push(...trace.tokens);
      reply.rounds.push(...trace.rounds);
      Object.assign(reply, { seed, stats: trace.stats, ending: finish_reason });
      onChange();
    }
    return null;
  } catch (error) {
    if (!reply.ending) Object.assign(reply, signal.aborted ? { ending: "stopped" } : { ending: "failed", error: error.message });
    return error;
  }
}

/** The times are the engine's, from the first token on, so neither the network nor the page adds to them. */
export const secondsOf = (reply) => reply.rounds.reduce((total, round) => total + round.elapsed_s, 0);

export const tokensPerSecond = (reply) => (reply.tokens.length - 1) / secondsOf(reply);

export const tokensPerCall = (reply) => (reply.tokens.length - 1) / reply.rounds.length;

/** Return a complete reply as it stood some seconds after its first token. */
export function replyAt(reply, seconds) {
  let elapsed = 0;
  const next = reply.rounds.findIndex((round) => (elapsed += round.elapsed_s) > seconds);
  if (next < 0) return reply;
  const tokens = reply.tokens.slice(0, reply.rounds[next].start);
  return { ...newReply(), seed: reply.seed, tokens, rounds: reply.rounds.slice(0, next) };
}

/** Return the messages that put a chat's last prompt to the model. An earlier turn without an answer is left out. */
export function messagesOf(turns, system) {
  const answered = turns.slice(0, -1).filter((turn) => textOf(turn.reply));
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...answered.flatMap(({ prompt, reply }) => [
      { role: "user", content: prompt },
      { role: "assistant", content: textOf(reply) },
    ]),
    { role: "user", content: turns.at(-1).prompt },
  ];
}
