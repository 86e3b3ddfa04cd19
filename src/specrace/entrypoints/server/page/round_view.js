// Draws one round: the tree that the target checked in one call, and the path that it accepted.

import { byId, counted } from "./dom.js";

const [ROW, BOX, GAP, PADDING] = [34, 26, 22, 8]; // In pixels.
const ruler = document.createElement("canvas").getContext("2d");
let shown;

export function showRound(reply, index) {
  const round = reply.rounds[index];
  if (!round) return;
  shown = { reply, index };
  const written = reply.tokens
    .slice(round.start, round.start + round.output.length)
    .map((token) => token.reasoning + token.content);
  const nodes = nodesOf(round, written);
  const [numAccepted, numRejected] = ["accepted", "rejected"].map(
    (role) => nodes.filter((node) => node.role === role).length,
  );
  const [drafting, checking] = [round.draft_s, round.target_s].map((seconds) => (1000 * seconds).toFixed(1));
  byId("round-title").textContent = `Round ${index + 1} of ${reply.rounds.length}`;
  byId("round-summary").textContent = [
    `The target accepted ${counted(numAccepted, "guess", "guesses")}, and the tree shows ${numRejected} that it rejected.`,
    written.join("") && `The round added ${JSON.stringify(written.join(""))}.`,
    `Drafting took ${drafting} ms, and the target's call ${checking} ms.`,
  ].join(" ");
  byId("round-omissions").textContent = omissionsOf(reply);
  if (!byId("round").open) byId("round").showModal();
  ruler.font = getComputedStyle(byId("tree")).font;
  byId("tree").replaceChildren(drawing(nodes));
}

/** Only a complete reply's statistics say how many guesses the target checked. */
function omissionsOf({ rounds, stats }) {
  const numShown = rounds.reduce((total, round) => total + round.tokens.length - 1, 0);
  if (numShown === stats?.drafted_tokens) return "";
  const rule = "The server leaves out rejected guesses that may come from other requests or from its files.";
  return stats
    ? `This reply's trees show ${numShown} of the ${stats.drafted_tokens} guesses that were checked. ${rule}`
    : rule;
}

/** Return the tree's nodes, with the target's own token added at the end of the accepted path. The root is first. */
function nodesOf(round, written) {
  // Rounds that were stored in version 1 have no labels. Their texts have U+FFFD for a part of a character.
  const labels = round.labels ?? round.texts.map((text) => text.replaceAll("\ufffd", "…"));
  const outputLabels =
    round.output_labels ??
    round.output_texts.map((text, index) => (text.includes("\ufffd") ? written[index] || "…" : text));
  const nodes = round.tokens.map((id, index) => ({
    id,
    label: visible(labels[index]),
    role: index ? "rejected" : "root",
    children: [],
  }));
  round.parents.forEach((parent, index) => index && nodes[parent].children.push(nodes[index]));
  let last = nodes[0];
  for (const [index, id] of round.output.entries()) {
    const source = round.sources[index];
    let next = source && last.children.find((child) => child.id === id);
    if (!next) {
      nodes.push((next = { children: [] }));
      last.children.push(next);
    }
    Object.assign(next, { label: visible(outputLabels[index]), role: source ? "accepted" : "own", source });
    last = next;
  }
  return nodes;
}

const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

/** Place a node and its subtree, with a row for each leaf. Return the first free row. */
function place(node, x, row) {
  Object.assign(node, { x, y: row * ROW + ROW / 2, width: ruler.measureText(node.label).width + 2 * PADDING });
  return Math.max(
    row + 1,
    node.children.reduce((free, child) => place(child, x + node.width + GAP, free), row),
  );
}

function drawing(nodes) {
  const height = ROW * place(nodes[0], 2, 0);
  const width = 2 + Math.max(...nodes.map((node) => node.x + node.width));
  const edges = nodes.flatMap((parent) =>
    parent.children.map((child) => {
      const [start, middle] = [parent.x + parent.width, child.x - GAP / 2];
      const d = `M${start} ${parent.y}C${middle} ${parent.y} ${middle} ${child.y} ${child.x} ${child.y}`;
      return shape("path", { d, class: child.role });
    }),
  );
  const boxes = nodes.map(({ x, y, width, label, role, source }) =>
    shape(
      "g",
      { class: role, ...(source && { "data-source": source }) },
      shape("rect", { x, y: y - BOX / 2, width, height: BOX, rx: 6 }),
      shape("text", { x: x + width / 2, y }, label),
    ),
  );
  return shape("svg", { width, height, role: "img", "aria-labelledby": "round-summary" }, ...edges, ...boxes);
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const step = (offset) => showRound(shown.reply, shown.index + offset);
byId("previous-round").onclick = () => step(-1);
byId("next-round").onclick = () => step(1);
byId("round").onkeydown = ({ key, target }) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (offset && target !== byId("tree")) step(offset);
};
