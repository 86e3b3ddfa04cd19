// Draws one round: the tree that the target checked in one call, and the path that it accepted.

import { byId, counted } from "./dom.js";

const [ROW, BOX, GAP, PADDING, CHARACTER] = [34, 26, 22, 8, 7.9]; // These are pixels.
let shown;

export function showRound(reply, index) {
  const round = reply.rounds[index];
  if (!round) return;
  shown = { reply, index };
  const nodes = nodesOf(round);
  const numAccepted = nodes.filter((node) => node.role === "accepted").length;
  const [drafting, checking] = [round.draft_s, round.target_s].map((seconds) => (1000 * seconds).toFixed(1));
  const guesses = counted(round.tokens.length - 1, "guess", "guesses");
  const written = `The round wrote ${JSON.stringify(round.output_texts.join(""))}.`;
  const times = `Drafting took ${drafting} ms, and the target's call ${checking} ms.`;
  byId("round-title").textContent = `Round ${index + 1} of ${reply.rounds.length}`;
  byId("round-summary").textContent = `The target checked ${guesses} and accepted ${numAccepted}. ${written} ${times}`;
  byId("tree").replaceChildren(drawing(nodes));
  if (!byId("round").open) byId("round").showModal();
}

/** Return the tree's nodes, with the target's own token added at the end of the accepted path. The root is first. */
function nodesOf(round) {
  const newNode = (text, role) => ({ label: visible(text), role, children: [] });
  const nodes = round.tokens.map((id, index) => ({ id, ...newNode(round.texts[index], index ? "rejected" : "root") }));
  round.parents.forEach((parent, index) => index && nodes[parent].children.push(nodes[index]));
  let last = nodes[0];
  for (const [index, id] of round.output.entries()) {
    const source = round.sources[index];
    let next = source && last.children.find((child) => child.id === id);
    if (next) {
      Object.assign(next, { role: "accepted", source });
    } else {
      nodes.push((next = newNode(round.output_texts[index], "own")));
      last.children.push(next);
    }
    last = next;
  }
  return nodes;
}

const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

/** Place a node and its subtree, with a row for each leaf. Return the first free row. */
function place(node, x, row) {
  const numCells = node.label.length + (node.label.match(/[\u2e80-\ud7ff]/g)?.length ?? 0); // CJK is twice as wide.
  Object.assign(node, { x, y: row * ROW + ROW / 2, width: numCells * CHARACTER + 2 * PADDING });
  return Math.max(row + 1, node.children.reduce((free, child) => place(child, x + node.width + GAP, free), row));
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
