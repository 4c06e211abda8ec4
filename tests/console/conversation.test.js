// Trying an agent, and a context as a conversation and a graph.

import assert from "node:assert/strict";
import { consoleTest, download, imageWidth, KEYS, press, SIGN_IN, see, signIn } from "./support.js";

async function say(page, text) {
  await see(page, "#composer button:enabled");
  await page.locator("#text").fill(text);
  await page.keyboard.press("Enter");
}

consoleTest("the sailboat is drawn and refined, and the graph joins the two", async ({ page, serve }) => {
  const server = await serve();
  await page.goto(`${server.console}try`);
  await press(page, "Generate an image of a sailboat on the ocean.");
  await press(page, "Send");
  await see(page, ".exchange header", "Completed");
  assert.equal(await imageWidth(page, ".artifact img"), 96);
  await say(page, "Please modify the sailboat to be red.");
  await see(page, ".edge", "refined");
  await page.locator(".node img").nth(1).waitFor();
  const [first, second] = await Promise.all((await page.locator(".node").all()).map((node) => node.boundingBox()));
  assert.ok(first.x + first.width < second.x);
  assert.equal(await page.locator("#text").inputValue(), "");
  await page.locator(".node").nth(1).click();
  await see(page, ".facts", "Refers to");
});

consoleTest("a planner's graph has its children, from either end", async ({ page, serve }) => {
  const server = await serve();
  const task = await server.send("plan", { agent: "script" });
  const graph = async () => [
    await page.locator(".node .title").allTextContents(),
    await page.locator(".edge").allTextContents(),
  ];
  const expected = [
    ["plan", "Find flights", "Find hotels"],
    ["calls", "calls"],
  ];
  await page.goto(`${server.console}context?id=${task.contextId}`);
  assert.deepEqual(await graph(), expected);
  await page.locator(".node").first().click();
  await see(page, ".timeline", "Called default for flights");
  await page.locator("#children").getByRole("link", { name: "hotels" }).click();
  await see(page, ".facts", "Parent");
  await page.getByRole("link", { name: "Conversation" }).click();
  await see(page, ".conversation", "Find hotels");
  assert.deepEqual(await graph(), expected);
});

consoleTest("the operator answers their own task and another's", async ({ page, serve }) => {
  const server = await serve(SIGN_IN);
  await signIn(page, `${server.console}try`);
  await say(page, "ask");
  await see(page, ".conversation", "What should I echo?");
  await see(page, "#composer label", "Answer");
  await say(page, "Ahoy");
  await see(page, ".artifact", "Ahoy");
  await see(page, ".exchange header", "key:olga");
  assert.equal(await page.locator(".exchange").count(), 1);

  const task = await server.send("ask");
  await page.goto(`${server.console}context?id=${task.contextId}&task=${task.id}`);
  const data = { text: "Ahoy", task: task.id, context: task.contextId, question: "an earlier one" };
  const headers = { "A2ad-Console": "1", Authorization: `Bearer ${KEYS.olga}` };
  const refused = await page.request.post(`${server.console}send`, { data, headers });
  assert.equal(refused.status(), 400);
  assert.equal(await server.state(task.id), "TASK_STATE_INPUT_REQUIRED");
  await say(page, "Aye");
  await see(page, ".artifact", "Aye");
  await see(page, ".message", "by key:olga");
  await see(page, "#read-only");
});

consoleTest("a file is sent, and a direct reply or a refusal is shown in the form", async ({ page, serve }) => {
  const server = await serve(["--max-request-size", "64KiB"]);
  await page.goto(`${server.console}try`);
  await say(page, "");
  await see(page, "[role=alert]", "Write a message or choose a file.");
  await say(page, "say hello there");
  await see(page, ".direct-reply", "hello there");
  for (const length of [70_000, 200_000]) {
    await say(page, "x".repeat(length));
    await see(page, "[role=alert]", length < 100_000 ? "request size limit" : "form size limit");
  }
  await page.locator("#text").clear();

  const choose = (buffer) =>
    page.getByLabel("File to send").setInputFiles({ name: "ä.csv", mimeType: "text/csv", buffer });
  await choose(Buffer.alloc(70_000));
  await press(page, "Send");
  await see(page, "[role=alert]", "larger than the server's limit");
  const content = Buffer.alloc(60_000, "a,\xff\n", "latin1");
  await choose(content);
  await press(page, "Send");
  const saved = await download(page, page.locator(".artifact").getByRole("link", { name: "ä.csv" }));
  assert.deepEqual(saved, { name: "ä.csv", content });
});

consoleTest("a direct reply's image is shown, and its file downloads", async ({ page, serve }) => {
  const server = await serve();
  assert.equal((await page.goto(`${server.console}try?agent=nosuch`)).status(), 404);
  await see(page, "main", 'No agent named "nosuch"');
  const svg = '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"/>';
  const bytes = Buffer.alloc(2_200_000, "ab");
  const parts = [
    { raw: btoa(svg), filename: "dot.svg", mediaType: "image/svg+xml" },
    { raw: bytes.toString("base64"), filename: "large.bin" },
  ];
  server.write("reply.json", `${JSON.stringify({ message: { parts } })}\n`);
  // A reply that takes over a second becomes a task, which can happen on a busy machine.
  do {
    await page.goto(`${server.console}try?agent=canned`);
    await say(page, "hello");
    await see(page, ".direct-reply, .conversation");
  } while (!page.url().includes("try?"));
  assert.equal(await imageWidth(page, ".direct-reply img"), 7);
  const { name, content } = await download(page, page.getByRole("link", { name: "large.bin" }));
  assert.ok(name === "large.bin" && content.equals(bytes));
});

consoleTest("a conversation names a very large task by its id", async ({ page, serve }) => {
  const server = await serve(["--max-request-size", "16MiB"]);
  const task = await server.send([{ text: "hello" }, { text: "x".repeat(9 << 20) }], { agent: "script" });
  await page.goto(`${server.console}context?id=${task.contextId}`);
  assert.equal(await page.locator("h1").textContent(), task.id);
});
