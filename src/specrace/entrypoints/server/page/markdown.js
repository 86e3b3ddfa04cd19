// Shows the model's text as Markdown. HTML in it is shown as text, and an image as a link, so nothing runs or loads.

import { copyButton, element } from "./dom.js";
import { tint } from "./tinting.js";
import DOMPurify from "./vendor/dompurify.js";
import { Marked } from "./vendor/marked.js";

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image({ href, text }) {
      return this.link({ href, text, tokens: [{ type: "text", text: text || href }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const SANITISING = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  RETURN_DOM_FRAGMENT: true,
};

/** Shows one part of a reply, its "content" or its "reasoning". Only the blocks that have changed are drawn again. */
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #part;
  #drawn = [];

  constructor(part) {
    this.#part = part;
  }

  update(tokens) {
    const texts = tokens.map((token) => token[this.#part].replaceAll("\r", "")); // marked would shift the offsets.
    const owners = texts.flatMap((text, index) => Array(text.length).fill(index));
    const blocks = blocksOf(texts.join(""));
    for (const [index, { html, markdown, start }] of blocks.entries()) {
      if (this.#drawn[index]?.html === html) continue;
      const node = element("div", {}, html === null ? markdown : DOMPurify.sanitize(html, SANITISING));
      tint(node, markdown, owners.slice(start, start + markdown.length), tokens);
      addControls(node);
      this.#drawn[index]?.node.replaceWith(node);
      if (!node.parentNode) this.node.append(node);
      this.#drawn[index] = { html: html ?? undefined, node };
    }
    for (const { node } of this.#drawn.splice(blocks.length)) node.remove();
  }
}

function blocksOf(text) {
  try {
    let end = 0;
    return marked.lexer(text).map((block) => {
      const start = Math.min(end, text.length - block.raw.length);
      end = start + block.raw.length;
      return { html: marked.parser([block]), markdown: block.raw, start: Math.max(start, 0) };
    });
  } catch {
    return [{ html: null, markdown: text, start: 0 }]; // A model that repeats "> " nests deeper than marked can follow.
  }
}

function addControls(root) {
  for (const link of root.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of root.querySelectorAll("pre > code")) {
    const language = element("span", {}, code.className.replace("language-", ""));
    const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
    code.parentNode.before(element("div", { className: "code-bar" }, language, copy));
  }
}
