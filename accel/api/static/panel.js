// The details of one problem, host, card or unit.
"use strict";

const LAST_EVENTS = 100;

function drawFacts(rows) {
  const known = Object.entries(rows).filter(([, value]) => value != null && value !== "");
  return el("dl", known.flatMap(([name, value]) => [el("dt", name), el("dd", value)]));
}

const memory = (mib) => (mib ? (mib % 1024 ? `${mib} MiB` : `${mib / 1024} GiB`) : null);

function drawState(state) {
  const [look, mark] = styleOf(state);
  return el("p.state", el(`span.cell.${look}`, mark), state);
}

const drawLink = (text, ...key) => el("button", { key: keyOf(...key) }, text);

// Each problem in full, under a heading that says what kind it is.
const drawProblemsInFull = (problems) =>
  problems.map((each) => el(`section.problem.${toneOf(each.kind)}`, el("p", badge(each.kind)), drawDetail(each), drawRemedy(each)));

function problemDetails(problem, host) {
  const { hostname, address, van_uuid } = problem;
  return [
    el("h2", titleOfKind(problem.kind)),
    el(`section.problem.${toneOf(problem.kind)}`, drawDetail(problem)),
    el("h3", "What to do"),
    drawRemedy(problem),
    el("h3", "Where"),
    drawFacts({
      Host: hostname,
      Card: mono(address),
      Deployable: mono(problem.deployable_name),
      Instance: mono(problem.instance_uuid),
      Project: problem.project_id,
      Profile: problem.device_profile_name,
      VAN: mono(van_uuid),
    }),
    el(
      "p.links",
      host && drawLink("Show on the map", "find", hostname),
      host && address && drawLink("Card", "card", hostname, address),
      van_uuid && drawLink("Unit and history", "van", van_uuid),
    ),
  ];
}

function hostDetails(host) {
  const own = host.problems.filter((problem) => !problem.address);
  const others = host.problems.filter((problem) => problem.address);
  const units = host.cards.flatMap(unitsOf);
  return [
    el("h2", host.name),
    ...drawProblemsInFull(own),
    drawFacts({
      "Last heard": formatTime(host.seen_at),
      Cards: host.cards.length,
      "Units taken": units.length,
      Instances: new Set(units.map((unit) => unit.instance_uuid).filter(Boolean)).size || null,
    }),
    others.length > 0 && el("h3", "Problems of its cards"),
    others.length > 0 && el("ul.problems", others.map(drawProblem)),
  ];
}

async function vanDetails(uuid, { hosts, problems }) {
  const [van, history] = await Promise.all([get(`vans/${uuid}`), drawHistory(uuid)]);
  const cards = hosts.find((host) => host.name === van.hostname)?.cards ?? [];
  const unit = cards.flatMap(unitsOf).find((each) => each.van_uuid === uuid);
  const own = problems.filter((problem) => problem.van_uuid === uuid);
  return [
    el("h2", van.display_name),
    !own.length && drawState(van.state.toLowerCase()),
    !own.length && van.fault && el("p.problem.failure", van.fault),
    ...drawProblemsInFull(own),
    el("h3", "Owner"),
    drawFacts({
      Instance: mono(van.instance_uuid) ?? "none",
      Project: van.project_id,
      Profile: (unit ?? own[0])?.device_profile_name,
      Guest: van.attachment && `${van.attachment.guest} (${van.attachment.hypervisor})`,
      Scheduler: van.scheduler,
      Since: formatTime(van.created_at),
      Move: unit?.move && `${describeMove(unit.move)} since ${formatTime(unit.move.since)}; it holds units on both hosts`,
    }),
    el("h3", "Unit"),
    drawFacts({
      VAN: mono(van.uuid),
      Host: van.hostname,
      Product: van.product_name,
      Deployable: mono(van.deployable_name),
      Offer: mono(van.offer),
      Memory: memory(van.memory_mb),
      Class: van.resource_class,
      Handle: van.type,
      Position: van.position,
      Function: van.bitstream?.function_name,
      Bitstream: van.bitstream?.id,
    }),
    el("h3", "History"),
    history,
  ];
}

async function drawHistory(van) {
  let events;
  try {
    events = (await get("history", { van, sort_dir: "desc", limit: LAST_EVENTS })).history;
  } catch (error) {
    return el("p.faint", error.status === 403 ? "Your role may not read the history." : error.message);
  }
  const drawEvent = (each) =>
    el(
      "li",
      el("b", each.event.replace(/^van\./, "")),
      el("time.faint", formatTime(each.created_at)),
      each.detail && el("p", prose(each.detail)),
      each.request_id && el("code.faint", each.request_id),
    );
  return events.length ? el("ol.history", events.map(drawEvent)) : el("p.faint", "None is kept.");
}

// For a unit that has no VAN, or one that the viewer may not see.
function placeDetails(host, part, unit) {
  const whose =
    unit.state === "foreign"
      ? "Other software made it. accel leaves it alone, and counts it against capacity."
      : "Your role may not see whose it is.";
  return [
    el("h2", offerOf(part, unit)?.label ?? unit.offer),
    drawState(unit.state),
    el("p", whose),
    drawFacts({ Host: host.name, Deployable: mono(part.name), Position: unit.position }),
  ];
}

function cardDetails(host, card) {
  const drawOffer = (offer) =>
    el(
      "tr",
      el("td", { title: offer.name }, offer.short_label),
      [memory(offer.memory_mb), offer.resource_class, `${offer.free} of ${offer.total}`].map((text) => el("td", text)),
    );
  return [
    el("h2", `${card.product_name ?? card.type} ${card.address}`),
    ...drawProblemsInFull(problemsOf(host, card)),
    drawFacts({
      Host: host.name,
      "Last heard": formatTime(host.seen_at),
      Vendor: card.vendor,
      Model: card.model,
      Memory: memory(card.memory_mb),
      Driver: card.driver,
      "NUMA node": card.numa_node,
      Device: mono(card.uuid),
    }),
    ...deployablesOf(card).flatMap((part) => [
      el("h3", part.name),
      part.unavailable && el("p", prose(part.unavailable)),
      part.serves && el("p", `While it is in use, its free functions serve only ${part.serves}.`),
      el("table", el("tr", ["Offer", "Memory", "Class", "Free"].map((name) => el("th", name))), part.offers.map(drawOffer)),
    ]),
  ];
}

async function details(fleet, findings, key) {
  const [kind, name, address, partName, n] = JSON.parse(key);
  const hostNamed = (hostname) => fleet.hosts.find((each) => each.name === hostname);
  if (kind === "van") return vanDetails(name, fleet);
  if (["problem", "finding"].includes(kind)) {
    const problem = [...fleet.problems, ...findings].find((each) => each.key === key);
    return problem ? problemDetails(problem, hostNamed(problem.hostname)) : [el("p", "It is no longer reported.")];
  }
  const host = hostNamed(name);
  if (host && kind === "host") return hostDetails(host);
  const card = host?.cards.find((each) => each.address === address);
  if (!card) return [el("p", "It is no longer on the map.")];
  const part = deployablesOf(card).find((each) => each.name === partName);
  const unit = part?.units[n];
  return unit && !unit.van_uuid ? placeDetails(host, part, unit) : cardDetails(host, card);
}
