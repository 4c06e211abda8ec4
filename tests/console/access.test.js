// Signing in, requests from other origins, untrusted content, and a proxy in front.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, renameSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { join } from "node:path";
import { consoleTest, download, imageWidth, KEYS, listen, press, SIGN_IN, see, signIn } from "./support.js";

consoleTest("only an operator's key signs in, and the session ends with the key", async ({ page, serve }) => {
  const server = await serve(SIGN_IN);
  const task = await server.send("private words");
  const artifact = `artifact?id=${task.id}&artifact=${task.artifacts[0].artifactId}`;
  const pages = ["task", "timeline", "search", "event", "part"].map((name) => `${name}?id=${task.id}&event=1`);
  for (const path of ["", "tasks", "try", `context?id=${task.contextId}`, artifact, ...pages]) {
    const as = (key) => fetch(server.console + path, { headers: key && { Authorization: `Bearer ${key}` } });
    const statuses = [await as(), await as(KEYS.alice), await as(KEYS.olga)].map((response) => response.status);
    assert.deepEqual(statuses, [401, 403, 200], path);
  }
  const unsigned = { method: "POST", headers: { "A2ad-Console": "1" }, body: JSON.stringify({ id: task.id }) };
  assert.equal((await fetch(`${server.console}delete`, unsigned)).status, 401);

  const url = `${server.console}task?id=${task.id}`;
  await page.goto(url);
  for (const [key, complaint] of [
    ["wrong", /valid/],
    [KEYS.alice, "is not an operator"],
  ]) {
    await page.getByLabel("Key or token").fill(key);
    await press(page, "Sign in");
    await see(page, "[role=alert]", complaint);
  }
  assert.deepEqual(await page.context().cookies(), []);
  await signIn(page, url);
  await see(page, "h1", "private words");
  assert.equal(await page.evaluate(() => document.cookie), "");
  assert.ok(!(await page.content()).includes(KEYS.olga) && !server.log.includes(KEYS.olga));
  await press(page, "Sign out");
  await see(page, "h1", "Sign in");
  assert.deepEqual(await page.context().cookies(), []);

  await signIn(page, url);
  server.write("new-keys", `alice ${KEYS.alice}\n`);
  renameSync(join(server.folder, "new-keys"), join(server.folder, "keys"));
  await see(page, "h1", "Sign in");
});

consoleTest("another server on the host receives nothing that opens the console", async ({ t, page, serve }) => {
  const server = await serve(SIGN_IN);
  await signIn(page, server.console);
  let cookie = "";
  const other = http.createServer((request, response) => {
    cookie = request.headers.cookie;
    response.setHeader("Content-Type", "text/html").end("Hello");
  });
  await page.goto(`http://127.0.0.1:${await listen(t, other)}/`);
  assert.equal(await page.evaluate(() => localStorage.length), 0);
  assert.ok(!cookie.includes(KEYS.olga));
  const value = cookie.split("=")[1];
  for (const headers of [{ cookie }, { cookie, "a2ad-session": value }, { authorization: `Bearer ${value}` }]) {
    assert.equal((await fetch(server.console, { headers })).status, 401);
    assert.equal((await fetch(`http://${server.address}/tasks`, { headers })).status, 401);
  }

  await page.goto(server.console);
  await see(page, ".account", "key:olga");
  const [sealed] = await page.evaluate(() => Object.values(localStorage));
  assert.equal((await fetch(server.console, { headers: { "a2ad-session": sealed } })).status, 401);
  const replica = await serve(SIGN_IN);
  assert.equal((await fetch(replica.console, { headers: { cookie, "a2ad-session": sealed } })).status, 200);
});

consoleTest("a session opens images, downloads, events and new tabs", async ({ page, serve }) => {
  const server = await serve(SIGN_IN);
  const task = await server.send("Generate an image of a sailboat on the ocean.");
  const url = `${server.console}task?id=${task.id}`;
  await signIn(page, url);
  assert.equal(await imageWidth(page, ".artifact img"), 96);
  const file = await download(page, page.locator(".artifact a[download]").first());
  const [part] = task.artifacts[0].parts;
  assert.deepEqual(file, { name: part.filename, content: Buffer.from(part.raw, "base64") });
  await page.getByRole("link", { name: "Event 1 as JSON" }).first().click();
  await see(page, "pre", '"sequence": 1');

  const tab = await page.context().newPage();
  await tab.goto(url);
  await see(tab, "h2", "Timeline");
});

