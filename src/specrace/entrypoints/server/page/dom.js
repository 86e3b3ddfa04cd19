// Helpers that build elements. A string always becomes a text node, so nothing here is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function copyButton(label, getText) {
  const node = button(label, () => {
    // navigator.clipboard is missing where the page comes over plain HTTP from another machine. A copy event works there too.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", getText(node));
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    node.textContent = document.execCommand("copy") ? "Copied" : "Could not copy";
    document.removeEventListener("copy", fill);
    setTimeout(() => (node.textContent = label), 1500);
  });
  return node;
}

export const counted = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;

export function showNotice(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

/** Enter sends a message. With Shift, on a touch screen or in an input method, it keeps its usual meaning. */
export function takeEnter(event) {
  const sends =
    event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
  if (sends) event.preventDefault();
  return sends;
}
