// Shows the model's text as Markdown. HTML in it is shown as text, and an image as a link, so nothing runs or loads.

import { copyButton, element } from "./dom.js";
import { patch } from "./drawing.js";
import { marked } from "./markdown_syntax.js";
import { Cursor, shownText, tint } from "./tinting.js";
import DOMPurify from "./vendor/dompurify.js";

const SANITISING = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "value"],
  RETURN_DOM_FRAGMENT: true,
};

/** Shows one part of a reply, its "content" or its "reasoning". Only the blocks that have changed are drawn again. */
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #part;
  #drawn = []; // The source of each child of `node`.

  constructor(part) {
    this.#part = part;
  }

  update(tokens) {
    const texts = tokens.map((token) => token[this.#part].replaceAll("\r", "")); // marked drops these too.
    const source = { text: texts.join(""), owners: texts.flatMap((text, index) => Array(text.length).fill(index)) };
    try {
      this.#draw(marked.lexer(source.text), source, tokens);
    } catch {
      // A model that repeats "> " nests deeper than the stack allows.
      this.#draw([{ type: "code", raw: source.text, text: source.text, codeBlockStyle: "indented" }], source, tokens);
    }
  }

  #draw(blocks, source, tokens) {
    const cursor = new Cursor(source);
    for (const [index, block] of blocks.entries()) {
      const blockSource = cursor.take(block.raw);
      if (this.#drawn[index] === block.raw) continue;
      const wanted = element("div", {}, DOMPurify.sanitize(marked.parser([block]), SANITISING));
      tint(wanted, shownText(block, blockSource), tokens);
      addControls(wanted);
      patch(this.node.children[index] ?? this.node.appendChild(element("div")), wanted);
      this.#drawn[index] = block.raw;
    }
    this.#drawn.length = blocks.length;
    for (const node of [...this.node.children].slice(blocks.length)) node.remove();
  }
}

function addControls(root) {
  for (const link of root.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const pre of root.querySelectorAll("pre")) {
    const language = element("span", {}, pre.firstChild.className.replace("language-", ""));
    // The button outlasts the code that it was made with, so it looks for the code when it is clicked.
    const copy = copyButton("Copy code", (node) => node.parentNode.nextSibling.textContent.replace(/\n$/, ""));
    const block = element(
      "div",
      { className: "code-block" },
      element("div", { className: "code-bar" }, language, copy),
    );
    pre.replaceWith(block);
    block.append(pre);
  }
}