consoleTest("consoles on two ports of one host keep their own sessions", async ({ page, serve }) => {
  const first = await serve(SIGN_IN);
  const second = await serve(["--api-keys", "keys", "--operator", "key:alice"]);
  await signIn(page, first.console);
  await signIn(page, second.console, KEYS.alice);
  await press(page, "Sign out");
  await see(page, "h1", "Sign in");
  await page.goto(first.console);
  await see(page, ".account", "key:olga");
});

for (const flags of [[], SIGN_IN]) {
  const name = `a page on another port can only link to a console ${flags.length ? "with" : "without"} sign-in`;
  consoleTest(name, async ({ t, page, serve }) => {
    const server = await serve(flags);
    const task = await server.send("Generate an image of a sailboat on the ocean.");
    if (flags.length) await signIn(page, server.console);
    const image = `${server.console}artifact?id=${task.id}&artifact=${task.artifacts[0].artifactId}`;
    const other = `<a href="${server.console}tasks">Link</a><img src="${image}"><iframe src="${server.console}"></iframe>
      <form method="post" enctype="text/plain" action="${server.console}delete">
      <input name='{"id":"${task.id}","x":"' value='"}'><button>Go</button></form>`;
    const port = await listen(
      t,
      http.createServer((_, response) => response.setHeader("Content-Type", "text/html").end(other)),
    );

    await page.goto(`http://127.0.0.1:${port}/`);
    assert.equal(await page.locator("img").evaluate((it) => it.naturalWidth), 0);
    assert.equal(await page.frameLocator("iframe").locator("#agents").count(), 0);
    const body = JSON.stringify({ id: task.id });
    await page.evaluate(
      async ([url, body]) => {
        const options = { method: "POST", credentials: "include", body, headers: { "A2ad-Console": "1" } };
        await Promise.allSettled([fetch(url, options), fetch(url, { ...options, mode: "no-cors" })]);
      },
      [`${server.console}delete`, body],
    );
    await press(page, "Go");
    await see(page, ".problem", "did not come from the console");
    // Over plain HTTP, a browser tells a host other than localhost nothing of where a request comes from.
    assert.equal((await page.request.post(`${server.console}delete`, { data: body })).status(), 403);
    assert.equal(await server.state(task.id), "TASK_STATE_COMPLETED");

    await page.goto(`http://127.0.0.1:${port}/`);
    await page.getByRole("link").click();
    await see(page, "#tasks", "sailboat");
  });
}

consoleTest("what callers and agents wrote stays text", async ({ page, serve }) => {
  const server = await serve();
  const markup = `"'></title></template><b id="injected">bold</b>`;
  const script = { raw: btoa("document.title = 'ran'"), filename: markup, mediaType: "text/javascript" };
  const parts = [
    { text: markup },
    { data: { [markup]: markup } },
    { url: "https://a.invalid/", filename: markup },
    script,
  ];
  const task = await server.send(parts, { contextId: markup });
  await server.send(markup, { contextId: markup, referenceTaskIds: [task.id] });
  const query = encodeURIComponent(markup);
  for (const path of [
    "",
    `tasks?context=${query}`,
    `context?id=${query}`,
    `search?id=${query}x`,
    `task?id=${task.id}`,
  ]) {
    const response = await page.goto(server.console + path);
    await see(page, "main", markup);
    assert.equal(await page.locator("#injected, [href*='a.invalid'], [src*='a.invalid']").count(), 0, path);
    assert.match(response.headers()["content-security-policy"], /^default-src 'none'; script-src 'self';/);
  }
  const links = await page.locator("figure a").evaluateAll((links) => links.map((link) => link.href));
  assert.equal(links.length, 2);
  for (const link of links) {
    const { headers } = await fetch(link);
    assert.equal(headers.get("content-type"), "application/octet-stream");
    assert.equal(headers.get("cache-control"), "no-store");
    assert.equal(headers.get("x-content-type-options"), "nosniff");
    assert.match(headers.get("content-disposition"), /^attachment/);
    assert.match(headers.get("content-security-policy"), /sandbox/);
  }
});

