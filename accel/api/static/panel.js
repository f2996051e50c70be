// The details of one unit or card.
"use strict";

const LAST_EVENTS = 100;
const REMEDIES = {
  Withheld: "Stop what has it open. The agent then cleans it, or at once with",
  Quarantined: "Fix the cause. The agent then cleans it, or at once with",
};

const formatTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

function drawFacts(rows) {
  const known = Object.entries(rows).filter(([, value]) => value != null && value !== "");
  return el("dl", known.flatMap(([name, value]) => [el("dt", name), el("dd", value)]));
}

const memory = (mib) => (mib ? (mib % 1024 ? `${mib} MiB` : `${mib / 1024} GiB`) : null);

const mono = (text) => text && el("code", text);

const isUnowned = (van) => !van.instance_uuid && ["Ready", "Programming", "Lost"].includes(van.state);

function stateOf(state) {
  const [look, mark] = styleOf(state);
  return el("p.state", el(`span.cell.${look}`, mark), state);
}

async function vanDetails(uuid) {
  const [van, history] = await Promise.all([get(`vans/${uuid}`), drawHistory(uuid)]);
  // The request is gone once the unit is released, and has a policy rule of its own.
  const arq = van.arq_uuid && (await get(`accelerator_requests/${van.arq_uuid}`).catch(() => null));
  return [
    el("h2", van.display_name),
    stateOf(van.state.toLowerCase()),
    van.fault && el("p.fault", van.fault),
    REMEDIES[van.state] && el("p", REMEDIES[van.state], " ", mono(`accel van clean ${van.uuid}`)),
    el("h3", "Owner"),
    isUnowned(van) &&
      el(
        "p.fault",
        "It has no owner, as after a database restore. Give it one with ",
        mono(`accel van adopt ${van.uuid}`),
        ", or free it with ",
        mono(`accel release --van ${van.uuid}`),
      ),
    drawFacts({
      Instance: mono(van.instance_uuid) ?? "none",
      Project: van.project_id,
      Profile: arq?.device_profile_name,
      Guest: van.attachment && `${van.attachment.guest} (${van.attachment.hypervisor})`,
      Scheduler: van.scheduler,
      Since: formatTime(van.created_at),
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
      each.detail && el("p", each.detail),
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
    stateOf(unit.state),
    el("p", whose),
    drawFacts({ Host: host.name, Deployable: mono(part.name), Position: unit.position }),
  ];
}

function cardDetails(host, card) {
  const problems = host.problems.filter((problem) => [null, card.address].includes(problem.address));
  const drawOffer = (offer) =>
    el(
      "tr",
      el("td", { title: offer.name }, offer.short_label),
      [memory(offer.memory_mb), offer.resource_class, `${offer.free} of ${offer.total}`].map((text) => el("td", text)),
    );
  return [
    el("h2", `${card.product_name ?? card.type} ${card.address}`),
    ...problems.map((problem) => el("p.fault", badge(problem.kind), " ", problem.detail)),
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
      part.unavailable && el("p", part.unavailable),
      el("table", el("tr", ["Offer", "Memory", "Class", "Free"].map((name) => el("th", name))), part.offers.map(drawOffer)),
    ]),
  ];
}

async function details(hosts, [kind, name, address, partName, n]) {
  if (kind === "van") return vanDetails(name);
  const host = hosts.find((each) => each.name === name);
  const card = host?.cards.find((each) => each.address === address);
  if (!card) return [el("p", "It is no longer on the map.")];
  const part = deployablesOf(card).find((each) => each.name === partName);
  const unit = part?.units[n];
  return unit && !unit.van_uuid ? placeDetails(host, part, unit) : cardDetails(host, card);
}
