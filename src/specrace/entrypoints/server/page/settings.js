// The settings form. It is kept in localStorage, except for the API key, which lasts only as long as the tab.

import { byId } from "./dom.js";

const SETTINGS = "specrace.settings.v1";
const KEY = "specrace.key";
const form = byId("settings").querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const valueProperty = (field) => (field.type === "checkbox" ? "checked" : "value");

export const apiKey = () => byId("api-key").value.trim();
export const systemPrompt = () => form.elements.system.value.trim();

/** Return the fields of a request that the user has set. */
export function samplingFields() {
  const numbers = fields.filter((field) => field.type === "number" && field.value !== "");
  const result = Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber]));
  return form.elements.think.checked ? result : { ...result, reasoning_effort: "none" };
}

export function showModelDefaults(model) {
  for (const [name, value] of Object.entries(model.default_sampling ?? {})) {
    form.elements[name]?.setAttribute("placeholder", value ?? "");
  }
  byId("thinking").hidden = !model.has_thinking_switch;
}

export function openSettings({ atKey = false } = {}) {
  byId("settings").showModal();
  if (atKey) byId("api-key").focus();
}

function applyLook() {
  document.documentElement.dataset.theme = form.elements.theme.value;
  document.body.classList.toggle("tinted", form.elements.tint.checked);
}

form.addEventListener("input", () => {
  applyLook();
  const values = fields.map((field) => [field.name, field[valueProperty(field)]]);
  localStorage.setItem(SETTINGS, JSON.stringify(Object.fromEntries(values)));
  sessionStorage.setItem(KEY, apiKey());
});
byId("settings").addEventListener("cancel", (event) => form.reportValidity() || event.preventDefault());

const stored = JSON.parse(localStorage.getItem(SETTINGS)) ?? {};
for (const field of fields.filter(({ name }) => name in stored)) field[valueProperty(field)] = stored[field.name];
byId("api-key").value = sessionStorage.getItem(KEY) ?? "";
applyLook();
