// The page's requests. Their paths are relative, so the server may sit under a proxy's prefix.

import { apiKey } from "./settings.js";

export class ServerError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function call(path, options = {}) {
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey())); // A header holds bytes, not characters.
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401)
    throw new ServerError(key ? "The API key is wrong." : "This server needs an API key.", 401);
  const error = (await response.json().catch(() => null))?.error;
  throw new ServerError(
    `The server refused: ${error?.message ?? `status ${response.status}`}.`,
    response.status,
    error?.code,
  );
}

/** Return the models that can chat, the default one first. */
export async function fetchModels(signal) {
  return (await (await call("v1/models", { signal })).json()).data.filter((model) => model.task === "text");
}

/** The list has few facts about a model that has not been loaded. Asking for the rest does not load it. */
export async function fetchCard(id, signal) {
  return (await call(`v1/models/${id.split("/").map(encodeURIComponent).join("/")}`, { signal })).json();
}

/** Yield the pieces of a streamed chat completion, each with its trace. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, trace: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("The connection to the server broke before the reply was complete.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const piece = JSON.parse(data);
      if (piece.error) throw new ServerError(`The reply failed: ${piece.error.message}.`);
      yield piece;
    }
  }
}
