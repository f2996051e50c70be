// Draws the page from the last reply, refreshes it, and acts on what the viewer does.
"use strict";

// These bound the size of the document, however large the fleet is.
const HOSTS_A_PAGE = 40;
const FEW_PROBLEMS = 5;
const MANY_PROBLEMS = 200;
const REFRESH_MS = 5000;

const fields = $("filters").elements;
const view = { fleet: null, audit: NO_AUDIT, page: 0, kind: "", expanded: false, expandedLists: [], opened: null, opener: null };
let round = 0;
let timer;

function draw() {
  if (!view.fleet) return;
  const chosen = filters();
  const mapped = !view.fleet.hostsHidden;
  drawSharing(view.fleet.sharing, view.expandedLists, { find: chosen.find, mapped });
  for (const id of ["attention", "map"]) $(id).hidden = !mapped;
  if (mapped) drawFleet(chosen);
  else setText("totals", "Your project");
  $("fleet").hidden = false;
}

function drawFleet(chosen) {
  const { hosts, types, totals } = view.fleet;
  const sums = [counted(hosts.length, "host"), counted(totals.cards, "card"), `${counted(totals.units, "unit")} taken`];
  const moves = totals.moves ? [`${counted(totals.moves, "move")} under way`] : [];
  setText("totals", [...sums, `${totals.working.toLocaleString("en")} in progress`, ...moves].join(" · "));
  drawAttention();
  const titles = new Map([["", "All types"], ...types.map((type) => [type.key, titleOf(type)])]);
  if (!titles.has(chosen.type)) titles.set(chosen.type, chosen.type);
  setChildren(fields.type, [...titles].map(([value, title]) => el("option", { value }, title)));
  for (const [name, value] of Object.entries(chosen)) if (fields[name].value !== value) fields[name].value = value;
  const passing = filtered(hosts, chosen);
  drawTypes(passing.flatMap((host) => host.cards), chosen);
  drawHosts(passing, chosen.find.trim());
}

function drawAttention() {
  const all = view.fleet.problems;
  if (!all.some((problem) => problem.kind === view.kind)) view.kind = "";
  const chosen = all.filter((problem) => !view.kind || problem.kind === view.kind);
  const shown = chosen.slice(0, view.expanded ? MANY_PROBLEMS : FEW_PROBLEMS);
  const failing = hasFailures(view.audit) || all.some((problem) => !NOTICES.includes(problem.kind));
  $("attention").classList.toggle("failing", failing);
  setText("attention-title", failing ? "Needs attention" : "No failures");
  setChildren($("kinds"), drawKinds(all, view.kind));
  setChildren($("problems"), shown.map(drawProblem));
  const more = view.expanded ? `Show fewer (${shown.length} of ${chosen.length} shown)` : `${chosen.length - shown.length} more`;
  setText("more", chosen.length > FEW_PROBLEMS ? more : "");
  drawAudit(view.audit);
}

function drawTypes(cards, chosen) {
  const narrowed = Object.values(chosen).some(Boolean);
  const types = (narrowed ? countTypes(cards) : view.fleet.types).filter((type) => !chosen.type || isType(type, chosen.type));
  const scope = narrowed ? `On the ${counted(cards.length, "card")} that the filters leave. ` : "";
  setText("counted", scope + (types.length > 1 ? "Types that share a card compete for it, so these counts do not add up." : ""));
  setChildren($("types"), types.map((type) => drawType(type, chosen.type)));
  $("clear").hidden = !narrowed;
}

function drawHosts(hosts, find) {
  const last = Math.max(0, Math.ceil(hosts.length / HOSTS_A_PAGE) - 1);
  const page = (view.page = Math.min(place().page, last));
  const first = page * HOSTS_A_PAGE;
  const shown = hosts.slice(first, first + HOSTS_A_PAGE);
  const marked = { matches: find ? searchFor(find) : null, opened: view.opened };
  const nothing = view.fleet.hosts.length ? "Nothing passes these filters." : "No agent has reported yet. Start accel-agent on a host.";
  setChildren($("hosts"), shown.length ? shown.map((host) => drawHost(host, marked)) : [el("p.empty.faint", nothing)]);
  const states = shown.flatMap((host) => host.cards).flatMap(unitsOf).map(stateOf);
  setChildren($("legend"), drawLegend(new Set(["ready", "free", "unavailable", ...states])));
  const range = last ? `${first + 1}–${first + shown.length} of ` : "";
  setText("range", hosts.length ? range + counted(hosts.length, "host") : "");
  $("listing").classList.toggle("paged", last > 0);
  // A disabled button would lose the focus.
  Object.assign($("previous"), { hidden: !last, ariaDisabled: page === 0 });
  Object.assign($("next"), { hidden: !last, ariaDisabled: page === last });
}

async function drawPanel() {
  const key = view.opened;
  if (!key) return;
  const nodes = await details(view.fleet, view.audit.findings, key).catch((error) => [el("p.problem.failure", error.message)]);
  if (key === view.opened) setChildren($("details"), nodes.filter(Boolean));
}

