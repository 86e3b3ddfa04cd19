// The page's requests. Their paths are relative, so the server may sit under a proxy's prefix.

import { apiKey } from "./settings.js";

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", authorization: `Bearer ${apiKey()}` };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const cause = response.status === 401 ? "it needs its API key, which goes into Settings" : body?.error?.message;
  throw new ServerError(`The server refused: ${cause ?? `status ${response.status}`}.`, response.status);
}

export async function fetchModel() {
  return (await (await call("v1/models")).json()).data[0];
}

/** Yield the pieces of a streamed chat completion, each with its trace. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, trace: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("The server went away before the reply was complete.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const piece = JSON.parse(data);
      if (piece.error) throw new ServerError(`The reply failed: ${piece.error.message}.`);
      yield piece;
    }
  }
}
