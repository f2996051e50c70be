// What the viewer has chosen, the events that change it, and the refresh.
"use strict";

// These bound the size of the document, however large the fleet is.
const HOSTS_A_PAGE = 40;
const FEW_PROBLEMS = 5;
const MANY_PROBLEMS = 200;
const REFRESH_MS = 5000;
// The map shows these already; the audit's other findings are about Placement and Nova.
const ON_THE_MAP = ["lost", "still_open", "quarantined"];

const fields = $("filters").elements;
const view = { fleet: null, findings: [], page: 0, kind: "", expanded: false, expandedLists: [], opened: null };
let round = 0;
let timer;

// The filters live in the fragment, so that a view can be bookmarked and passed on.
function filters() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(["find", "type", "show"].map((name) => [name, given.get(name) ?? ""]));
}

function setFilters(changes) {
  const set = Object.entries({ ...filters(), ...changes }).filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(set)}`);
  view.page = 0;
  draw();
}

function draw() {
  if (!view.fleet) return;
  const chosen = filters();
  const mapped = !view.fleet.hostsHidden;
  drawSharing(view.fleet.sharing, view.expandedLists, { find: chosen.find, mapped });
  for (const id of ["attention", "free", "map"]) $(id).hidden = !mapped;
  if (mapped) drawFleet(chosen);
  else setText("totals", "Your project");
  $("fleet").hidden = false;
}

function drawFleet(chosen) {
  const { hosts, types, totals } = view.fleet;
  const sums = [counted(hosts.length, "host"), counted(totals.cards, "card"), `${counted(totals.units, "unit")} taken`];
  setText("totals", [...sums, `${totals.working.toLocaleString("en")} in progress`].join(" · "));
  drawAttention();
  setChildren($("types"), types.map((type) => drawType(type, chosen.type)));
  const titles = new Map([["", "All types"], ...types.map((type) => [type.key, titleOf(type)])]);
  if (!titles.has(chosen.type)) titles.set(chosen.type, chosen.type);
  setChildren(fields.type, [...titles].map(([value, title]) => el("option", { value }, title)));
  for (const [name, value] of Object.entries(chosen)) if (fields[name].value !== value) fields[name].value = value;
  drawHosts({ ...chosen, find: chosen.find.trim().toLowerCase() });
}

function drawAttention() {
  const all = [...view.fleet.problems, ...view.findings].sort((a, b) => severityRank(a.kind) - severityRank(b.kind));
  if (!all.some((problem) => problem.kind === view.kind)) view.kind = "";
  const chosen = all.filter((problem) => !view.kind || problem.kind === view.kind);
  const shown = chosen.slice(0, view.expanded ? MANY_PROBLEMS : FEW_PROBLEMS);
  const failing = all.some((problem) => !NOTICES.includes(problem.kind));
  $("attention").classList.toggle("failing", failing);
  setText("attention-title", failing ? "Needs attention" : "No failures");
  setChildren($("kinds"), drawKinds(all, view.kind));
  setChildren($("problems"), shown.map(drawProblem));
  const more = view.expanded ? `Show fewer (${shown.length} of ${chosen.length} shown)` : `${chosen.length - shown.length} more`;
  setText("more", chosen.length > FEW_PROBLEMS ? more : "");
}

function drawHosts(chosen) {
  const hosts = filtered(view.fleet.hosts, chosen);
  const last = Math.max(0, Math.ceil(hosts.length / HOSTS_A_PAGE) - 1);
  view.page = Math.min(view.page, last);
  const first = view.page * HOSTS_A_PAGE;
  const shown = hosts.slice(first, first + HOSTS_A_PAGE);
  const nothing = view.fleet.hosts.length ? "Nothing passes these filters." : "No agent has reported yet. Start accel-agent on a host.";
  setChildren($("hosts"), shown.length ? shown.map((host) => drawHost(host, { ...chosen, opened: view.opened })) : [el("p.empty.faint", nothing)]);
  const states = shown.flatMap((host) => host.cards).flatMap(unitsOf).map((unit) => unit.state);
  setChildren($("legend"), drawLegend(new Set(["ready", "free", "unavailable", ...states])));
  const range = last ? `${first + 1}–${first + shown.length} of ` : "";
  setText("range", hosts.length ? range + counted(hosts.length, "host") : "");
  Object.assign($("previous"), { hidden: !last, disabled: view.page === 0 });
  Object.assign($("next"), { hidden: !last, disabled: view.page === last });
}

async function drawPanel() {
  const key = view.opened;
  if (!key) return;
  const nodes = await details(view.fleet.hosts, JSON.parse(key)).catch((error) => [el("p.fault", error.message)]);
  if (key === view.opened) setChildren($("details"), nodes.filter(Boolean));
}

function openPanel(key) {
  change({ opened: key });
  setChildren($("details"), [el("p.faint", "Loading…")]);
  $("panel").hidden = false;
  $("panel").focus();
  // The map has just made room for the panel, which may have moved what was clicked.
  byKey(key)?.scrollIntoView({ block: "nearest" });
  drawPanel();
}

function closePanel() {
  const key = view.opened;
  $("panel").hidden = true;
  change({ opened: null });
  if (key) byKey(key)?.focus();
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  const started = performance.now();
  const first = !view.fleet;
  const hosts = [];
  let firstPage;
  try {
    for await (const page of pages("fleet")) {
      if (mine !== round) return;
      firstPage ??= page;
      hosts.push(...page.hosts);
      // The first pages are shown as they come; after that, one whole map replaces another.
      if (first || !page.next) {
        view.fleet = { ...summarizeFleet(hosts), sharing: firstPage.sharing, hostsHidden: firstPage.hosts_hidden };
        $("sign-in").hidden = true;
        $("sign-out").hidden = !sessionStorage.getItem(TOKEN);
        setText("status", page.next ? "Loading…" : `Updated ${new Date().toLocaleTimeString()}`);
        draw();
      }
    }
    setText("outage", "");
    drawPanel();
  } catch (error) {
    if (mine !== round) return;
    if ([401, 403].includes(error.status)) return signOut(sessionStorage.getItem(TOKEN) ? refusal(error) : "");
    setText("outage", `${error.message} ${view.fleet ? "The map below is out of date. " : ""}Trying again…`);
  }
  // A large fleet is asked less often, so that a viewer takes at most a fifth of one worker.
  const pause = Math.max(REFRESH_MS, $("outage").hidden ? 4 * (performance.now() - started) : 0);
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

const refusal = (error) =>
  error.status === 401
    ? "That token is wrong, or has expired."
    : `${error.message} By default the map is for managers and admins, and for members where there are quotas, leases or a queue.`;

function signOut(why) {
  clearTimeout(timer);
  round++;
  sessionStorage.removeItem(TOKEN);
  closePanel();
  Object.assign(view, { fleet: null, findings: [] });
  for (const id of ["kinds", "problems", "types", "legend", "hosts", "details"]) setChildren($(id), []);
  setChildren(fields.type, []);
  drawSharing(null, []);
  for (const id of ["totals", "status", "outage", "audited", "more", "range"]) setText(id, "");
  $("fleet").hidden = $("sign-out").hidden = true;
  $("sign-in").hidden = false;
  setText("refusal", why);
  $("token").focus();
}

// It asks Placement about every deployable, so it runs only when the viewer says so.
async function audit() {
  const token = sessionStorage.getItem(TOKEN);
  const findings = [];
  const unchecked = new Set();
  let hosts = 0;
  $("audit").disabled = true;
  try {
    for await (const page of pages("audit")) {
      if (token !== sessionStorage.getItem(TOKEN)) return;
      hosts += page.hosts.length;
      findings.push(...page.findings.filter((each) => !ON_THE_MAP.includes(each.kind)));
      for (const each of page.unchecked) unchecked.add(each.source);
      setText("audited", `Auditing: ${counted(hosts, "host")} so far…`);
    }
    view.findings = findings.map((each) => ({ ...each, detail: `${each.detail}; ${each.remedy}` }));
    const gaps = unchecked.size ? ` Not checked in full: ${[...unchecked].join(", ")}; \`accel audit\` says why.` : "";
    const found = counted(findings.length, "further finding");
    setText("audited", `Audited ${counted(hosts, "host")} at ${new Date().toLocaleTimeString()}: ${found}.${gaps}`);
    draw();
  } catch (error) {
    setText("audited", error.status === 403 ? "Your role may not run the audit." : error.message);
  } finally {
    $("audit").disabled = false;
  }
}

