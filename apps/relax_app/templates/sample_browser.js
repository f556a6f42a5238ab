// Filters the report's samples. Their text is only ever read, moved or set as text, and never parsed.
"use strict";

const PAGE = 50;
const samples = document.getElementById("samples");
const filters = samples.querySelector("form");
const body = samples.querySelector("tbody");
const more = samples.querySelector(".more");
const rows = [...body.rows].map((element) => ({
  ...element.dataset,
  element,
  text: [...element.querySelectorAll("td > div")].map((part) => part.textContent).join("\n").toLowerCase(),
}));
let followed = null;
let limit = PAGE;

const rounded = (number) => String(Number(Number(number).toPrecision(3)));
const distinct = (values) => [...new Set(values)].sort((a, b) => a - b || String(a).localeCompare(b));

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return [...groups.values()];
}

function showSamples() {
  const { text, least, most, ...chosen } = Object.fromEntries(new FormData(filters));
  const found = rows.filter(
    (row) =>
      (followed === null || row.prompt === followed) &&
      Object.entries(chosen).every(([name, value]) => value === "*" || row[name] === value) &&
      (least === "" || (row.reward !== "" && +row.reward >= +least)) &&
      (most === "" || (row.reward !== "" && +row.reward <= +most)) &&
      row.text.includes(text.toLowerCase()),
  );
  if (followed !== null) found.sort((a, b) => a.step - b.step);
  body.replaceChildren(...found.slice(0, limit).map((row) => row.element));
  more.hidden = found.length <= limit;
  samples.querySelector("[role=status]").textContent =
    `${found.length} of ${rows.length} samples` +
    (followed === null ? ", latest first. Click a prompt's id to follow it." : `, of prompt ${followed}, earliest first.`);
  const visits = followed === null ? [] : grouped(found, (row) => `${row.step} ${row.set}`);
  samples.querySelector(".timeline").replaceChildren(...visits.map(timelineEntry));
}

function timelineEntry(visit) {
  const rewards = visit.filter((row) => row.reward !== "").map((row) => +row.reward);
  const mean = rewards.length ? rounded(rewards.reduce((a, b) => a + b) / rewards.length) : "no reward";
  return make("li", make("small", `step ${visit[0].step} ${visit[0].set}`), make("b", mean));
}

function follow(prompt) {
  for (const field of filters.querySelectorAll("input, select")) field.value = field.matches("select") ? "*" : "";
  [followed, limit] = [prompt, PAGE];
  showSamples();
}

function showChanges(changes, counts) {
  const { set, before, after, outcome } = Object.fromEntries(new FormData(changes.querySelector("form")));
  const [, , rose, fell, same] = counts[set].find(([a, b]) => a === Math.min(before, after) && b === Math.max(before, after)) ?? [];
  const [won, lost] = +before < +after ? [rose, fell] : [fell, rose];
  const scored = rows.filter((row) => row.set === set && row.mean !== "");
  const listed = grouped(scored, (row) => row.prompt)
    .map((own) => [before, after].map((step) => own.filter((row) => row.step === step)))
    .filter(([old, now]) => old.length && now.length)
    .map(([old, now]) => ({ old, now, gain: now[0].mean - old[0].mean }))
    .filter(({ gain }) => (gain > 1e-9 && outcome !== "lost") || (gain < -1e-9 && outcome !== "won"))
    .sort((a, b) => b.gain - a.gain);
  changes.querySelector("tbody").replaceChildren(...listed.map(changeRow));
  const missing = ({ won, lost }[outcome] ?? won + lost) - listed.length;
  changes.querySelector("[role=status]").textContent =
    same === undefined
      ? "Choose two different steps."
      : `${won} won, ${lost} lost and ${same} the same, by mean reward.` +
        (missing ? ` ${missing} of those that changed are left out here, and are in evaluations/.` : "");
}

function changeRow({ old, now, gain }) {
  // Of several responses, show the ones that explain the change: a worse one before a win, and a better one after.
  const cell = (own, sign, index) => {
    const scored = own.filter((row) => row.reward !== "");
    const [best] = scored.length ? scored.sort((a, b) => sign * (b.reward - a.reward)) : own;
    return best.element.cells[index].cloneNode(true);
  };
  const outcome = gain > 0 ? "won" : "lost";
  const change = make("td", make("b", outcome), make("small", `${rounded(old[0].mean)} → ${rounded(now[0].mean)}`));
  const row = make("tr", change, cell(now, gain, 1), cell(old, -gain, 2), cell(now, gain, 2), cell(now, gain, 3));
  row.className = outcome;
  row.dataset.prompt = now[0].prompt;
  return row;
}

function setUpChanges(changes) {
  const counts = JSON.parse(changes.dataset.counts);
  const form = changes.querySelector("form");
  const { set, before, after } = form.elements;
  const listSteps = () => {
    const steps = distinct(counts[set.value].flatMap((pair) => pair.slice(0, 2)));
    for (const select of [before, after]) select.replaceChildren(...steps.map((step) => new Option(step)));
    after.value = steps.at(-1);
  };
  set.append(...Object.keys(counts).map((name) => new Option(name, name)));
  listSteps();
  form.addEventListener("input", (event) => {
    if (event.target === set) listSteps();
    showChanges(changes, counts);
  });
  showChanges(changes, counts);
}

for (const select of filters.querySelectorAll("select")) {
  const blank = select.name === "set" ? "training" : "none";
  select.append(...distinct(rows.map((row) => row[select.name])).map((value) => new Option(value || blank, value)));
}
filters.addEventListener("input", () => {
  limit = PAGE;
  showSamples();
});
filters.addEventListener("reset", () => follow(null));
more.addEventListener("click", () => {
  limit += 4 * PAGE;
  showSamples();
});
document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", (event) => {
  if (!event.target.matches("tr button")) return;
  follow(event.target.closest("tr").dataset.prompt);
  samples.scrollIntoView();
});
showSamples();
document.querySelectorAll("#changes").forEach(setUpChanges);
