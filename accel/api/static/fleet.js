// Counts and filters the hosts of GET /v2/fleet.
"use strict";

const IN_PROGRESS = ["preparing", "programming", "releasing"];
// An operator chose these, or they do no harm. Any other kind of problem is a failure.
const NOTICES = ["drained", "disabled", "foreign", "held_back"];
// Whole hosts and cards come first: they explain what else is wrong there.
const MOST_SEVERE = ["cloned", "silent", "missing", "fault", "lost", "quarantined"];

const deployablesOf = (card) => card.deployables;
const unitsOf = (card) => deployablesOf(card).flatMap((part) => part.units);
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

function summarizeFleet(hosts) {
  const totals = { cards: 0, units: 0, working: 0 };
  const types = new Map();
  const problems = [];
  for (const host of hosts) {
    totals.cards += host.cards.length;
    problems.push(...host.problems.map((problem) => ({ ...problem, hostname: host.name })));
    for (const part of host.cards.flatMap(deployablesOf)) {
      totals.units += part.units.length;
      totals.working += part.units.filter((unit) => IN_PROGRESS.includes(unit.state)).length;
      for (const offer of part.offers) {
        const key = typeOf(offer);
        if (!types.has(key)) types.set(key, { ...offer, key, free: 0, total: 0, taken: 0 });
        const type = types.get(key);
        type.free += offer.free;
        type.total += offer.total;
        // A place that is being cleaned can be claimed, so it counts as free.
        type.taken += part.units.filter((u) => u.offer === offer.name && u.state !== "releasing").length;
      }
    }
  }
  return {
    hosts: [...hosts].sort((a, b) => alphabetical(a.name, b.name)),
    types: [...types.values()].sort((a, b) => alphabetical(titleOf(a), titleOf(b))),
    problems,
    totals,
  };
}

const mentions = (find, ...texts) => texts.some((text) => text?.toLowerCase().includes(find));

const unitMentions = (find, unit) =>
  mentions(find, unit.instance_uuid, unit.project_id, unit.van_uuid, unit.function_name);

// The hosts that pass the filters, each with only those of its cards that do.
function filtered(hosts, { find, type, show }) {
  const passes = (host, card) => {
    const offers = deployablesOf(card).flatMap((part) => part.offers).filter((o) => !type || isType(o, type));
    if (type && !offers.length) return false;
    if (show === "free" && !offers.some((offer) => offer.free)) return false;
    if (show === "working" && !unitsOf(card).some((unit) => IN_PROGRESS.includes(unit.state))) return false;
    if (show === "problems" && !host.problems.some((p) => [null, card.address].includes(p.address))) return false;
    return (
      mentions(find, host.name, card.address, card.product_name, card.model, card.type) ||
      unitsOf(card).some((unit) => unitMentions(find, unit))
    );
  };
  const passesWithoutCards = (host) =>
    !type && mentions(find, host.name) && (!show || (show === "problems" && host.problems.length));
  return hosts
    .map((host) => ({ ...host, cards: host.cards.filter((card) => passes(host, card)) }))
    .filter((host) => host.cards.length || passesWithoutCards(host));
}
