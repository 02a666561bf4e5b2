// Conveniences only: every page works without this script.

const keys = {
  "/": () => document.querySelector("input[name=q]")?.focus(),
  "[": () => document.querySelector("a[rel=prev]")?.click(),
  "]": () => document.querySelector("a[rel=next]")?.click(),
  d: () => document.querySelector("a[data-key=d]")?.click(),
  c: () => document.querySelector("a[data-key=c]")?.click(),
};
const arrows = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function neighbour(link, [down, right]) {
  const cell = link.closest("td, th");
  const rows = link.closest("table").rows;
  if (right) {
    const links = [...cell.parentElement.querySelectorAll("a")];
    return links[links.indexOf(link) + right];
  }
  for (let row = cell.parentElement.rowIndex + down; rows[row]; row += down) {
    const found = rows[row].cells[cell.cellIndex]?.querySelector("a");
    if (found) return found;
  }
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input[type=search], select")) return;
  if (key in arrows && target.matches("[data-arrows] a")) neighbour(target, arrows[key])?.focus();
  else if (key in keys) keys[key]();
  else return;
  event.preventDefault();
});

// Pointing at an arm in one table or chart picks it out in the others.
for (const kind of ["pointerover", "focusin"]) {
  document.addEventListener(kind, ({ target }) => {
    const mark = target.closest("[data-mark]")?.dataset.mark;
    for (const element of target.closest("article")?.querySelectorAll("[data-mark]") ?? []) {
      element.classList.toggle("lit", element.dataset.mark === mark);
    }
  });
}

function replaceKeepingPlace(old, fresh) {
  const focused = [...old.querySelectorAll("a")].indexOf(document.activeElement);
  const offsets = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  old.replaceWith(fresh);
  fresh.querySelectorAll("a")[focused]?.focus({ preventScroll: true });
  fresh.querySelectorAll(".scroll").forEach((box, place) => (box.scrollLeft = offsets[place] ?? 0));
}

async function keepFresh() {
  let live, shown;
  while ((live = document.querySelector("#live[data-refresh]"))) {
    await new Promise((resolve) => setTimeout(resolve, 50 + 1000 * live.dataset.refresh));
    if (document.hidden || !getSelection().isCollapsed) continue;
    const text = await fetch(location.href).then((reply) => reply.text(), () => "");
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("live");
    live.classList.toggle("stale", !fresh);
    if (!fresh) live.dataset.refresh = 5;
    else if (text !== shown) replaceKeepingPlace(live, fresh);
    shown = text;
  }
}

keepFresh();
