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

// Back restores what was last chosen in a form, which is not what the page shows.
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => form.reset()));

function showMatches() {
  const marks = [...document.querySelectorAll("[data-of] mark")];
  for (const details of document.querySelectorAll("details:has([data-of] mark)")) details.open = true;
  if (location.hash || performance.getEntriesByType("navigation")[0].type !== "navigate") return;
  // The trial's own before its neighbour's, and what it did before the prompts that it shares with others.
  const own = marks.filter((mark) => mark.closest("[data-of='0']"));
  (own.find((mark) => !mark.closest(".system, h1")) ?? own[0] ?? marks[0])?.scrollIntoView({ block: "center" });
}

// Only what differs is touched, so a selection, the focus and scrolled tables stay as they are.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !old.attributes) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  news.forEach((child, place) => (olds[place] ? update(olds[place], child) : old.append(child)));
  olds.slice(news.length).forEach((child) => child.remove());
}

async function keepFresh() {
  let live;
  while ((live = document.querySelector("#live[data-refresh]"))) {
    await new Promise((resolve) => setTimeout(resolve, 50 + 1000 * live.dataset.refresh));
    if (document.hidden) continue;
    const text = await fetch(location.href).then((reply) => reply.text()).catch(() => "");
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("live");
    if (fresh) update(live, fresh);
    else Object.assign(live, { className: "stale" }).dataset.refresh = 5;
  }
}

showMatches();
if (document.images.length) addEventListener("load", showMatches); // They move what is below them.
keepFresh();
