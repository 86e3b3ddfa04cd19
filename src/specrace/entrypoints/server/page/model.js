// Lets the user choose among the served models, and shows what the chosen one's card says.

import { fetchCard, fetchModels, ServerError } from "./api.js";
import { byId, element } from "./dom.js";
import { showKeyError, showModelDefaults } from "./settings.js";

const CHOICE = "specrace.model";
const picker = byId("model-picker");
let numRefreshes = 0;

/**
 * Return the card of the chosen model, or of the default one if the server no longer has that.
 * Every reply calls this first, because the server may have been restarted with other models or another rule.
 */
export async function refreshModel(signal) {
  const [refresh, choice] = [++numRefreshes, localStorage.getItem(CHOICE)];
  const models = await fetchModels(signal);
  const listed = models.find(({ id }) => id === choice) ?? models[0];
  if (!listed) throw new ServerError("This server has no model that can chat.");
  // The list comes first, so that the user can leave a model whose card cannot be read.
  if (refresh === numRefreshes) showList(models, listed.id);
  const model = listed.is_loaded ? listed : await fetchCard(listed.id, signal);
  if (refresh === numRefreshes) showCard(model); // The answer about an earlier choice may come last.
  return model;
}

/** Call `onChosen` when the user chooses a model, in this tab or in another. */
export function onModelChosen(onChosen) {
  picker.onchange = () => {
    localStorage.setItem(CHOICE, picker.value);
    onChosen();
  };
  addEventListener("storage", ({ key }) => key === CHOICE && onChosen());
}

function showList(models, chosenId) {
  const ids = models.map(({ id }) => id);
  if (String(ids) !== String([...picker.options].map(({ value }) => value)))
    picker.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  Object.assign(picker, { value: chosenId, hidden: ids.length < 2 });
}

function showCard(model) {
  const caveat = model.keeps_text ? "" : ", under a rule that may change a seed's text";
  const drafter = model.drafter ? `drafted by ${model.drafter}${caveat}` : "with no drafter";
  const state = model.is_loaded ? drafter : "not loaded yet";
  byId("model").textContent = byId("model").title = picker.hidden ? `${model.id}, ${state}` : state;
  byId("promise").hidden = model.keeps_text === false;
  showModelDefaults(model);
  showKeyError("");
}
