// Run the search, the list of all tests, the timeline's cursor and the buttons.
// Text is added only as text nodes, so that a test's name or message cannot inject HTML.
const PAGE_SIZE = 50;
const SHARD_PHRASE = /(?<!\S)shard[\s:=]*(\d+)(?:\/\d*)?(?!\S)/g;
const FAILURE_REACH = 8; // A tap within this many pixels of a failure means the failure.

const byId = (id) => document.getElementById(id);
const { groups, tests } = JSON.parse(byId("index").textContent);
const search = byId("search");
let searchable; // Built at the first search, so that opening the page does not pay for it.
let matches = tests;
let chosenBar;

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

function rowOf([key, outcome, group, shard, seconds, tries, message, origin]) {
  const job = `${groups[group]} ${shard ? `shard ${shard}` : ""}`.trim();
  const time = tries ? `${seconds.toFixed(2)}s` : "";
  return element(
    "tr",
    "",
    element("td", "test", element("code", "", key), element("small", "", message)),
    element("td", "", element("span", `tag ${outcome.replace(" ", "-")}`, outcome)),
    element("td", "", job, element("small", "", origin)),
    element("td", "number", tries > 1 ? `${time} in ${tries} tries` : time),
  );
}

function showMore() {
  const rows = byId("rows");
  const shown = rows.children.length;
  rows.append(...matches.slice(shown, shown + PAGE_SIZE).map(rowOf));
  byId("more").hidden = rows.children.length === matches.length;
}

// Return a function that tells whether an entry matches the query. A word may stand anywhere in the
// entry's text, but must start one of its labels: "failed" does not find what is "xfailed".
function matcherFor(query) {
  const shards = [...query.matchAll(SHARD_PHRASE)].map((match) => Number(match[1]));
  const words = query.replace(SHARD_PHRASE, "").split(/\s+/).filter(Boolean);
  return ({ text, labels, shard, file }) =>
    (shards.length === 0 || shards.includes(shard)) &&
    words.every(
      (word) =>
        text.includes(word) ||
        labels.includes(` ${word}`) ||
        (file && word.includes("::") && file.endsWith(word.split("::")[0])),
    );
}

function entryOfTest([key, outcome, group, shard, , , message, origin]) {
  return {
    text: `${key} ${groups[group]} ${message}`.toLowerCase(),
    labels: ` ${outcome === "error" ? "error failed" : outcome} shard ${origin.replace(/ \d+$/, "")}`,
    shard,
    // A file that no shard collected stands for all its tests.
    file: key.includes("::") ? "" : key.toLowerCase(),
  };
}

function entryOfRow(row) {
  const parts = [...row.querySelectorAll("summary, pre, td")].map((part) => part.textContent);
  const { row: labels, shard } = row.dataset;
  return { text: parts.join(" ").toLowerCase(), labels: ` ${labels}`, shard: Number(shard) };
}

const figure = (number) => number.toLocaleString("en");

// A section holds only its first rows, and the search cannot count the others.
function sectionCount(rows, total, query) {
  if (!query) return figure(total);
  const found = rows.filter((row) => !row.hidden).length;
  return `${found} of ${rows.length < total ? "the first " : ""}${rows.length}`;
}

// A file that no shard collected has a row, but an unknown number of tests.
function testCount(query) {
  const isFile = ([key, outcome]) => outcome === "not run" && !key.includes("::");
  const files = matches.filter(isFile).length;
  let text = figure(matches.length - files);
  if (query) text += ` of ${figure(tests.length - tests.filter(isFile).length)}`;
  if (files) text += `, and ${figure(files)} ${files === 1 ? "file" : "files"} not run`;
  return text;
}

