// What /cluster.json holds, and how its figures read.

/**
 * @typedef {{namespace: string, name: string}} Named
 * @typedef {Named & {memoryMiB: number, compute: number, gpus: number, usedMiB?: number, computeUsed?: number}} Share
 * @typedef {{busyPercent: ?number, usedMiB: ?number, celsius: ?number, watts: ?number, isStale: boolean, history: [number, number][]}} Usage
 * @typedef {{index: number, name: string, offer: ?string, fault: ?object, sellableMiB: number, grantedMiB: number, compute?: number, foreignMiB?: number, cordoned?: boolean, pods: Share[], usage?: Usage}} Card
 * @typedef {{severity: string, evidence: string, fix: string}} Finding
 * @typedef {{name: string, cards: Card[], findings: Finding[]}} GpuNode
 * @typedef {{peakMiB: number, history: [age: number, percent: number, mib: number][]}} Past
 * @typedef {Named & {node: string, cards: number[], gpus: number, memoryMiB: number, usedMiB: ?number, computeUsed: ?number, record: ?Past, waste: ?{isIdle: boolean, enough: ?string}}} Pod
 * @typedef {Named & {used: number, hard: number}} Quota
 * @typedef {Named & {reason: string, findings: Finding[]}} Waiting
 * @typedef {{story: string, state: "open" | "done" | "failed", namespaces: string[]}} Eviction
 * @typedef {{nodes: GpuNode[], pods: Pod[], waiting: Waiting[], evictions: Eviction[], quotas?: Quota[], namespace?: string, gaps: string[], ageSeconds: number}} Cluster
 */

/** @template T @param {T[]} items @param {(item: T) => number} amount */
export const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
/** @param {number} part @param {number} whole */
export const percent = (part, whole) => (whole > 0 ? (100 * part) / whole : 0);
/** @param {number | null | undefined} value @param {string} unit */
export const figure = (value, unit) => (value == null ? "–" : Math.round(value) + unit);
/** @param {number} mib */
export const size = (mib) => (mib >= 1 << 20 ? `${(mib / (1 << 20)).toFixed(1)} TiB` : `${(mib / 1024).toFixed(1)} GiB`);
/** @param {Named} pod */
export const fullName = (pod) => `${pod.namespace}/${pod.name}`;
/** @param {number} cards */
export const gpus = (cards) => `${Number(cards.toFixed(2))}`;
/** A pod that has not started wastes nothing yet. @param {Pod} pod */
export const unused = (pod) => (pod.record ? Math.max(0, pod.memoryMiB - (pod.usedMiB ?? pod.memoryMiB)) : 0);
/** @param {Card} card */
export const fresh = (card) => (card.usage?.isStale ? undefined : card.usage);

/** @param {Card} card */
export function stateOf(card) {
  if (!card.offer) return card.fault ? "faulty" : "unavailable";
  if (card.compute == null) return card.cordoned ? "cordoned" : "idle";
  return card.offer.replace("TimeSliced", "time-sliced").toLowerCase();
}

/** @param {Pod} pod */
export function wasteOf({ waste }) {
  return [waste?.isIdle && "idle", waste?.enough && `${waste.enough} would do`].filter(Boolean).join("; ");
}
