// Search, the list of all tests, and the buttons. Text reaches the page only as text nodes.
const PAGE_SIZE = 50;

const byId = (id) => document.getElementById(id);
const { jobs, tests } = JSON.parse(byId("index").textContent);
const search = byId("search");
let searchable; // Built at the first search, so that opening the page does not pay for it.
let matches = tests;

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

function rowOf([key, outcome, seconds, job, message]) {
  return element(
    "tr",
    "",
    element("td", "test", element("code", "", key), element("small", "", message)),
    element("td", "", element("span", `tag ${outcome}`, outcome)),
    element("td", "", jobs[job]),
    element("td", "number", `${seconds.toFixed(2)}s`),
  );
}

function showMore() {
  const rows = byId("rows");
  const shown = rows.children.length;
  rows.append(...matches.slice(shown, shown + PAGE_SIZE).map(rowOf));
  byId("more").hidden = rows.children.length === matches.length;
}

function findTests(hasEveryWord) {
  searchable ??= tests.map(([key, outcome, , job, message]) =>
    `${key} ${outcome} ${jobs[job]} ${message}`.toLowerCase(),
  );
  return tests.filter((_, place) => hasEveryWord(searchable[place]));
}

function applySearch() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const hasEveryWord = (text) => words.every((word) => text.includes(word));
  byId("timeline").hidden = words.length > 0;
  for (const section of document.querySelectorAll("[data-searched]")) {
    const rows = [...section.querySelectorAll("[data-row]")];
    for (const row of rows) row.hidden = !hasEveryWord(row.textContent.toLowerCase());
    section.hidden = rows.every((row) => row.hidden);
  }
  matches = words.length ? findTests(hasEveryWord) : tests;
  const [found, total] = [matches, tests].map((list) => list.length.toLocaleString("en"));
  byId("matches").textContent = words.length ? `${found} of ${total}` : total;
  byId("rows").replaceChildren();
  showMore();
}

function clearSearch() {
  search.value = "";
  applySearch();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? preferred) === "dark" ? "light" : "dark";
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // Plain HTTP has no clipboard.
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

search.addEventListener("input", applySearch);
byId("more").addEventListener("click", showMore);
byId("theme").addEventListener("click", switchTheme);
document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-copy]")) copyCommand(target);
  else if (target.matches("nav a") && document.querySelector(target.hash).hidden) clearSearch();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && search.value) {
    clearSearch();
  } else if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
applySearch();
