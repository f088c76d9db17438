// The tables of namespaces and of pods, and one pod's past.

/** @import {Pod, Quota, Waiting} from "./model.js" */
import { draw, link, make, paged, view } from "./dom.js";
import { figure, fullName, gpus, size, sum, unused, wasteOf } from "./model.js";

const ROWS_A_PAGE = 20;

/**
 * A heading, the value to sort by, and the cell.
 * @template T @typedef {[string, (row: T) => string | number, (row: T) => Node | string]} Column
 */

/** Figures sort with the greatest first. @template T @param {string} name @param {T[]} rows @param {Column<T>[]} columns */
function table(name, rows, columns) {
  const sort = `${name}-by`;
  const [isReversed, chosen] = [view(sort).startsWith("-"), columns.find(([heading]) => heading === view(sort).replace(/^-/, "")) ?? columns[0]];
  const sorted = rows.toSorted((...pair) => {
    const [a, b] = pair.map(chosen[1]);
    return (typeof a === "string" ? a.localeCompare(`${b}`) : Number(b) - a) * (isReversed ? -1 : 1);
  });
  const headings = columns.map((column) => {
    const [heading, value] = column;
    const order = column === chosen ? ((typeof value(rows[0]) === "string") === isReversed ? "descending" : "ascending") : undefined;
    return make("th", { "aria-sort": order }, link({ [sort]: order && !isReversed ? `-${heading}` : heading, [name]: "" }, heading));
  });
  const { shown, links } = paged(name, sorted, ROWS_A_PAGE);
  const body = shown.map((row) => make("tr", { "data-key": columns[0][1](row) }, ...columns.map(([, , cell]) => make("td", {}, cell(row)))));
  return [make("div", { class: "table" }, make("table", {}, make("thead", {}, make("tr", {}, ...headings)), make("tbody", {}, ...body))), ...links];
}

/** @param {Pod[]} pods @param {Waiting[]} waiting @param {Quota[]} quotas */
export function teamsTable(pods, waiting, quotas) {
  const teams = [...new Set([...pods, ...waiting, ...quotas].map((it) => it.namespace))].map((name) => {
    /** @param {{namespace: string}} it */
    const isOwn = (it) => it.namespace === name;
    const own = pods.filter(isOwn);
    const busy = own.some((pod) => pod.computeUsed != null) ? sum(own, (pod) => pod.computeUsed ?? 0) / 100 : -1;
    return { name, own, busy, granted: sum(own, (pod) => pod.gpus), waiting: waiting.filter(isOwn).length, quotas: quotas.filter(isOwn) };
  });
  /** @typedef {typeof teams[0]} Team */
  /** @param {string} heading @param {(team: Team) => number} value @param {(value: number) => string} text @returns {Column<Team>} */
  const column = (heading, value, text = gpus) => [heading, value, (team) => (value(team) < 0 ? "–" : text(value(team)))];
  /** @type {Column<Team>[]} */
  const columns = [
    ["Namespace", (team) => team.name, (team) => link({ namespace: team.name, pods: "", nodes: "" }, team.name)],
    ["Quota used", (team) => Math.max(-1, ...team.quotas.map((it) => it.used / (it.hard || 1))), (team) => team.quotas.map((it) => `${it.used} of ${it.hard}`).join(", ") || "–"],
    column("GPUs granted", (team) => team.granted),
    column("GPUs busy", (team) => team.busy),
    column("Memory unused", (team) => sum(team.own, unused), size),
    column("Pods", (team) => team.own.length),
    column("Idle", (team) => team.own.filter((pod) => pod.waste?.isIdle).length),
    column("Waiting", (team) => team.waiting),
  ];
  return teams.length ? [make("h2", {}, "Namespaces"), ...table("teams", teams, columns)] : [];
}

/** @param {Pod[]} pods */
export function podsTable(pods) {
  /** @type {Column<Pod>[]} */
  const columns = [
    ["Pod", fullName, (pod) => link({ pod: fullName(pod) }, fullName(pod))],
    ["Node", (pod) => pod.node, (pod) => `${pod.node}, GPU ${pod.cards.join(", ")}`],
    ["GPUs", (pod) => pod.gpus, (pod) => gpus(pod.gpus)],
    ["Busy", (pod) => pod.computeUsed ?? -1, (pod) => figure(pod.computeUsed, "%")],
    ["Used", (pod) => pod.usedMiB ?? -1, (pod) => (pod.usedMiB == null ? "–" : size(pod.usedMiB))],
    ["Granted", (pod) => pod.memoryMiB, (pod) => (pod.memoryMiB ? size(pod.memoryMiB) : "–")],
    ["Waste", (pod) => (pod.waste ? pod.gpus : 0), wasteOf],
  ];
  return pods.length ? [make("h2", {}, `Pods (${pods.length})`), ...table("pods", pods, columns)] : [];
}

/** @param {string} title @param {number[][]} points Ages in seconds, with values. @param {number} share @param {(value: number) => string} text */
function chart(title, points, share, text) {
  const [left, right, top, bottom] = [64, 460, 12, 130];
  const minutes = 2 * Math.max(1, Math.ceil((points[0]?.[0] ?? 0) / 120));
  const most = Math.max(1, share, ...points.map(([, value]) => value));
  /** @param {number} age */
  const x = (age) => right - ((right - left) * age) / (60 * minutes);
  /** @param {number} value */
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const ticks = [0, 0.5, 1].flatMap((part) => [
    draw("line", { x1: left, x2: right, y1: y(most * part), y2: y(most * part) }),
    draw("text", { x: left - 8, y: y(most * part) + 4, "text-anchor": "end" }, text(most * part)),
    draw("text", { x: x(60 * minutes * part), y: bottom + 18, "text-anchor": "middle" }, part ? `${minutes * part} min ago` : "now"),
  ]);
  const limit = share ? [draw("line", { class: "share", x1: left, x2: right, y1: y(share), y2: y(share) })] : [];
  const line = draw("polyline", { points: points.map(([age, value]) => `${x(age)},${y(value)}`).join(" ") });
  const caption = make("figcaption", {}, title, make("small", {}, share ? ` dashed: its share, ${text(share)}` : ""));
  return make("figure", {}, caption, draw("svg", { viewBox: "0 0 480 154", role: "img", "aria-label": title }, ...ticks, ...limit, line));
}

/** The pod that the URL names. @param {Pod[]} pods */
export function podPanel(pods) {
  if (!view("pod")) return [];
  const pod = pods.find((pod) => fullName(pod) === view("pod"));
  const heading = make("h2", {}, view("pod"), make("small", {}, link({ pod: "" }, "Close")));
  if (!pod?.record) return [heading, make("p", {}, pod ? "It has no readings: it has not started, or its node's agent does not answer." : "It holds no GPU.")];
  const { history, peakMiB } = pod.record;
  const charts = [
    chart("Time busy", history.map(([age, busy]) => [age, busy]), 100 * pod.gpus, (value) => figure(value, "%")),
    chart("Memory used", history.map(([age, , mib]) => [age, mib]), pod.memoryMiB, size),
  ];
  return [heading, make("p", {}, `On ${pod.node}. Its peak on one card is ${size(peakMiB)}. `, make("b", {}, wasteOf(pod))), make("div", { class: "charts" }, ...charts)];
}
