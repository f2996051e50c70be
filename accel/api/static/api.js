// Reads the public API with the viewer's token.
"use strict";

// The API lies beside this page, under whatever prefix a proxy has given both.
const SERVICE = location.origin + location.pathname.replace(/\/ui\/*$/, "");
const TOKEN = `token of ${SERVICE}`;
const TIMEOUT_SECONDS = 30;

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function get(path, query = {}, seconds = TIMEOUT_SECONDS) {
  const token = sessionStorage.getItem(TOKEN);
  let reply;
  try {
    reply = await fetch(`${SERVICE}/v2/${path}?${new URLSearchParams(query)}`, {
      // Only the noauth strategy believes a role that the caller names.
      headers: token ? { "X-Auth-Token": token } : { "X-Roles": "admin" },
      cache: "no-store",
      redirect: "error",
      signal: AbortSignal.timeout(1000 * seconds),
    });
    if (reply.ok) return await reply.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw new Refused(0, `${SERVICE} did not answer within ${seconds} seconds.`);
    throw new Refused(0, `No answer from ${SERVICE}. Is accel running?`);
  }
  const message = await reply
    .json()
    .then((body) => JSON.parse(body.error_message).faultstring)
    // Keystone's middleware and proxies word their own errors.
    .catch(() => `${SERVICE} answered ${reply.status}.`);
  throw new Refused(reply.status, message);
}

async function* pages(path, seconds) {
  let query = {};
  for (;;) {
    const page = await get(path, query, seconds);
    yield page;
    if (!page.next) return;
    // The query alone, so that the token goes nowhere but to this service.
    query = new URL(page.next).search;
  }
}
