// Reads the public API with the viewer's token.
"use strict";

// The API lies beside this page, under whatever prefix a proxy has given both.
const SERVICE = location.origin + location.pathname.replace(/\/ui\/*$/, "");
const TOKEN = `token of ${SERVICE}`;
const TIMEOUT_MS = 30_000;

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function get(path, query = {}) {
  const token = sessionStorage.getItem(TOKEN);
  let reply;
  try {
    reply = await fetch(`${SERVICE}/v2/${path}?${new URLSearchParams(query)}`, {
      // Only the noauth strategy believes a role that the caller names.
      headers: token ? { "X-Auth-Token": token } : { "X-Roles": "admin" },
      cache: "no-store",
      redirect: "error",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (reply.ok) return await reply.json();
  } catch {
    throw new Refused(0, `No answer from ${SERVICE}. Is accel running?`);
  }
  const message = await reply
    .json()
    .then((body) => JSON.parse(body.error_message).faultstring)
    // Keystone's middleware and proxies word their own errors.
    .catch(() => `${SERVICE} answered ${reply.status}.`);
  throw new Refused(reply.status, message);
}

async function* pages(path, query = {}) {
  for (;;) {
    const page = await get(path, query);
    yield page;
    if (!page.next) return;
    // The marker alone, so that the token goes nowhere but to this service.
    query = { ...query, marker: new URL(page.next).searchParams.get("marker") };
  }
}
