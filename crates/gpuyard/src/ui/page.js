// Draws /cluster.json. Names come from the cluster's users, so they only ever become text nodes.

/**
 * @typedef {{namespace: string, name: string, memoryMiB: number, compute: number, usedMiB?: number, computeUsed?: number}} Pod
 * @typedef {{busyPercent: ?number, usedMiB: ?number, celsius: ?number, watts: ?number, isStale: boolean, history: [number, number][]}} Usage
 * @typedef {{index: number, name: string, offer: ?string, fault: ?object, sellableMiB: number, grantedMiB: number, foreignMiB?: number, cordoned?: boolean, pods: Pod[], usage?: Usage}} Card
 * @typedef {{severity: string, evidence: string, fix: string}} Finding
 * @typedef {{name: string, cards: Card[], findings: Finding[]}} GpuNode
 * @typedef {{nodes: GpuNode[], waiting: {namespace: string, name: string, reason: string}[], gaps: string[]}} Cluster
 */

const NODES_A_PAGE = 25;
const MOST_LISTED = 50;
const HISTORY = 60;
const HUES = [255, 175, 305, 80, 215, 350, 140];

/** @type {Cluster} */
let cluster = { nodes: [], waiting: [], gaps: [] };
let page = 0;

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
/** @template T @param {T[]} items @param {(item: T) => number} amount */
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
/** @param {number} part @param {number} whole */
const percent = (part, whole) => (whole > 0 ? (100 * part) / whole : 0);
/** @param {number | null | undefined} value @param {string} unit */
const figure = (value, unit) => (value == null ? "–" : Math.round(value) + unit);
/** @param {number} mib */
const size = (mib) => (mib >= 1 << 20 ? `${(mib / (1 << 20)).toFixed(1)} TiB` : `${(mib / 1024).toFixed(1)} GiB`);
/** @param {{namespace: string, name: string}} pod */
const fullName = (pod) => `${pod.namespace}/${pod.name}`;
/** @param {Pod} pod */
const unused = (pod) => Math.max(0, pod.memoryMiB - (pod.usedMiB ?? pod.memoryMiB));
/** @param {Card} card */
const fresh = (card) => (card.usage?.isStale ? undefined : card.usage);

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** What stands between backticks is a command. @param {string} text */
function withCode(text) {
  return text.split("`").map((part, at) => (at % 2 ? make("code", "", part) : part));
}

/** @param {Card} card */
function stateOf(card) {
  if (!card.offer) return card.fault ? "faulty" : "unavailable";
  if (card.cordoned && !card.pods.length) return "cordoned";
  return card.pods.length ? card.offer.toLowerCase() : "idle";
}

/** @param {string} name @param {string} detail @param {number} width @param {number} used @param {string} hue */
function part(name, detail, width, used, hue) {
  const element = make("div", "part", make("b", "", name), make("small", "", detail));
  element.title = `${name}\n${detail}`;
  element.style.width = `${width}%`;
  element.style.setProperty("--used", `${used}%`);
  element.style.setProperty("--hue", hue);
  return element;
}

/** @param {Card} card @param {number} first The place of its first pod's colour. */
function bar(card, first) {
  const parts = card.pods.map((pod, at) => {
    const memory = `${pod.usedMiB == null ? "" : `${(pod.usedMiB / 1024).toFixed(1)} of `}${size(pod.memoryMiB)}`;
    const reserved = pod.compute > 0 && pod.compute < 100 ? ` of ${pod.compute}%` : "";
    const detail = memory + (pod.computeUsed == null ? "" : ` · ${figure(pod.computeUsed, "%")}${reserved} busy`);
    const [width, used] = [percent(pod.memoryMiB, card.sellableMiB), percent(pod.usedMiB ?? 0, pod.memoryMiB)];
    return part(fullName(pod), detail, width, used, `${HUES[(first + at) % HUES.length]}`);
  });
  if (card.foreignMiB) parts.push(part("No grant", size(card.foreignMiB), percent(card.foreignMiB, card.sellableMiB), 100, "25"));
  return make("div", "bar", ...parts);
}

