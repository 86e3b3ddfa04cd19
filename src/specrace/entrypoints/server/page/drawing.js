// Redraws what streams without disturbing the user: a click lands where it began, and the focus and the selection stay.

let isPressed = false;
addEventListener("pointerdown", () => (isPressed = true), true);
for (const name of ["pointerup", "pointercancel", "contextmenu"])
  addEventListener(name, () => (isPressed = false), true);
addEventListener("pointermove", ({ buttons }) => (isPressed &&= buttons > 0), true); // A native menu swallows the release.
addEventListener("keydown", () => (isPressed = false), true);

/** Return a function that asks for `draw` to be called once, in the next frame in which no pointer is pressed. */
export function perFrame(draw) {
  let isRequested = false;
  const onFrame = () => {
    if (isPressed) return requestAnimationFrame(onFrame);
    isRequested = false;
    draw();
  };
  return () => {
    if (!isRequested) requestAnimationFrame(onFrame);
    isRequested = true;
  };
}

/** Call `draw`, and keep the scroller at its end if it was there. */
export function followingEnd(scroller, draw) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  draw();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** Make these nodes the parent's children. One that is already in its place is not touched, and so keeps the focus. */
export function placeChildren(parent, nodes) {
  for (const child of [...parent.children]) if (!nodes.includes(child)) child.remove();
  nodes.forEach(
    (node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index] ?? null),
  );
}

/** Give `node` the content of `wanted`, keeping those of its descendants that are alike. Buttons keep their own state. */
export function patch(node, wanted) {
  const present = [...node.childNodes];
  const children = [...wanted.childNodes];
  for (const [index, child] of children.entries()) {
    const old = present[index];
    if (!old) node.append(child);
    else if (old.isEqualNode(child)) continue;
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (old.nodeName !== "BUTTON") patch(old, child);
  }
  for (const old of present.slice(children.length)) old.remove();
}
