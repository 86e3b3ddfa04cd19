// Finds the model's tokens in rendered Markdown, and wraps each in a span that names its source.
//
// An "owned text" is {text, owners}, with the index of a model's token for each of its UTF-16 units. marked gives no
// offsets, but each of its nodes has its `raw` source, and the children's follow each other within the parent's.

import { element } from "./dom.js";
import DOMPurify from "./vendor/dompurify.js";

export const labelOf = (source) => (source === "model" ? "draft model" : source);

// For each kind of node, the marks that its content could be mistaken for. For example, "1. 1 apple" shows the second 1.
const MARKS = {
  list_item: /^\s*(\d+[.)]|[-+*])/g,
  blockquote: /^[ \t]*>/gm,
  heading: /^\s*#+(?=\s)/g,
  code: /^\s*(```|~~~).*\n?/g,
  codespan: /^`+/g,
  strong: /^../g,
  em: /^./g,
  del: /^~~/g,
  link: /^(!?\[|<)/g,
};
const ENTITY = /&#?\w+;/g;

/** Reads parts of an owned text, in order. */
export class Cursor {
  #source;
  #position = 0;

  constructor(source) {
    this.#source = source;
  }

  /** Return `text` with its owners. The source may have more between its characters, and other white space. */
  take(text) {
    const { text: source, owners } = this.#source;
    if (source.startsWith(text, this.#position))
      return { text, owners: owners.slice(this.#position, (this.#position += text.length)) };
    const found = [];
    for (const [, spaces, character] of text.matchAll(/([ \t]*)([^ \t]|$)/g)) {
      const index = source.indexOf(character, this.#position);
      const isFound = index >= 0 && !(character === "\n" && source.slice(this.#position, index).trim());
      const end = isFound ? index : this.#position;
      for (let offset = -spaces.length; offset < character.length; offset++) {
        found.push(owners[Math.max(end + offset, this.#position)] ?? owners.at(-1));
      }
      if (isFound) this.#position = index + character.length;
    }
    return { text, owners: found };
  }
}

const joined = (parts) => ({
  text: parts.map(({ text }) => text).join(""),
  owners: parts.flatMap(({ owners }) => owners),
});

/** Replace each match of a global pattern. What replaces it belongs to the owner of its first character. */
function replaced(source, pattern, replacementFor) {
  const slice = (start, end) => ({ text: source.text.slice(start, end), owners: source.owners.slice(start, end) });
  const parts = [];
  let end = 0;
  for (const { 0: match, index } of source.text.matchAll(pattern)) {
    const text = replacementFor(match);
    const owners = Array(text.length).fill(source.owners[index]);
    parts.push(slice(end, index), text === match ? slice(index, index + text.length) : { text, owners });
    end = index + match.length;
  }
  return joined([...parts, slice(end)]);
}

const decoded = (entity) => DOMPurify.sanitize(`<p>${entity}</p>`, { RETURN_DOM_FRAGMENT: true }).textContent;

/** Return the owned text that one of marked's nodes shows, given its owned source. */
export function shownText(node, source) {
  const marks = node.codeBlockStyle === "indented" ? null : MARKS[node.type];
  const cursor = new Cursor(marks ? replaced(source, marks, () => "") : source);
  const shownBy = (children, within) => joined(children.map((child) => shownText(child, within.take(child.raw))));
  if (node.type === "table") {
    const lines = node.raw.split(/(?<=\n)/).map((line) => new Cursor(cursor.take(line)));
    lines.splice(1, 1); // The line of dashes shows nothing.
    return joined(
      [node.header, ...node.rows].flatMap((cells, row) => cells.map((cell) => shownBy(cell.tokens, lines[row]))),
    );
  }
  if (node.items ?? node.tokens) return shownBy(node.items ?? node.tokens, cursor);
  if (node.type === "text") return replaced(source, ENTITY, decoded);
  if (node.type === "checkbox") return { text: node.checked ? "☑" : "☐", owners: source.owners.slice(0, 1) };
  if (["formula", "blockFormula"].includes(node.type)) return source;
  return cursor.take(node.text ?? "");
}

/** Wrap the text under `root`, which is the owned text `shown` but for white space. */
export function tint(root, shown, tokens) {
  const cursor = new Cursor(shown);
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes.filter(({ data }) => !/^\n+$/.test(data))) {
    const { owners } = cursor.take(node.data);
    const spans = document.createDocumentFragment();
    for (let start = 0, end = 1; start < owners.length; end++) {
      if (owners[end] === owners[start] && end < owners.length) continue;
      spans.append(tokenSpan(node.data.slice(start, end), owners[start], tokens[owners[start]]));
      start = end;
    }
    node.replaceWith(spans);
  }
}

function tokenSpan(text, index, token) {
  if (!token) return text;
  const { source } = token;
  const span = element("span", source ? { title: `Guessed by: ${labelOf(source)}` } : {}, text);
  Object.assign(span.dataset, { token: index }, source && { source });
  return span;
}