function applySearch() {
  const query = search.value.trim().toLowerCase();
  const isMatch = matcherFor(query);
  byId("timeline").hidden = query !== "";
  for (const section of document.querySelectorAll("[data-searched]")) {
    const rows = [...section.querySelectorAll("[data-row]")];
    for (const row of rows) row.hidden = query !== "" && !isMatch(entryOfRow(row));
    section.hidden = rows.every((row) => row.hidden);
    const count = section.querySelector("[data-total]");
    count.textContent = sectionCount(rows, Number(count.dataset.total), query);
  }
  if (query) searchable ??= tests.map(entryOfTest);
  matches = query ? tests.filter((_, place) => isMatch(searchable[place])) : tests;
  byId("matches").textContent = testCount(query);
  byId("rows").replaceChildren();
  showMore();
}

function clearSearch() {
  search.value = "";
  applySearch();
}

// Show what a link such as "#failure-2" leads to, even if it is closed or the search hides it.
function reveal(hash) {
  const target = hash && byId(hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) clearSearch();
  if (target.matches("details")) target.open = true;
  target.scrollIntoView();
}

// Scroll a traceback so that its error, and the few lines of source above it, are in view.
function scrollToError(failure) {
  const error = failure.querySelector("mark:not(:empty)");
  if (!error || !failure.open) return;
  const box = error.parentElement;
  box.scrollTop = error.offsetTop - box.clientHeight / 3;
}

function barsOf(lane) {
  const bars = [...lane.querySelectorAll("rect:not(.life)")];
  return bars.sort((one, other) => one.x.baseVal.value - other.x.baseVal.value);
}

// Most bars are narrower than a finger, so a tap need not hit one.
function nearestBar(lane, x, failureReach = 0) {
  const distance = (bar) => {
    const { left, right } = bar.getBoundingClientRect();
    return Math.max(left - x, x - right, 0) - (bar.matches(".failed, .retry") ? failureReach : 0);
  };
  return barsOf(lane).reduce((best, bar) => (distance(bar) < distance(best) ? bar : best));
}

function chooseBar(bar) {
  chosenBar?.classList.remove("chosen");
  chosenBar = bar;
  bar?.classList.add("chosen");
  byId("readout").textContent = bar?.textContent ?? "";
}

// Return the bar that a key leads to, or undefined if it leads nowhere.
function barAfterKey(key, lanes) {
  const lane = chosenBar.closest(".lane");
  const bars = barsOf(lane);
  const { left, width } = chosenBar.getBoundingClientRect();
  const across = (step) => {
    const other = lanes[lanes.indexOf(lane) + step];
    return other && nearestBar(other, left + width / 2);
  };
  const moves = {
    ArrowLeft: () => bars[bars.indexOf(chosenBar) - 1],
    ArrowRight: () => bars[bars.indexOf(chosenBar) + 1],
    ArrowUp: () => across(-1),
    ArrowDown: () => across(1),
  };
  return moves[key]?.();
}

// A timeline is one tab stop, however many bars it has.
function addCursor(timeline) {
  const lanes = [...timeline.querySelectorAll(".job .lane")];
  if (lanes.length === 0) return;
  timeline.addEventListener("focus", () => {
    if (timeline.matches(":focus-visible")) chooseBar(barsOf(lanes[0])[0]);
  });
  timeline.addEventListener("blur", () => chooseBar());
  timeline.addEventListener("click", ({ target, clientX, pointerType }) => {
    const lane = target.closest(".job .lane");
    const reach = pointerType === "mouse" ? 0 : FAILURE_REACH;
    chooseBar(lane && nearestBar(lane, clientX, reach));
  });
  timeline.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey) return;
    const bar = chosenBar ? barAfterKey(event.key, lanes) : barsOf(lanes[0])[0];
    if (!bar) return;
    event.preventDefault();
    chooseBar(bar);
    bar.scrollIntoView({ block: "nearest" });
  });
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
  const link = target.closest('a[href^="#"]');
  if (link) reveal(link.hash);
});
addEventListener("hashchange", () => reveal(location.hash));
document.addEventListener("toggle", ({ target }) => scrollToError(target), { capture: true });
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && search.value) {
    clearSearch();
  } else if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
document.querySelectorAll(".lanes").forEach(addCursor);
document.querySelectorAll(".failure[open]").forEach(scrollToError);
applySearch();
reveal(location.hash);
