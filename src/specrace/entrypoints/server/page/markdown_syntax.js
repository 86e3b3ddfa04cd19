// The Markdown that the page reads. It departs from GitHub's wherever that would drop characters that the model meant.

import { Marked, Tokenizer } from "./vendor/marked.js";

// Asterisks between two operands, as in 2*3*4 or x**2, and the underscores of a name such as __init__, mark no emphasis.
const LITERAL_MARKS = /(?<=[\p{sc=Latin}\p{sc=Greek}\p{N})\]])\*+(?=[\p{sc=Latin}\p{sc=Greek}\p{N}])|\b__\w+__\b/gu;
const DISPLAYED = String.raw`\\\[[^]+?\\\]|\$\$[^]+?\$\$|\\begin\{([\w*]+)\}[^]+?\\end\{\1\}`;
const BLOCK_FORMULA = new RegExp(String.raw`^ {0,3}(?:${DISPLAYED})`);
// As in Pandoc, a single $ opens before a non-space, and closes after a non-space if no digit follows. So prices stay text.
const INLINE_FORMULA = new RegExp(
  String.raw`^(?:${DISPLAYED}|\\\([^]+?\\\)|\$[^\s$](?:[^$\n\x60]*[^\s$\x60])?\$(?!\d))`,
);

const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const numberOf = (item) => parseInt(item.raw);
const numCells = (row) =>
  row
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/).length;

/** A formula in TeX is shown as it was written. */
const formulas = [
  {
    name: "blockFormula",
    level: "block",
    tokenizer(source) {
      const raw = source.match(BLOCK_FORMULA)?.[0];
      if (raw && /^ *(\n|$)/.test(source.slice(raw.length))) return { type: "blockFormula", raw };
    },
    renderer: ({ raw }) => `<p class="formula">${escaped(raw)}</p>`,
  },
  {
    name: "formula",
    level: "inline",
    start: (source) => source.indexOf("$"), // Plain text ends at a backslash anyway.
    tokenizer(source) {
      const raw = source.match(INLINE_FORMULA)?.[0];
      return raw && { type: "formula", raw };
    },
    renderer: ({ raw }) => `<code class="formula">${escaped(raw)}</code>`,
  },
];

// To marked, undefined means that the text is not this construct, and false that its own tokenizer shall decide.
const tokenizer = {
  html() {},
  tag() {},
  def() {}, // A line such as "[1]: https://example.org" would vanish.
  escape: (source) =>
    /^\\[()[\]{}\\,;!]/.test(source) ? { type: "escape", raw: source.slice(0, 2), text: source.slice(0, 2) } : false,
  del: (source) => (source.startsWith("~~") ? false : undefined), // A single tilde is a range, as in 5~10.
  emStrong: (source, masked) => (masked.at(-source.length) === source[0] ? false : undefined),

  /** An image becomes a link, so that it is never fetched. Without a web address, f[x](y) is not a link. */
  link(source) {
    const token = Tokenizer.prototype.link.call(this, source);
    if (!token?.text.trim() || !/^(https?:\/\/|mailto:)/i.test(token.href)) return undefined;
    return { ...token, type: "link", tokens: token.tokens ?? [{ type: "text", raw: token.text, text: token.text }] };
  },

  /** Cells beyond those of the header would vanish, so a table that has any stays text. */
  table(source) {
    const token = Tokenizer.prototype.table.call(this, source);
    if (!token || token.raw.split("\n").every((row) => numCells(row) <= token.header.length)) return token;
    return { type: "code", raw: token.raw, text: token.raw, codeBlockStyle: "indented" };
  },
};

const renderer = {
  checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),

  /** Items keep their own numbers, as in a countdown, unless all have the same one. */
  list({ ordered, start, items }) {
    if (!ordered || items.every((item) => numberOf(item) === start)) return false;
    return `<ol>${items.map((item) => this.listitem(item).replace("<li>", `<li value="${numberOf(item)}">`)).join("")}</ol>`;
  },
};

export const marked = new Marked({
  breaks: true,
  extensions: formulas,
  tokenizer,
  renderer,
  hooks: { emStrongMask: (text) => text.replace(LITERAL_MARKS, (match) => "a".repeat(match.length)) },
});
