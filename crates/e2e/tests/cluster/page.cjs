// Drives `gpuyard ui` in Chromium. Arguments: a scenario, its URL, Chromium's path, and a folder for screenshots.
const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

const [scenario, url, executablePath, folder] = process.argv.slice(2);

async function showsTheCluster(page) {
  await page.goto(url);
  await page.getByText(/2\.5 of 3\.0 GiB · \d+% of 30% busy/).waitFor();
  await page.getByText("Next step: drain and reboot the node").first().waitFor();
  await page.getByText(/it asks for 14000 MiB|the cards that it could use are held by/).waitFor();
  await page.getByText(/asks for 8 whole GPU.*more than 3/).waitFor();
  const [share, card] = await Promise.all([".part[title^='default/notebook']", ".shared .bar"].map((part) => page.locator(part).first().boundingBox()));
  assert.ok(Math.abs(share.width / card.width - 3072 / 14912) < 0.01);

  const backgrounds = new Set();
  for (const colorScheme of ["light", "dark"]) {
    await page.emulateMedia({ colorScheme });
    backgrounds.add(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
    await page.screenshot({ path: `${folder}/${colorScheme}.png`, fullPage: true });
  }
  assert.equal(backgrounds.size, 2);
}

const fetched = async (page) => (await page.request.get(`${url}/cluster.json`)).json();
const serve = (page, json) => page.route("**/cluster.json", (route) => route.fulfill({ json }));
const column = (page, table, at) => page.locator(`#${table} td:nth-child(${at})`).allTextContents();

async function keepsTheViewInTheUrl(page) {
  await page.locator("#pods").getByRole("link", { name: "Used" }).click();
  assert.deepEqual(await column(page, "pods", 1), ["default/train", "default/notebook"]);
  await page.locator(".part[title^='default/notebook']").press("Enter");
  await page.reload();
  await page.getByText("dashed: its share, 3.0 GiB").waitFor();
  await page.locator("#pod polyline[points*=' ']").first().waitFor({ state: "attached" });
  await page.screenshot({ path: `${folder}/pod.png`, fullPage: true });
  assert.deepEqual(await column(page, "pods", 1), ["default/train", "default/notebook"]);
  await page.goBack();
  await page.locator("#pod").waitFor({ state: "hidden" });
}

async function updatesInPlace(page) {
  const cluster = await fetched(page);
  const link = page.locator("#pods").getByRole("link", { name: "default/notebook" });
  await link.focus();
  await link.evaluate((element) => getSelection().selectAllChildren(element));
  const [notebook, train] = cluster.pods;
  await serve(page, { ...cluster, pods: [{ ...notebook, usedMiB: 99999 }, { ...train, name: "new" }] });
  await page.locator("#pods").getByText("default/new").waitFor();
  assert.deepEqual(await column(page, "pods", 1), ["default/notebook", "default/new"]);
  assert.deepEqual(await page.evaluate(() => [document.activeElement.textContent, `${getSelection()}`]), ["default/notebook", "default/notebook"]);
}

async function stripesAFaultyCardThatIsHeld(page) {
  const cluster = await fetched(page);
  const [node] = cluster.nodes;
  await serve(page, { ...cluster, nodes: [{ ...node, cards: node.cards.map((card) => ({ ...card, offer: null, fault: {} })) }] });
  const bar = page.locator(".faulty .bar:has([title^='default/train'])");
  assert.match(await bar.evaluate((element) => getComputedStyle(element, "::after").backgroundImage), /repeating/);
}

async function showsItsAge(page) {
  await serve(page, { error: "no rights" });
  await page.goto(url);
  await page.getByText("Nothing is known yet: no rights").waitFor();
  assert.equal(await page.getByText("No node").count(), 0);
  await serve(page, { ...(await fetched(page)), ageSeconds: 100 });
  await page.locator(".stale").getByText(/Updated 10\d s ago/).waitFor();
  await page.route("**/cluster.json", () => {});
  await page.getByText("Out of date: gpuyard ui does not answer").waitFor();
}

async function staysSmallWithAThousandNodes(page) {
  const real = await fetched(page);
  const [node] = real.nodes;
  const cards = Array.from({ length: 8 }, (_, index) => ({ ...node.cards[index % node.cards.length], index }));
  const nodes = Array.from({ length: 1000 }, (_, at) => ({ ...node, cards, name: `gpu-${at}` }));
  const pods = Array.from({ length: 8000 }, (_, at) => ({ ...real.pods[0], namespace: `team-${at % 100}`, name: `pod-${at}`, node: `gpu-${at % 1000}` }));
  await serve(page, { ...real, nodes, pods, waiting: [{ namespace: "a", name: "b", reason: "<img src=x>", findings: [] }] });
  await page.goto(url);
  await page.getByText("<img src=x>").waitFor();
  await page.locator("#nodes").getByRole("link", { name: "Next" }).click();
  await page.getByText("Page 2 of 40", { exact: true }).waitFor();
  assert.deepEqual([await page.locator(".card").count(), await page.locator("#pods tbody tr").count()], [200, 20]);
  await page.getByLabel("Filter").fill("GPU-999");
  assert.equal(await page.locator(".node").count(), 1);
  await page.getByLabel("Filter").fill("");
  await page.getByLabel("Namespace").selectOption("team-7");
  assert.deepEqual([await column(page, "teams", 1), await column(page, "teams", 6)], [["team-7"], ["80"]]);
}

async function showsOneTeam(page) {
  await page.goto(url);
  await page.locator("#teams").getByText("1.5 of 1.5").waitFor();
  await page.locator("#attention").getByText("idle; no GPU would do").waitFor();
  assert.deepEqual(await column(page, "pods", 1), ["vision/notebook", "vision/train"]);
  assert.equal(await page.locator(".part.others").count(), 2);
  assert.doesNotMatch(await page.content(), /speech|whisper/);
  await page.screenshot({ path: `${folder}/team.png`, fullPage: true });
}

/** The agents do not answer this user, as if a firewall stood before them. */
async function showsDividedCards(page) {
  await page.goto(url);
  await page.getByText(/Use is unknown on 2 of 2 nodes/).waitFor();
  for (const state of ["time-sliced", "mig"]) {
    const [part, bar] = await Promise.all([".part", ".bar"].map((it) => page.locator(`.card.${state}:has(.part) ${it}`).first().boundingBox()));
    assert.ok(part.width > bar.width / 10 && part.width < bar.width, state);
  }
  assert.equal(await page.getByText("Holding more than they use").count(), 0);
  await page.screenshot({ path: `${folder}/divided.png`, fullPage: true });
}

async function showsAMove(page) {
  await page.goto(url);
  await page.getByText(/to make room for default\/whole on node1, gpuyard moves default\/server/).waitFor();
}

async function isClosedToOtherSites(page) {
  const rebound = await page.request.get(`${url}/cluster.json`, { headers: { host: "other.test" } });
  assert.equal(rebound.status(), 400);
  await page.route("http://127.0.0.1:1234/", (route) => route.fulfill({ contentType: "text/html", body: "" }));
  await page.goto("http://127.0.0.1:1234/");
  await assert.rejects(page.evaluate((target) => fetch(target), `${url}/cluster.json`));
}

const SCENARIOS = {
  whole: [showsTheCluster, keepsTheViewInTheUrl, updatesInPlace, stripesAFaultyCardThatIsHeld, staysSmallWithAThousandNodes, showsItsAge],
  team: [showsOneTeam],
  moved: [showsAMove],
  divided: [showsDividedCards],
};

async function main() {
  const browser = await chromium.launch({ executablePath, args: ["--no-proxy-server"] });
  const page = await browser.newPage({ viewport: { width: 1280, height: 600 } });
  page.setDefaultTimeout(60000);
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  page.on("console", (message) => errors.push(message.text()));
  for (const step of SCENARIOS[scenario]) await step(page);
  assert.deepEqual(errors, []);
  await isClosedToOtherSites(await browser.newPage());
  await browser.close();
}

main();