// Draws the current history entry. The focus goes into the panel as it opens, and back as it closes.
function showPlace() {
  const before = view.opened;
  const opened = view.fleet && place().opened;
  $("panel").hidden = !opened;
  change({ opened });
  if (opened && opened !== before) {
    setChildren($("details"), [el("p.faint", "Loading…")]);
    $("panel").focus();
    $("panel").scrollTop = 0;
    // The map has just made room for the panel, which may have moved what was clicked.
    byKey(view.opener)?.scrollIntoView({ block: "nearest" });
    drawPanel();
  } else if (before && !opened) {
    (byKey(view.opener) ?? $("attention")).focus();
  }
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
        setText("status", page.next ? "Loading…" : `Updated ${formatClock(new Date())}`);
        showPlace();
      }
    }
    if (!$("outage").hidden) change({ audit: afterOutage(view.audit) });
    setText("outage", "");
    drawPanel();
  } catch (error) {
    if (mine !== round) return;
    if ([401, 403].includes(error.status)) return signOut(sessionStorage.getItem(TOKEN) ? refusal(error) : "");
    change({ audit: { ...view.audit, beforeOutage: !view.audit.running } });
    setText("outage", `${error.message} ${view.fleet ? "What is shown is out of date. " : ""}Trying again…`);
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
  Object.assign(view, { fleet: null, audit: NO_AUDIT });
  navigate({ opened: null }, { replace: true });
  drawAudit(NO_AUDIT);
  for (const id of ["kinds", "problems", "types", "legend", "hosts", "details"]) setChildren($(id), []);
  setChildren(fields.type, []);
  drawSharing(null, []);
  for (const id of ["totals", "status", "outage", "counted", "more", "range"]) setText(id, "");
  $("fleet").hidden = $("sign-out").hidden = true;
  $("sign-in").hidden = false;
  setText("refusal", why);
  $("token").focus();
}

async function audit() {
  if (view.audit.running) return;
  let started;
  for await (const state of runAudit(view.audit)) {
    // The viewer has signed out.
    if (started && started !== view.audit.started) return;
    started = state.started;
    change({ audit: state });
  }
  drawPanel();
  // To show an outage, or ask for a new token, at once.
  if (view.audit.error) refresh();
}

function change(values) {
  Object.assign(view, values);
  draw();
}

function showOnMap(find, changes) {
  setFilters({ ...NO_FILTERS, find }, changes);
  if (find) $("map").scrollIntoView();
}

function toggleList(name) {
  const others = view.expandedLists.filter((each) => each !== name);
  change({ expandedLists: view.expandedLists.includes(name) ? others : [...others, name] });
}

function turnPage(button, step) {
  if (button.ariaDisabled === "true") return;
  navigate({ page: view.page + step });
  $("listing").scrollIntoView();
}

// It copies what is shown, in which control characters are escaped.
async function copy(button) {
  await navigator.clipboard.writeText(button.previousSibling.textContent);
  button.textContent = "Copied";
}

addEventListener("click", ({ target }) => {
  const button = target.closest("[data-key]");
  if (!button) return;
  const { key } = button.dataset;
  const [kind, name] = JSON.parse(key);
  if (kind === "type") setFilters({ type: button.ariaPressed === "true" ? "" : name });
  else if (kind === "kind") change({ kind: view.kind === name ? "" : name });
  else if (kind === "project") showOnMap(filters().find === name ? "" : name);
  else if (kind === "more") toggleList(name);
  else if (kind === "copy") copy(button);
  else if (kind === "find") {
    view.opener = keyOf("host", name);
    showOnMap(name, { opened: null });
  } else {
    const fromPanel = $("panel").contains(button);
    if (!fromPanel) view.opener = key;
    openPanel(key, fromPanel);
  }
});
$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN, $("token").value.trim());
  $("token").value = "";
  refresh();
});
$("filters").addEventListener("input", ({ target }) => (target === fields.find ? typeSearch(target.value) : setFilters({ [target.name]: target.value })));
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("clear").addEventListener("click", () => {
  setFilters(NO_FILTERS);
  fields.show.focus();
});
$("sign-out").addEventListener("click", () => signOut(""));
$("audit").addEventListener("click", audit);
$("more").addEventListener("click", () => change({ expanded: !view.expanded }));
$("more-findings").addEventListener("click", () => {
  const { shown } = view.audit;
  change({ audit: { ...view.audit, shown: shown + FINDINGS_A_STEP } });
  byKey(view.audit.findings[shown].key).focus();
});
$("previous").addEventListener("click", ({ target }) => turnPage(target, -1));
$("next").addEventListener("click", ({ target }) => turnPage(target, 1));
$("close").addEventListener("click", closePanel);
addEventListener("keydown", (event) => event.key === "Escape" && closePanel());
addEventListener("popstate", showPlace);
// The panel and the pager stay below the banner, whose text may wrap.
new ResizeObserver(() => document.documentElement.style.setProperty("--banner", `${$("outage").offsetHeight}px`)).observe($("outage"));
document.addEventListener("visibilitychange", () => document.hidden || !$("sign-in").hidden || refresh());
refresh();