consoleTest("it works under the path prefix of a proxy that ends TLS and changes Host", async ({ t, page, serve }) => {
  const server = await serve(SIGN_IN);
  const certificate =
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert";
  execFileSync("openssl", certificate.split(" "), { cwd: server.folder, stdio: "ignore" });
  const [key, cert] = ["key", "cert"].map((name) => readFileSync(join(server.folder, name)));
  const strays = [];
  const proxy = https.createServer({ key, cert }, (request, response) => {
    if (!request.url.startsWith("/ops/a2ad/")) {
      strays.push(request.url);
      return response.writeHead(404).end();
    }
    const { host: _, ...headers } = request.headers;
    const onward = http.request(server.console + request.url.slice("/ops/a2ad/".length), {
      method: request.method,
      headers,
    });
    onward.on("response", (answer) => answer.pipe(response.writeHead(answer.statusCode, answer.headers)));
    request.pipe(onward.on("error", () => response.destroy()));
  });
  await signIn(page, `https://127.0.0.1:${await listen(t, proxy)}/ops/a2ad/`);
  const [{ path, secure, httpOnly, sameSite }] = await page.context().cookies();
  assert.deepEqual([path, secure, httpOnly, sameSite], ["/ops/a2ad", true, true, "Lax"]);

  await page.getByRole("link", { name: "Try an agent" }).first().click();
  await see(page, "#composer button:enabled");
  await page.getByLabel("Message").fill("Generate an image of a sailboat on the ocean.");
  await press(page, "Send");
  await see(page, ".exchange header", "Completed");
  assert.equal(await imageWidth(page, ".artifact img"), 96);
  await page.waitForLoadState();
  await page.getByRole("searchbox").fill(await page.locator(".exchange .id").getAttribute("title"));
  await page.keyboard.press("Enter");
  await see(page, "h2", "Timeline");
  await press(page, "Delete");
  await press(page, "Delete task");
  await see(page, "h2", "No tasks yet");
  await press(page, "Sign out");
  await see(page, "h1", "Sign in");
  assert.deepEqual(strays, []);
});

consoleTest("a trusted header names an operator only under a known host", async ({ serve }) => {
  const server = await serve([
    ...SIGN_IN,
    ...["--trust-header", "x-user", "--trust-peer", "127.0.0.1", "--operator", "header:olga"],
    ...["--public-url", "https://agents.example", "--allow-origin", "https://ops.example:8443"],
  ]);
  const status = async (headers, path = "", body = undefined) => {
    const request = http.request(server.console + path, { method: body ? "POST" : "GET", headers });
    const [response] = await once(request.end(body), "response");
    return response.resume().statusCode;
  };
  for (const host of ["localhost", "127.0.0.1", "agents.example", "ops.example:8443", "other.example"]) {
    const headers = { host, "x-user": "olga", "a2ad-console": "1" };
    const statuses = [await status(headers), await status(headers, "resume", '{"agent":"script"}')];
    assert.deepEqual(statuses, host === "other.example" ? [403, 403] : [200, 204], host);
  }
  assert.equal(await status({ host: "other.example", authorization: `Bearer ${KEYS.olga}` }), 200);
});

consoleTest("a form cannot be sent before the script has loaded", async ({ page, serve }) => {
  const server = await serve(SIGN_IN);
  const script = new Promise((resolve) => page.route("**/forms.js", resolve, { times: 1 }));
  await page.goto(server.console, { waitUntil: "commit" });
  await page.getByLabel("Key or token").fill(KEYS.olga);
  assert.ok(await page.getByRole("button").isDisabled());
  await (await script).continue();
  await press(page, "Sign in");
  await see(page, "button:enabled", "Sign out");
});

consoleTest("a form that stalls is ended by the server's read timeout", async ({ serve }) => {
  const server = await serve(["--read-timeout", "1s"]);
  for (const path of ["sign-in", "send"]) {
    const headers = { "a2ad-console": "1", "content-length": "100" };
    const request = http.request(server.console + path, { method: "POST", headers });
    request.write("{");
    const [response] = await once(request, "response", { signal: AbortSignal.timeout(25_000) });
    assert.match((await response.toArray()).join(""), /took too long/);
    request.destroy();
  }
});