/** @param {[number, number][]} history */
function chart(history) {
  /** @param {string} tag */
  const draw = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, title] = [draw("svg"), draw("title")];
  title.textContent = "Up to ten minutes: time busy (line) and memory used (dots)";
  svg.setAttribute("viewBox", `0 0 ${Math.min(HISTORY, Math.max(history.length, 12)) - 1} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  const lines = ["busy", "memory"].map((name, which) => {
    const line = draw("polyline");
    line.setAttribute("class", name);
    line.setAttribute("points", history.map((point, at) => `${at},${100 - point[which]}`).join(" "));
    return line;
  });
  svg.append(title, ...lines);
  return svg;
}

/** @param {GpuNode} node */
function nodePanel(node) {
  const rows = node.cards.map((card) => {
    const [usage, state] = [fresh(card), stateOf(card)];
    const figures = usage
      ? [make("b", "", figure(usage.busyPercent, "%")), ` busy · ${figure(usage.celsius, " °C")} · ${figure(usage.watts, " W")}`]
      : [card.usage ? "stale readings" : "no readings"];
    const label = make("span", "", `GPU ${card.index}`, make("span", "state", state));
    return make("div", `card ${state}`, label, bar(card, card.index * 2), chart(card.usage?.history ?? []), make("span", "figures", ...figures));
  });
  const models = [...new Set(node.cards.map((card) => card.name))].join(", ");
  return make("section", "node", make("h2", "", node.name, make("small", "", models)), ...rows);
}

/** @param {Card[]} cards */
function totals(cards) {
  const [all, granted] = [sum(cards, (card) => card.sellableMiB), sum(cards, (card) => card.grantedMiB)];
  const busy = cards.flatMap((card) => fresh(card)?.busyPercent ?? []);
  /** @param {string} state */
  const being = (state) => cards.filter((card) => stateOf(card) === state);
  const pods = cards.flatMap((card) => card.pods);
  const isMeasured = pods.length === 0 || pods.some((pod) => pod.usedMiB != null);
  const tiles = [
    ["GPUs", `${cards.length}`, `${being("idle").length} idle, ${being("faulty").length} faulty`],
    ["Memory granted", figure(percent(granted, all), "%"), `${size(granted)} of ${size(all)}`],
    ["Busy", figure(busy.length ? sum(busy, Number) / busy.length : null, "%"), "mean of the cards"],
    ["Granted, not used", isMeasured ? size(sum(pods, unused)) : "–", "pods could ask for less"],
    ["Left on shared cards", size(sum(being("shared"), (card) => card.sellableMiB - card.grantedMiB)), "of use only to shares"],
  ];
  return tiles.map(([name, value, note]) => make("div", "", make("dt", "", name), make("dd", "", make("b", "", value), make("small", "", note))));
}

/** Nothing for an empty one. @param {string} title @param {string} className @param {string[][]} entries */
function list(title, className, entries) {
  const items = entries.slice(0, MOST_LISTED).map(([text, note]) => make("li", "", text, make("small", "", ...withCode(note))));
  if (entries.length > MOST_LISTED) items.push(make("li", "", `and ${entries.length - MOST_LISTED} more; filter to find them`));
  return entries.length ? [make("section", className, make("h2", "", `${title} (${entries.length})`), make("ul", "", ...items))] : [];
}

/** @param {GpuNode[]} nodes @param {string} filter */
function attention(nodes, filter) {
  /** @param {string} severity */
  const found = (severity) =>
    nodes.flatMap((node) =>
      node.findings.filter((finding) => finding.severity === severity).map((finding) => [`${node.name}: ${finding.evidence}`, `Next step: ${finding.fix}`]),
    );
  const waiting = cluster.waiting.filter((pod) => fullName(pod).includes(filter));
  const idle = nodes.flatMap((node) => node.cards.flatMap((card) => card.pods)).filter((pod) => unused(pod) > pod.memoryMiB / 2);
  idle.sort((a, b) => unused(b) - unused(a));
  return [
    ...list("Faults", "error", found("error")),
    ...list("Warnings", "warning", found("warning")),
    ...list("Waiting pods", "warning", waiting.map((pod) => [fullName(pod), pod.reason])),
    ...list("Using under half their memory", "", idle.map((pod) => [fullName(pod), `${size(unused(pod))} of ${size(pod.memoryMiB)} unused`])),
  ];
}

/** The greatest first. @type {Record<string, (card: Card) => number>} */
const ORDERS = {
  name: () => 0,
  faults: (card) => Number(!card.offer),
  busy: (card) => fresh(card)?.busyPercent ?? 0,
  waste: (card) => sum(card.pods, unused),
};

function render() {
  const filter = byId("filter").value.trim().toLowerCase();
  /** @param {Card} card */
  const matches = (card) => card.name.toLowerCase().includes(filter) || card.pods.some((pod) => fullName(pod).includes(filter));
  const nodes = cluster.nodes
    .filter((node) => node.name.includes(filter) || node.cards.some(matches))
    .map((node) => ({ node, weight: sum(node.cards, ORDERS[byId("order").value]) }))
    .sort((a, b) => b.weight - a.weight)
    .map(({ node }) => node);
  const pages = Math.max(1, Math.ceil(nodes.length / NODES_A_PAGE));
  page = Math.min(page, pages - 1);

  byId("totals").replaceChildren(...totals(nodes.flatMap((node) => node.cards)));
  const scrolled = [...document.querySelectorAll("#attention ul")].map((element) => element.scrollTop);
  byId("attention").replaceChildren(...attention(nodes, filter));
  document.querySelectorAll("#attention ul").forEach((element, at) => (element.scrollTop = scrolled[at] ?? 0));
  const panels = nodes.slice(page * NODES_A_PAGE, (page + 1) * NODES_A_PAGE).map(nodePanel);
  byId("nodes").replaceChildren(...(panels.length ? panels : [filter ? "No node matches." : "No node has an NVIDIA GPU."]));
  byId("place").textContent = `Page ${page + 1} of ${pages}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === pages - 1;
}

async function refresh() {
  try {
    /** @type {Cluster | {error: string}} */
    const answer = await (await fetch("cluster.json")).json();
    if (!("error" in answer)) cluster = answer;
    byId("gaps").textContent = "error" in answer ? `Out of date: ${answer.error}` : answer.gaps.join(" ");
    // A redraw would take away what is being copied.
    if (getSelection()?.isCollapsed !== false) render();
  } catch {
    byId("gaps").textContent = "Out of date: gpuyard ui does not answer.";
  }
  setTimeout(refresh, 3000);
}

/** @param {number} to */
function turnTo(to) {
  page = to;
  render();
  scrollTo(0, 0);
}

byId("filter").addEventListener("input", () => turnTo(0));
byId("order").addEventListener("change", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(page - 1));
byId("next").addEventListener("click", () => turnTo(page + 1));
refresh();
