// Fetches the card of the served model, and shows what it says.

import { fetchModel } from "./api.js";
import { byId } from "./dom.js";
import { showKeyError, showModelDefaults } from "./settings.js";

/** Every reply calls this first, because the server may have been restarted with another model or rule. */
export async function refreshModel(signal) {
  const model = await fetchModel(signal);
  const caveat = model.keeps_text ? "" : ", under a rule that may change a seed's text";
  const drafter = model.drafter ? `drafted by ${model.drafter}${caveat}` : "with no drafter";
  byId("model").textContent = byId("model").title = `${model.id}, ${drafter}`;
  byId("promise").hidden = !model.keeps_text;
  showModelDefaults(model);
  showKeyError("");
  return model;
}
