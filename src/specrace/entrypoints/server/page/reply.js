// A reply, and the figures that follow from it. It holds the server's trace: `tokens`, `rounds` and, once it is
// complete, `stats`. `ending` is null until it ends, and then "stop", "length", "full" (the model's context is), "stopped",
// "interrupted" or "failed". A failed reply has an `error`, and `isRefused` if the server would not take the message.
// Until its first token, a reply whose model had to be loaded names that model in `awaitedModel`.

import { streamChat } from "./api.js";

export const newReply = () => ({ tokens: [], rounds: [], stats: null, seed: null, ending: null, error: null });

export const textOf = (reply, part = "content") => reply.tokens.map((token) => token[part]).join("");

/** The first ending counts. For example, a reply that is stopped then also loses its connection. */
export function endReply(reply, ending, error = null) {
  if (!reply.ending) Object.assign(reply, { ending, error });
}

/** Fill a reply from the server. If that fails, the reply keeps what has arrived, and the error is thrown. */
export async function fillReply(reply, fields, { model, prompt, signal, onProgress }) {
  try {
    for await (const {
      seed,
      choices: [{ trace, finish_reason }],
    } of streamChat(fields, signal)) {
      reply.tokens.push(...trace.tokens);
      reply.rounds.push(...trace.rounds);
      Object.assign(reply, { seed, stats: trace.stats });
      const isFull = finish_reason === "length" && reply.tokens.length !== fields.max_tokens;
      if (finish_reason) reply.ending = isFull ? "full" : finish_reason;
      onProgress();
    }
  } catch (error) {
    if (error.code === "context_length_exceeded") error.message = overflowMessage(fields.messages, prompt, model);
    reply.isRefused = [400, 413].includes(error.status);
    endReply(reply, "failed", error.message);
    throw error;
  }
}

/** Blame the longest of the system prompt, the earlier messages and the user's new `prompt`. */
function overflowMessage(messages, prompt, model) {
  const size = model.max_model_len ? ` of ${model.max_model_len.toLocaleString("en")} tokens` : "";
  const context = `the model's context${size}`;
  const systemSize = messages[0].role === "system" ? messages[0].content.length : 0;
  const earlierSize = messages.reduce((total, { content }) => total + content.length, 0) - systemSize - prompt.length;
  if (systemSize > Math.max(earlierSize, prompt.length))
    return `The system prompt leaves too little of ${context}. Shorten it in Settings.`;
  if (earlierSize > prompt.length) return `This chat is full: it has outgrown ${context}. Start a new chat.`;
  if (earlierSize)
    return `This message is too long for what the chat leaves of ${context}. Shorten it, or start a new chat.`;
  return `This message is too long for ${context}. Shorten it.`;
}

/** The times are the engine's, from the first token on, so neither the network nor the page adds to them. */
export const secondsOf = (reply) => reply.rounds.reduce((total, round) => total + round.elapsed_s, 0);

/** The first token comes with the prompt, so it counts only if the prompt's time does. */
export const tokensPerSecond = (reply, { withPrompt = false } = {}) =>
  withPrompt
    ? reply.tokens.length / (secondsOf(reply) + reply.stats.prefill_s)
    : (reply.tokens.length - 1) / secondsOf(reply);

export const tokensPerCall = (reply) => (reply.tokens.length - 1) / reply.rounds.length;

/** Return a complete reply as it stood some seconds after its first token. */
export function replyAt(reply, seconds) {
  let elapsed = 0;
  const next = reply.rounds.findIndex((round) => (elapsed += round.elapsed_s) > seconds);
  if (next < 0) return reply;
  const tokens = reply.tokens.slice(0, reply.rounds[next].start);
  return { ...newReply(), seed: reply.seed, tokens, rounds: reply.rounds.slice(0, next) };
}
