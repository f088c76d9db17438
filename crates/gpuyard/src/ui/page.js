// Fetches /cluster.json, and shows the part of it that the URL asks for.

/** @import {Card, Cluster, Eviction, GpuNode, Named, Pod, Waiting} from "./model.js" */
import { nodePanel } from "./cards.js";
import { make, paged, patch, urlWith, view } from "./dom.js";
import { figure, fresh, fullName, gpus, percent, size, stateOf, sum, unused, wasteOf } from "./model.js";
import { podPanel, podsTable, teamsTable } from "./pods.js";

const NODES_A_PAGE = 25;
const MOST_LISTED = 50;
const EVERY_MS = 3000;
const PATIENCE_MS = 10000;
const STALE_SECONDS = 15;
const CONTROLS = ["filter", "namespace", "order"];
const OUTCOMES = { open: "Under way", done: "Done", failed: "The pod did not get the room" };

/** @type {Cluster | undefined} */
let cluster;
let [takenAt, failure] = [0, ""];

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
/** What stands between backticks is a command. @param {string} text */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? make("code", {}, part) : part));

/** @param {Card[]} cards @param {Pod[]} pods */
function totals(cards, pods) {
  const [all, granted] = [sum(cards, (card) => card.sellableMiB), sum(cards, (card) => card.grantedMiB)];
  const busy = cards.flatMap((card) => fresh(card)?.busyPercent ?? []);
  /** @param {string} state */
  const being = (state) => cards.filter((card) => stateOf(card) === state);
  const isMeasured = pods.length === 0 || pods.some((pod) => pod.usedMiB != null);
  const idle = pods.filter((pod) => pod.waste?.isIdle);
  const tiles = [
    ["GPUs", `${cards.length}`, `${being("idle").length} idle, ${being("faulty").length} faulty`],
    ["Memory granted", figure(percent(granted, all), "%"), `${size(granted)} of ${size(all)}`],
    ["Busy", figure(busy.length ? sum(busy, Number) / busy.length : null, "%"), "mean of the cards"],
    ["GPUs held idle", isMeasured ? gpus(sum(idle, (pod) => pod.gpus)) : "–", `by ${idle.length} pod(s)`],
    ["Granted, not used", isMeasured ? size(sum(pods, unused)) : "–", "pods could ask for less"],
    ["Left on shared cards", size(sum(being("shared"), (card) => card.sellableMiB - card.grantedMiB)), "of use only to shares"],
  ];
  return tiles.map(([name, value, note]) => make("div", {}, make("dt", {}, name), make("dd", {}, make("b", {}, value), make("small", {}, note))));
}

/** Nothing for an empty one. @param {string} title @param {string} kind @param {string[][]} entries A text, and its notes. */
function list(title, kind, entries) {
  const items = entries.slice(0, MOST_LISTED).map(([text, ...notes]) => make("li", { "data-key": text }, text, ...notes.map((note) => make("small", {}, ...withCode(note)))));
  if (entries.length > MOST_LISTED) items.push(make("li", {}, `and ${entries.length - MOST_LISTED} more; filter to find them`));
  return entries.length ? [make("section", { class: kind, "data-key": title }, make("h2", {}, `${title} (${entries.length})`), make("ul", { tabindex: 0 }, ...items))] : [];
}

/** @param {GpuNode[]} nodes @param {Pod[]} pods @param {Waiting[]} waiting @param {Eviction[]} evictions */
function attention(nodes, pods, waiting, evictions) {
  /** @param {string} severity */
  const found = (severity) =>
    nodes.flatMap((node) =>
      node.findings.filter((finding) => finding.severity === severity).map((finding) => [`${node.name}: ${finding.evidence}`, `Next step: ${finding.fix}`]),
    );
  /** @param {Waiting} pod */
  const reasons = ({ findings, reason }) => (findings.length ? findings.flatMap(({ evidence, fix }) => [evidence, `Next step: ${fix}`]) : [reason]);
  const wasteful = pods.filter(wasteOf).sort((a, b) => b.gpus - a.gpus);
  return [
    ...list("Faults", "error", found("error")),
    ...list("Warnings", "warning", found("warning")),
    ...list("Waiting pods", "warning", waiting.map((pod) => [fullName(pod), ...reasons(pod)])),
    ...list("Room made in the last hour", "", evictions.map(({ story, state }) => [story, OUTCOMES[state]])),
    ...list("Holding more than they use", "", wasteful.map((pod) => [fullName(pod), wasteOf(pod)])),
  ];
}

