// Counts and filters the hosts of GET /v2/fleet.
"use strict";

const IN_PROGRESS = ["preparing", "programming", "releasing"];
// An operator chose these, or they do no harm. Any other kind of problem is a failure.
const NOTICES = ["drained", "disabled", "foreign", "held_back"];
// Whole hosts and cards come first: they explain what else is wrong there.
const MOST_SEVERE = ["cloned", "silent", "missing", "fault", "lost", "quarantined"];

const deployablesOf = (card) => card.deployables;
const unitsOf = (card) => deployablesOf(card).flatMap((part) => part.units);
const isWorking = (unit) => IN_PROGRESS.includes(unit.state) || Boolean(unit.move);
// A host's own problems have no address, and concern all its cards.
const problemsOf = (host, card) => host.problems.filter((problem) => [null, card.address].includes(problem.address));
// A unit can outlive its offer.
const offerOf = (part, unit) => part.offers.find((offer) => offer.name === unit.offer);
// Whole cards of all models share an id, so their names tell them apart. A link may still use the id.
const typeOf = (offer) => `${offer.resource_class} ${offer.label === offer.short_label ? offer.name : offer.label}`;
const titleOf = (offer) => `${offer.resource_class} ${offer.label}`;
const isType = (offer, type) => [typeOf(offer), `${offer.resource_class} ${offer.name}`].includes(type);
const alphabetical = new Intl.Collator("en", { numeric: true }).compare;

function severityRank(kind) {
  if (MOST_SEVERE.includes(kind)) return MOST_SEVERE.indexOf(kind);
  return MOST_SEVERE.length + 1 + NOTICES.indexOf(kind);
}

// Gives each problem the key that opens it. The key leaves out the text, which changes as time passes.
function withKeys(list, problems) {
  const seen = new Map();
  return problems.map((problem) => {
    const { kind, hostname, address, deployable_name, van_uuid, instance_uuid } = problem;
    const subject = [list, kind, hostname, address ?? deployable_name, van_uuid, instance_uuid];
    const n = seen.get(keyOf(...subject)) ?? 0;
    seen.set(keyOf(...subject), n + 1);
    return { ...problem, key: keyOf(...subject, n) };
  });
}

function summarizeFleet(given) {
  const hosts = given
    .map((host) => ({ ...host, problems: withKeys("problem", host.problems.map((each) => ({ ...each, hostname: host.name }))) }))
    .sort((a, b) => alphabetical(a.name, b.name));
  const cards = hosts.flatMap((host) => host.cards);
  const units = cards.flatMap(unitsOf);
  return {
    hosts,
    types: countTypes(cards),
    problems: hosts.flatMap((host) => host.problems).sort((a, b) => severityRank(a.kind) - severityRank(b.kind)),
    totals: {
      cards: cards.length,
      units: units.length,
      working: units.filter((unit) => IN_PROGRESS.includes(unit.state)).length,
      moves: new Set(units.filter((unit) => unit.move).map((unit) => unit.instance_uuid)).size,
    },
  };
}

// `serving` counts, by function, the free units that can serve only that function.
function countTypes(cards) {
  const types = new Map();
  for (const part of cards.flatMap(deployablesOf)) {
    for (const offer of part.offers) {
      const key = typeOf(offer);
      if (!types.has(key)) types.set(key, { ...offer, key, free: 0, total: 0, taken: 0, serving: new Map() });
      const type = types.get(key);
      type.free += offer.free;
      type.total += offer.total;
      // A place that is being cleaned can be claimed, so it counts as free.
      type.taken += part.units.filter((u) => u.offer === offer.name && u.state !== "releasing").length;
      if (part.serves && offer.free) type.serving.set(part.serves, offer.free + (type.serving.get(part.serves) ?? 0));
    }
  }
  return [...types.values()].sort((a, b) => alphabetical(titleOf(a), titleOf(b)));
}

// Returns a test for whether any of some texts matches the search, ignoring case. Plain text matches
// a part of one. With * or ?, it must match the whole of one, as in `accel fleet`.
function searchFor(find) {
  const wanted = find.trim();
  const pieces = wanted.split("*").map((piece) => piece.replace(/[\\^$.+()[\]{}|/]/g, "\\$&").replaceAll("?", "."));
  // A lookahead never backtracks, so many stars cost no more than one.
  const middle = pieces.slice(1, -1).map((piece, n) => `(?=(.*?${piece}))\\${n + 1}`);
  const whole = `^${pieces[0]}${middle.join("")}${pieces.length > 1 ? `.*${pieces.at(-1)}` : ""}$`;
  const pattern = new RegExp(/[*?]/.test(wanted) ? whole : pieces[0], "is");
  return (texts) => texts.some((text) => text != null && pattern.test(text));
}

const ownerTexts = (each) => [each.van_uuid, each.instance_uuid, each.project_id, each.device_profile_name];
const unitTexts = (unit) => [...ownerTexts(unit), unit.function_name];
const offerTexts = (offer) => [offer.name, offer.display_name, offer.label, offer.short_label, offer.resource_class];
const cardTexts = (card) => [card.address, card.type, card.vendor, card.model, card.product_name, card.driver, card.uuid];

const cardMatches = (matches, host, card) =>
  matches([host.name, ...cardTexts(card), ...problemsOf(host, card).flatMap(ownerTexts)]) ||
  deployablesOf(card).some((part) => matches([part.name, part.serves, ...part.offers.flatMap(offerTexts), ...part.units.flatMap(unitTexts)]));

// The hosts that pass the filters, each with only those of its cards that do.
function filtered(hosts, { find, type, show }) {
  const matches = searchFor(find);
  const passes = (host, card) => {
    const offers = deployablesOf(card).flatMap((part) => part.offers).filter((o) => !type || isType(o, type));
    if (type && !offers.length) return false;
    if (show === "free" && !offers.some((offer) => offer.free)) return false;
    if (show === "working" && !unitsOf(card).some(isWorking)) return false;
    if (show === "problems" && !problemsOf(host, card).length) return false;
    return !find || cardMatches(matches, host, card);
  };
  const passesWithoutCards = (host) =>
    !type && (!show || (show === "problems" && host.problems.length)) && matches([host.name, ...host.problems.flatMap(ownerTexts)]);
  return hosts
    .map((host) => ({ ...host, cards: host.cards.filter((card) => passes(host, card)) }))
    .filter((host) => host.cards.length || passesWithoutCards(host));
}
