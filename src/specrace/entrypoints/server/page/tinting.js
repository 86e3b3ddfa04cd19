// Finds the tokens in rendered Markdown, and wraps each in a span that names its source.

import { element } from "./dom.js";

export const labelOf = (source) => (source === "model" ? "draft model" : source);

/**
 * Wrap the text under `root`, which was rendered from `markdown`. `owners` has a token's index for each character.
 *
 * Rendering drops the marks but keeps the words in order, so each rendered line is looked up after the one before.
 */
export function tint(root, markdown, owners, tokens) {
  let cursor = 0;
  const ownersOf = (text) => {
    const start = markdown.indexOf(text, cursor);
    if (start >= 0) return owners.slice(start, (cursor = start + text.length));
    const pieces = text.match(text.includes("\n") ? /[^\n]+|\n/g : /\w+|\W/g);
    return pieces.length > 1 ? pieces.flatMap(ownersOf) : Array(text.length).fill(owners[cursor] ?? owners.at(-1));
  };

  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes.filter(({ data }) => data.trim())) {
    const indices = ownersOf(node.data);
    const spans = document.createDocumentFragment();
    for (let start = 0, end = 1; start < indices.length; end++) {
      if (indices[end] === indices[start] && end < indices.length) continue;
      spans.append(tokenSpan(node.data.slice(start, end), indices[start], tokens[indices[start]].source));
      start = end;
    }
    node.replaceWith(spans);
  }
}

function tokenSpan(text, index, source) {
  const span = element("span", source ? { title: `Guessed by: ${labelOf(source)}` } : {}, text);
  Object.assign(span.dataset, { token: index }, source && { source });
  return span;
}
