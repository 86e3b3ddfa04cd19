// Runs replies, at most one for each chat, saves them as they come, and knows which ones run in other tabs.

import { messagesOf } from "./chat.js";
import * as store from "./chat_store.js";
import { refreshModel } from "./model.js";
import { runRace } from "./race.js";
import { endReply, fillReply } from "./reply.js";
import { samplingFields, systemPrompt } from "./settings.js";
import { onOtherTab, tellOtherTabs } from "./tabs.js";

const SAVE_EVERY_MS = 1000;

export const runs = new Map(); // This tab's runs, by their chat's id.
export const turnsInOtherTabs = new Map(); // The chat's id for each turn that runs in another tab, by the turn's id.
export const changes = new EventTarget(); // Its "change" event says that a run has begun, advanced or ended.
const notify = () => changes.dispatchEvent(new Event("change"));

export class Run {
  #controller = new AbortController();
  #savedAt = -Infinity;
  #saveTimer = null;
  #onKept;

  /** A tentative turn, as a new version is, is kept only once its reply has a token. `onKept` is then called. */
  constructor(chat, turn, { isTentative = false, onKept = () => {} } = {}) {
    Object.assign(this, { chat, turn, isKept: !isTentative });
    this.#onKept = onKept;
  }

  /** Fill the turn's reply, or both of its race's. Return the error that ended the run, if one did. */
  async complete() {
    const { chat, turn } = this;
    runs.set(chat.id, this);
    tellOtherTabs("running", chat.id, turn.id);
    if (this.isKept) store.saveChoices(chat);
    this.#onProgress();
    const error = await this.#fill().then(
      () => null,
      (error) => error,
    );
    await this.#save();
    runs.delete(chat.id);
    tellOtherTabs("ended", chat.id, turn.id);
    if (!this.isKept) chat.turns.delete(turn.id);
    notify();
    return error;
  }

  /** The `ending` is "stopped" if the user asked for it, and "interrupted" if the page is going away. */
  stop(ending = "stopped") {
    endReply(this.turn.reply.ending && this.turn.plain ? this.turn.plain : this.turn.reply, ending);
    this.#controller.abort();
  }

  get isStopped() {
    return this.#controller.signal.aborted;
  }

  async #save() {
    clearTimeout(this.#saveTimer);
    [this.#savedAt, this.#saveTimer] = [performance.now(), null];
    if (this.isKept) await store.saveTurn(this.turn);
  }

  async #fill() {
    const { chat, turn } = this;
    const { signal } = this.#controller;
    const model = await refreshModel(signal).catch((error) => {
      endReply(turn.reply, "failed", error.message);
      throw error;
    });
    const messages = messagesOf(chat.pathTo(turn), systemPrompt());
    const fields = { ...samplingFields(model), model: model.id, messages };
    if (!model.is_loaded) turn.reply.awaitedModel = model.id;
    notify();
    const options = { model, prompt: turn.prompt, signal, onProgress: () => this.#onProgress() };
    await (turn.plain ? runRace(turn, fields, options) : fillReply(turn.reply, fields, options));
  }

  #onProgress() {
    if (this.turn.reply.awaitedModel) {
      delete this.turn.reply.awaitedModel;
      refreshModel().catch(() => {}); // The card names the drafter now. If this fails, the next reply says why.
    }
    if (!this.isKept && this.turn.reply.tokens.length) {
      this.isKept = true;
      store.saveChoices(this.chat);
      this.#onKept();
    }
    const delay = this.#savedAt + SAVE_EVERY_MS - performance.now();
    if (this.isKept) this.#saveTimer ??= setTimeout(() => this.#save(), delay);
    notify();
  }
}

function askWhatRuns() {
  turnsInOtherTabs.clear(); // A tab that crashed never said that its reply had ended.
  tellOtherTabs("asking");
  notify();
}

onOtherTab("asking", () => runs.forEach(({ chat, turn }) => tellOtherTabs("running", chat.id, turn.id)));
onOtherTab("running", (chatId, turnId) => {
  turnsInOtherTabs.set(turnId, chatId);
  notify();
});
onOtherTab("ended", (_, turnId) => {
  turnsInOtherTabs.delete(turnId);
  notify();
});
document.addEventListener("visibilitychange", () => document.hidden || askWhatRuns());
askWhatRuns();

// A browser cuts the connections of a page that is about to be left, which would look like a failure of the server.
for (const name of ["beforeunload", "pagehide"]) {
  addEventListener(name, () => {
    for (const run of runs.values()) {
      run.stop("interrupted");
      if (run.isKept) store.leaveBehind(run.turn);
      tellOtherTabs("ended", run.chat.id, run.turn.id);
    }
  });
}
