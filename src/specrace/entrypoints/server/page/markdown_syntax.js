// The Markdown that the page reads. It departs from GitHub's wherever that would drop characters that the model meant.

import { Marked, Tokenizer } from "./vendor/marked.js";

const OPERAND = String.raw`\p{sc=Latin}\p{sc=Greek}\p{N}`;
// A single asterisk opens emphasis only at the start of a word, or of a quotation, an aside, a link or code.
const BEFORE_WORD = String.raw`^|[\s"'\p{Pi}\p{Ps}_~—，。、：；！？]`;
const OPENING = String.raw`(?<=${BEFORE_WORD})\*(?=[^\s\p{P}]|["'\p{Pi}\p{Ps}_¿¡])`;
// It closes emphasis only at the end of one, and so not in a/*.c, x^{*} or (a)*(b).
const CLOSING = String.raw`(?<![\s/^\p{Ps}])\*(?![${OPERAND}\\([{])`;
// Other single asterisks mark no emphasis. Nor do those of x**2, (a)**(b) and a/**/b, or the underscores of __init__.
const LITERAL_MARKS = new RegExp(
  [
    String.raw`(?<!\*)(?!${OPENING}|${CLOSING})\*(?!\*)`,
    String.raw`(?<=[${OPERAND})\]])\*+(?=[${OPERAND}])|(?<=\))\*+(?=\()|(?<=/)\*+(?=[/.])`,
    String.raw`\b__\w+__\b`,
  ].join("|"),
  "gu",
);
const OPENS_HERE = new RegExp(String.raw`${OPENING}|(?<!\*)\*\*|_`, "uy");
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

/** A backslash is dropped only where it starts a word and hides one of Markdown's marks, as in \*. */
const backslash = {
  name: "backslash",
  level: "inline",
  tokenizer(source, earlier) {
    if (source[0] !== "\\" || (/^\\[-+*_~#>|$`]/.test(source) && !earlier.at(-1)?.raw.at(-1).trim())) return;
    const raw = source.match(/^\\[!-/:-@[-`{-~]?/)[0];
    return { type: "escape", raw, text: raw };
  },
};

// To marked, undefined means that the text is not this construct, and false that its own tokenizer shall decide.
const tokenizer = {
  html() {},
  tag() {},
  def() {}, // A line such as "[1]: https://example.org" would vanish.
  del: (source) => (source.startsWith("~~") ? false : undefined), // A single tilde is a range, as in 5~10.

  emStrong(source, masked) {
    OPENS_HERE.lastIndex = masked.length - source.length;
    return OPENS_HERE.test(masked) ? false : undefined;
  },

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
  extensions: [backslash, ...formulas], // The last one is tried first.
  tokenizer,
  renderer,
  hooks: { emStrongMask: (text) => text.replace(LITERAL_MARKS, (match) => "a".repeat(match.length)) },
});
