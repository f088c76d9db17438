// Drives `gpuyard ui` in Chromium. Arguments: its URL, Chromium's path, and a folder for screenshots.
const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

const [url, executablePath, folder] = process.argv.slice(2);

async function showsTheCluster(page) {
  await page.goto(url);
  await page.getByText(/2\.5 of 3\.0 GiB · \d+% of 30% busy/).waitFor();
  await page.getByText("Next step: drain and reboot the node").waitFor();
  await page.getByText("InsufficientResourceOnSingleGPU").waitFor();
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

async function staysSmallWithAThousandNodes(page) {
  const real = await (await page.request.get(`${url}/cluster.json`)).json();
  const [node] = real.nodes;
  const cards = Array.from({ length: 8 }, (_, index) => ({ ...node.cards[index % node.cards.length], index }));
  const nodes = Array.from({ length: 1000 }, (_, at) => ({ ...node, cards, name: `gpu-${at}` }));
  const waiting = [{ namespace: "a", name: "b", reason: "<img src=x>" }];
  await page.route("**/cluster.json", (route) => route.fulfill({ json: { nodes, waiting, gaps: [] } }));
  await page.getByText("Page 1 of 40").waitFor();
  await page.getByText("<img src=x>").waitFor();
  await page.getByRole("button", { name: "Next" }).click();
  assert.equal(await page.locator(".card").count(), 200);
  await page.getByLabel("Filter").fill("GPU-999");
  assert.equal(await page.locator(".node").count(), 1);
}

async function isClosedToOtherSites(page) {
  const rebound = await page.request.get(`${url}/cluster.json`, { headers: { host: "other.test" } });
  assert.equal(rebound.status(), 400);
  await page.route("http://127.0.0.1:1234/", (route) => route.fulfill({ contentType: "text/html", body: "" }));
  await page.goto("http://127.0.0.1:1234/");
  await assert.rejects(page.evaluate((target) => fetch(target), `${url}/cluster.json`));
}

async function main() {
  const browser = await chromium.launch({ executablePath, args: ["--no-proxy-server"] });
  const page = await browser.newPage({ viewport: { width: 1280, height: 600 } });
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  page.on("console", (message) => errors.push(message.text()));
  await showsTheCluster(page);
  await staysSmallWithAThousandNodes(page);
  assert.deepEqual(errors, []);
  await isClosedToOtherSites(await browser.newPage());
  await browser.close();
}

main();