function change(values) {
  Object.assign(view, values);
  draw();
}

function findProject(name) {
  const find = filters().find === name ? "" : name;
  setFilters({ find, type: "", show: "" });
  if (find) $("map").scrollIntoView({ block: "nearest" });
}

function toggleList(name) {
  const others = view.expandedLists.filter((each) => each !== name);
  change({ expandedLists: view.expandedLists.includes(name) ? others : [...others, name] });
}

function turnPage(step) {
  change({ page: view.page + step });
  $("filters").scrollIntoView();
}

$("fleet").addEventListener("click", (event) => {
  const key = event.target.closest("[data-key]")?.dataset.key;
  if (!key) return;
  const [kind, name] = JSON.parse(key);
  if (kind === "type") setFilters({ type: filters().type === name ? "" : name });
  else if (kind === "kind") change({ kind: view.kind === name ? "" : name });
  else if (kind === "host") setFilters({ find: name, type: "", show: "" });
  else if (kind === "project") findProject(name);
  else if (kind === "more") toggleList(name);
  else openPanel(key);
});
$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN, $("token").value.trim());
  $("token").value = "";
  refresh();
});
$("filters").addEventListener("input", ({ target }) => setFilters({ [target.name]: target.value }));
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("sign-out").addEventListener("click", () => signOut(""));
$("audit").addEventListener("click", audit);
$("more").addEventListener("click", () => change({ expanded: !view.expanded }));
$("previous").addEventListener("click", () => turnPage(-1));
$("next").addEventListener("click", () => turnPage(1));
$("close").addEventListener("click", closePanel);
addEventListener("keydown", (event) => event.key === "Escape" && closePanel());
addEventListener("hashchange", () => change({ page: 0 }));
document.addEventListener("visibilitychange", () => document.hidden || !$("sign-in").hidden || refresh());
refresh();
