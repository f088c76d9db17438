// Each node's cards, as bars.

/** @import {Card, GpuNode, Share} from "./model.js" */
import { draw, make, urlWith } from "./dom.js";
import { figure, fresh, fullName, percent, size, stateOf, sum } from "./model.js";

const HISTORY = 60;
const HUES = [255, 175, 305, 80, 215, 350, 140];

/** @param {{name: string, detail: string, width: number, used?: number, hue?: number, href?: string}} part */
function part({ name, detail, width, used = 0, hue, href }) {
  const attributes = { class: hue ? "part" : "part others", "data-key": name, title: `${name}\n${detail}`, "aria-label": `${name}: ${detail}`, href };
  const element = make(href ? "a" : "div", attributes, make("b", {}, name), make("small", {}, detail));
  element.style.cssText = `width: ${width}%; --used: ${used}%; --hue: ${hue ?? 0}`;
  return element;
}

/** @param {Card} card @param {(pod: Share) => boolean} isShown */
function bar(card, isShown) {
  const pods = card.pods.filter(isShown);
  const parts = pods.map((pod, at) => {
    // A replica of a time-sliced card has no memory of its own.
    const memory = [pod.usedMiB, pod.memoryMiB || null].flatMap((mib) => (mib == null ? [] : size(mib))).join(" of ").replace(" GiB of", " of");
    const reserved = pod.compute > 0 && pod.compute < 100 ? ` of ${pod.compute}%` : "";
    const detail = memory + (pod.computeUsed == null ? "" : ` · ${figure(pod.computeUsed, "%")}${reserved} busy`);
    const granted = pod.memoryMiB || pod.gpus * card.sellableMiB;
    const [width, used] = [percent(granted, card.sellableMiB), percent(pod.usedMiB ?? 0, granted)];
    return part({ name: fullName(pod), detail, width, used, hue: HUES[(card.index * 2 + at) % HUES.length], href: urlWith({ pod: fullName(pod) }) });
  });
  const others = card.grantedMiB - sum(pods, (pod) => pod.memoryMiB);
  if (others > 0 && card.offer !== "TimeSliced") parts.push(part({ name: "Other pods", detail: size(others), width: percent(others, card.sellableMiB) }));
  if (card.foreignMiB) parts.push(part({ name: "No grant", detail: size(card.foreignMiB), width: percent(card.foreignMiB, card.sellableMiB), used: 100, hue: 25 }));
  return make("div", { class: "bar" }, ...parts);
}

/** @param {[number, number][]} history */
function sparkline(history) {
  const lines = ["busy", "memory"].map((name, which) => draw("polyline", { class: name, points: history.map((point, at) => `${at},${100 - point[which]}`).join(" ") }));
  const frame = { viewBox: `0 0 ${Math.min(HISTORY, Math.max(history.length, 12)) - 1} 100`, preserveAspectRatio: "none" };
  return draw("svg", frame, draw("title", {}, "Up to ten minutes: time busy (line) and memory used (dots)"), ...lines);
}

/** @param {GpuNode} node @param {(pod: Share) => boolean} isShown */
export function nodePanel(node, isShown) {
  const rows = node.cards.map((card) => {
    const [usage, state] = [fresh(card), stateOf(card)];
    const figures = usage
      ? [make("b", {}, figure(usage.busyPercent, "%")), ` busy · ${figure(usage.celsius, " °C")} · ${figure(usage.watts, " W")}`]
      : [card.usage ? "stale readings" : "no readings"];
    const label = make("span", {}, `GPU ${card.index}`, make("span", { class: "state" }, state));
    return make("div", { class: `card ${state}` }, label, bar(card, isShown), sparkline(card.usage?.history ?? []), make("span", { class: "figures" }, ...figures));
  });
  const models = [...new Set(node.cards.map((card) => card.name))].join(", ");
  return make("section", { class: "node", "data-key": node.name }, make("h2", {}, node.name, make("small", {}, models)), ...rows);
}
