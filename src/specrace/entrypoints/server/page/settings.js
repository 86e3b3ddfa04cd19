// The settings form. All tabs share it through localStorage, except for the API key, which lasts as long as its tab.

import { byId } from "./dom.js";

const SETTINGS = "specrace.settings.v1";
const KEY = "specrace.key";
const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
// A field of type "number" drops the keys that it does not expect, which makes 7 of "0,7". So these fields hold text.
const numberFields = fields.filter((field) => field.inputMode);
const valueProperty = (field) => (field.type === "checkbox" ? "checked" : "value");
const storedValues = () => JSON.parse(localStorage.getItem(SETTINGS)) ?? {};
let shownModel = {};

export const apiKey = () => byId("api-key").value.trim();
export const systemPrompt = () => form.elements.system.value.trim();

/** Return the sampling fields of a request: the user's, and for the rest those that the server suggests for a chat. */
export function samplingFields(model) {
  const given = numberFields.filter((field) => field.value.trim()).map((field) => [field.name, numberIn(field)]);
  const skipsThinking = model.has_thinking_switch && !form.elements.think.checked;
  return { ...model.chat_sampling, ...Object.fromEntries(given), ...(skipsThinking && { reasoning_effort: "none" }) };
}

export function showModelDefaults(model) {
  shownModel = model;
  for (const [name, value] of Object.entries(model.chat_sampling ?? {}))
    form.elements[name]?.setAttribute("placeholder", value ?? "");
  byId("thinking").hidden = !model.has_thinking_switch;
  apply();
}

export function openSettings() {
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
}

/** Return whether every field is valid. If one is not, the user is shown which, and why. */
export function checkSettings() {
  if (!form.checkValidity()) openSettings();
  return form.reportValidity();
}

export function showKeyError(message) {
  byId("key-error").textContent = message;
  byId("api-key").ariaInvalid = String(Boolean(message));
}

export function askForKey(message) {
  showKeyError(message);
  openSettings();
  byId("api-key").focus();
  byId("api-key").select();
  byId("key").scrollIntoView({ block: "nearest" });
}

/** A decimal may have a point or a comma. A whole number has neither, as "1.000" and "1,000" mean different things. */
function numberIn(field) {
  const text = field.value.trim().normalize("NFKC");
  const pattern = field.inputMode === "decimal" ? /^(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i : /^\d+(e\d+)?$/i;
  return pattern.test(text) ? Number(text.replace(",", ".")) : NaN;
}

function problemWith(field) {
  const [value, min, max] = [numberIn(field), Number(field.min), Number(field.max || Number.MAX_SAFE_INTEGER)];
  if (!field.value.trim() || (min <= value && value <= max)) return "";
  const range = field.max || value > max ? `from ${min} to ${max}` : `of ${min} or more`;
  return field.inputMode === "decimal" ? `Enter a number ${range}.` : `Enter a whole number ${range}, in digits only.`;
}

function apply() {
  document.documentElement.dataset.theme = form.elements.theme.value;
  document.body.classList.toggle("tinted", form.elements.tint.checked);
  for (const field of numberFields) field.setCustomValidity(problemWith(field));
  const sampling = samplingFields(shownModel);
  const isOff = ({ name }) => sampling[name] === { top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1 }[name];
  const parts = numberFields
    .filter((field) => field.name in sampling && !isOff(field))
    .map((field) => {
      const label = field.labels[0].textContent.trim().toLowerCase();
      return `${label} ${field.validity.valid ? sampling[field.name] : "not valid"}`;
    });
  byId("sampling").textContent = parts.join(", ");
}

function load() {
  const stored = storedValues();
  for (const field of fields.filter(({ name }) => name in stored)) field[valueProperty(field)] = stored[field.name];
  apply();
}

form.addEventListener("input", ({ target }) => {
  apply();
  if (target === byId("api-key")) {
    sessionStorage.setItem(KEY, apiKey());
    showKeyError("");
  } else {
    localStorage.setItem(SETTINGS, JSON.stringify({ ...storedValues(), [target.name]: target[valueProperty(target)] }));
  }
});
dialog.addEventListener("cancel", (event) => form.reportValidity() || event.preventDefault());
addEventListener("storage", ({ key }) => key === SETTINGS && load());

byId("api-key").value = sessionStorage.getItem(KEY) ?? "";
load();