/** The greatest first. @type {Map<string, (card: Card) => number>} */
const ORDERS = new Map([
  ["faults", (card) => Number(!card.offer)],
  ["busy", (card) => fresh(card)?.busyPercent ?? 0],
  ["waste", (card) => sum(card.pods, (pod) => Math.max(0, pod.memoryMiB - (pod.usedMiB ?? pod.memoryMiB)))],
]);

/** What the filter and the namespace leave. A node that matches by its name or model keeps all the namespace's pods. @param {Cluster} all */
function narrow(all) {
  const filter = view("filter").trim().toLowerCase();
  /** @param {Named} it */
  const isInNamespace = (it) => [it.namespace, ""].includes(view("namespace"));
  /** @param {Named} it */
  const matches = (it) => isInNamespace(it) && fullName(it).includes(filter);
  const named = new Set(all.nodes.filter((node) => [node, ...node.cards].some((it) => it.name.toLowerCase().includes(filter))).map((node) => node.name));
  const pods = all.pods.filter((pod) => matches(pod) || (isInNamespace(pod) && named.has(pod.node)));
  const names = new Set(pods.map(fullName));
  /** @param {Named} pod */
  const isShown = (pod) => names.has(fullName(pod));
  const nodes = all.nodes.flatMap((node) => {
    const cards = node.cards.filter((card) => card.pods.some(isShown));
    return named.has(node.name) && !view("namespace") ? node : cards.length ? { ...node, cards } : [];
  });
  const quotas = all.quotas?.filter((quota) => matches({ ...quota, name: "" }) || pods.some((pod) => pod.namespace === quota.namespace)) ?? [];
  const evictions = all.evictions.filter((it) => it.story.includes(filter) && ["", ...it.namespaces].includes(view("namespace")));
  return { nodes, pods, isShown, quotas, evictions, waiting: all.waiting.filter(matches) };
}

function render() {
  if (!cluster) return;
  const { nodes, pods, isShown, quotas, waiting, evictions } = narrow(cluster);
  const order = ORDERS.get(view("order"));
  if (order) nodes.sort((a, b) => sum(b.cards, order) - sum(a.cards, order));
  const { shown, links } = paged("nodes", nodes, NODES_A_PAGE);
  const nothing = make("p", {}, cluster.nodes.length ? "No node matches." : "No node has an NVIDIA GPU.");
  const namespaces = new Set([...cluster.pods, ...cluster.waiting, ...(cluster.quotas ?? [])].map((it) => it.namespace)).add(view("namespace")).add("");
  const everything = cluster.namespace ? `Only ${cluster.namespace}` : "All namespaces";

  patch(byId("namespace"), [...namespaces].sort().map((name) => make("option", { value: name, "data-key": `/${name}` }, name || everything)));
  patch(byId("totals"), totals(nodes.flatMap((node) => node.cards), pods));
  patch(byId("attention"), attention(nodes, pods, waiting, evictions));
  patch(byId("teams"), teamsTable(pods, waiting, quotas));
  patch(byId("pod"), podPanel(cluster.pods));
  patch(byId("pods"), podsTable(pods));
  patch(byId("nodes"), shown.length ? [...shown.map((node) => nodePanel(node, isShown)), ...links] : [nothing]);
  for (const id of CONTROLS) if (byId(id).value !== view(id)) byId(id).value = view(id);
}

function showAge() {
  const age = Math.round((Date.now() - takenAt) / 1000);
  const trouble = failure && `${cluster ? "Out of date" : "Nothing is known yet"}: ${failure}`;
  patch(byId("age"), [new Text(cluster ? `Updated ${age} s ago` : "Loading")]);
  patch(byId("gaps"), [trouble || cluster?.gaps.join(" ")].flatMap((text) => (text ? new Text(text) : [])));
  document.body.classList.toggle("stale", Boolean(cluster && (failure || age > STALE_SECONDS)));
}

async function refresh() {
  await load();
  setTimeout(refresh, EVERY_MS);
  render();
  showAge();
}

async function load() {
  try {
    /** @type {Cluster | {error: string}} */
    const answer = await (await fetch("cluster.json", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    if ("error" in answer) failure = answer.error;
    else [cluster, takenAt, failure] = [answer, Date.now() - 1000 * answer.ageSeconds, ""];
  } catch {
    failure = "gpuyard ui does not answer.";
  }
}

for (const id of CONTROLS) {
  byId(id).addEventListener("input", () => {
    history.replaceState(null, "", urlWith({ [id]: byId(id).value, teams: "", pods: "", nodes: "" }));
    render();
  });
}
addEventListener("click", (event) => {
  const [link, pod] = [event.target instanceof Element && event.target.closest("a"), view("pod")];
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  render();
  if (view("pod") && view("pod") !== pod) byId("pod").focus();
});
addEventListener("popstate", render);
setInterval(showAge, 1000);
refresh();
