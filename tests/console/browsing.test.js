// The overview, the list, the search, and what every page does.

import assert from "node:assert/strict";
import { consoleTest, KEYS, lastingPort, press, SIGN_IN, see, signIn } from "./support.js";

async function titles(page) {
  await see(page, "#filters");
  return page.locator("#tasks .title").allTextContents();
}

consoleTest("empty pages say what to do, and the overview fills by itself", async ({ page, serve }) => {
  const server = await serve();
  await page.goto(`${server.console}tasks`);
  await see(page, "#welcome a", "Try an agent");
  await page.getByRole("link", { name: "Overview" }).click();
  await see(page, "#workers", "No worker is connected");
  await see(page, "#replicas", "this one");
  await see(page, "#welcome a", "Try an agent");

  await server.send("crash", { agent: "script" });
  await server.send("hello");
  await server.send("hello again");
  await see(page, "#totals a", "Completed 2");
  await see(page, "#totals a", "Failed 1");
  await see(page, "#failures li", "no such row");
  await page.getByRole("link", { name: "Failed 1" }).click();
  await page.waitForURL(/tasks\?state=failed$/);
  assert.deepEqual(await titles(page), ["crash"]);
});

consoleTest("the list has its filters and its page in the URL", async ({ page, serve }) => {
  const server = await serve(SIGN_IN);
  const asking = await server.send("ask");
  await server.send("hello", { agent: "script" });
  for (let number = 1; number <= 31; number++) await server.send(`echo ${number}`);
  await signIn(page, `${server.console}tasks`);

  await page.getByLabel("State").selectOption("Completed");
  await page.getByLabel("Agent").selectOption("default");
  await page.getByLabel("Caller").fill("key:alice");
  await press(page, "Filter");
  await page.waitForURL(/state=completed/);
  assert.deepEqual((await titles(page)).slice(0, 2), ["echo 31", "echo 30"]);
  await page.getByRole("link", { name: "Older" }).click();
  await page.waitForURL(/page=/);
  assert.deepEqual(await titles(page), ["echo 1"]);
  assert.equal(await page.getByLabel("Agent").inputValue(), "(default)");

  for (const [query, expected] of [
    ["agent=script", ["hello"]],
    [`context=${asking.contextId}`, ["ask"]],
    ["state=input-required&age=1h", ["ask"]],
    ["age=over-1h", []],
    ["caller=key:olga", []],
  ]) {
    await page.goto(`${server.console}tasks?${query}`);
    assert.deepEqual(await titles(page), expected, query);
  }
  await see(page, "h2", "No tasks match");
  for (const query of ["state=asleep", "caller=alice", "page=7"]) {
    const url = `${server.console}tasks?${query}`;
    assert.equal((await fetch(url, { headers: { Authorization: `Bearer ${KEYS.olga}` } })).status, 400);
    await page.goto(url);
    await see(page, "#filters");
  }
});

consoleTest("the keyboard finds a task or a context, and keeps its place in a refresh", async ({ page, serve }) => {
  const server = await serve();
  const task = await server.send("hello", { contextId: "../a b&c#d" });
  await page.goto(server.console);
  for (const [id, selector, text] of [
    [` ${task.id} `, "h2", "Timeline"],
    [task.contextId, ".conversation", "hello"],
    ["nothing", "h1", "Nothing has this id"],
  ]) {
    await page.keyboard.press("/");
    await page.keyboard.insertText(id);
    await page.keyboard.press("Enter");
    await see(page, selector, text);
    await page.waitForLoadState();
  }

  await page.goto(`${server.console}tasks`);
  await page.getByLabel("Caller").fill("half typed");
  await page.getByRole("link", { name: "hello" }).focus();
  await server.send("newer");
  await see(page, "#tasks", "newer");
  assert.equal(await page.getByLabel("Caller").inputValue(), "half typed");
  await page.keyboard.press("Enter");
  await page.waitForURL(`**/task?id=${task.id}`);
});

consoleTest(
  "every page fits a narrow window, follows the dark scheme and stays on its origin",
  async ({ page, serve }) => {
    const server = await serve();
    const task = await server.send("long".repeat(200));
    await server.send("fail", { contextId: task.contextId, referenceTaskIds: [task.id] });
    const origins = new Set();
    page.on("request", (request) => origins.add(new URL(request.url()).origin));
    await page.setViewportSize({ width: 360, height: 700 });
    for (const path of ["", "tasks", `task?id=${task.id}`, `context?id=${task.contextId}`, "try", "missing"]) {
      await page.goto(server.console + path);
      assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), path);
    }
    assert.deepEqual([...origins], [new URL(server.console).origin]);

    const brightness = () => page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)));
    assert.ok((await brightness()) > 200);
    await page.emulateMedia({ colorScheme: "dark" });
    assert.ok((await brightness()) < 50);
  },
);

consoleTest("a page says when the server is gone, and then shows the rerun", async ({ page, serve }) => {
  const server = await serve(SIGN_IN, await lastingPort());
  const task = await server.send("rerun never", { agent: "script", wait: false });
  await signIn(page, `${server.console}task?id=${task.id}`);
  await see(page, ".timeline", "This is try 1.");
  await server.kill();
  await see(page, "#connection", "Lost the connection");
  await server.start();
  await see(page, "#state", "Completed");
  await see(page, ".timeline .badge", "Completed");
  assert.match(await page.locator(".timeline").textContent(), /try 1\..*Attempt 2.*try 2\./s);
  assert.equal(await page.locator(".attempt").count(), 1);
  assert.equal(await page.locator("#connection").textContent(), "");

  // "Last events" starts in the middle of an attempt, as this does.
  const events = Number(await page.locator(".timeline").getAttribute("data-events"));
  await page.goto(`${server.console}task?id=${task.id}&after=${events - 1}&attempt=0`);
  await see(page, ".timeline .badge", "Completed");
  assert.equal(await page.locator(".attempt").count(), 0);
});

consoleTest("dragging over a short id selects the whole id", async ({ page, serve }) => {
  const server = await serve();
  const task = await server.send("hello");
  await page.goto(`${server.console}tasks`);
  const { x, y, width, height } = await page.getByTitle(task.id).boundingBox();
  assert.ok(width < 100);
  await page.mouse.move(x + width + 5, y + height / 2);
  await page.mouse.down();
  await page.mouse.move(x + width / 2, y + height / 2, { steps: 5 });
  await page.mouse.up();
  await page.keyboard.press("ControlOrMeta+C");
  await page.getByRole("searchbox").press("ControlOrMeta+V");
  assert.equal(await page.getByRole("searchbox").inputValue(), task.id);
});
