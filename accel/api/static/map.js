// Draws problems, types and hosts. A button says what it does in `data-key`; main.js acts on it.
"use strict";

// By a unit's state: its class, and a mark for those who cannot tell the colours apart.
const UNIT_STYLES = {
  ready: ["ready", ""],
  taken: ["taken", "·"],
  preparing: ["working", "↑"],
  programming: ["working", "↑"],
  releasing: ["working", "↓"],
  withheld: ["withheld", "W"],
  quarantined: ["broken", "Q"],
  lost: ["broken", "!"],
  foreign: ["foreign", "F"],
  free: ["free", ""],
  unavailable: ["unavailable", ""],
};
const MOST_CELLS = 16;

const keyOf = (...words) => JSON.stringify(words);
const styleOf = (state) => UNIT_STYLES[state] ?? ["taken", "?"];
const badge = (kind) => el(`span.badge.${NOTICES.includes(kind) ? "notice" : "failure"}`, kind.replaceAll("_", " "));
const kindsOf = (problems) => [...new Set(problems.map((problem) => problem.kind))];

function withShare(node, share) {
  node.style.flexGrow = share * 100;
  return node;
}

function drawLegend(states) {
  const names = { ready: "in use", taken: "another project's" };
  return Object.keys(UNIT_STYLES)
    .filter((state) => states.has(state))
    .map((state) => el("li", el(`span.cell.${styleOf(state)[0]}`, styleOf(state)[1]), names[state] ?? state));
}

function drawKinds(problems, chosen) {
  return kindsOf(problems).map((kind) =>
    el(
      `button.badge.${NOTICES.includes(kind) ? "notice" : "failure"}`,
      { key: keyOf("kind", kind), ariaPressed: kind === chosen },
      `${problems.filter((problem) => problem.kind === kind).length} ${kind.replaceAll("_", " ")}`,
    ),
  );
}

function drawProblem({ kind, hostname, address, van_uuid, detail }, n) {
  const target = van_uuid ? ["van", van_uuid] : address ? ["card", hostname, address] : ["host", hostname];
  return el(
    "li",
    el(
      "button",
      { key: keyOf(...target, n), title: detail },
      badge(kind),
      el("span.where", el("b", hostname), " ", el("code.faint", address)),
      el("span.detail", detail),
    ),
  );
}

function drawType(type, chosen) {
  const shares = { ready: type.taken, free: type.free, unavailable: type.total - type.taken - type.free };
  const present = Object.entries(shares).filter(([, n]) => n > 0);
  return el(
    "button.type.box",
    { key: keyOf("type", type.key), ariaPressed: type.key === chosen, title: titleOf(type) },
    el("span.name", el("b", type.label), el("span.faint", type.resource_class.replace(/^CUSTOM_/, ""))),
    el(
      "span.count",
      el(type.free ? "strong" : "strong.none", type.free.toLocaleString("en")),
      el("span.faint", ` free · ${type.taken.toLocaleString("en")} taken`),
    ),
    el("span.meter", present.map(([name, n]) => withShare(el(`i.${name}`), n))),
  );
}

function drawHost(host, marked) {
  const own = host.problems.filter((problem) => !problem.address);
  return el(
    "article.host",
    el("div.label", el("h3", host.name), el("span.faint", counted(host.cards.length, "card")), kindsOf(own).map(badge)),
    el("div.cards", host.cards.map((card) => drawCard(host, card, marked))),
  );
}

function drawCard(host, card, marked) {
  const key = ["card", host.name, card.address];
  const kinds = kindsOf(host.problems.filter((problem) => problem.address === card.address));
  return el(
    kinds.every((kind) => NOTICES.includes(kind)) ? "div.card" : "div.card.troubled",
    el(
      "button.name",
      { key: keyOf(...key), title: card.product_name ?? card.model },
      el("b", card.type),
      el("code.faint", card.address.replace(/^0000:/, "")),
    ),
    card.product_name && el("p.product", card.product_name),
    deployablesOf(card).flatMap((part) => [drawBar(part, key, marked), el("p.faint", caption(part))]),
    kinds.length > 0 && el("p.badges", kinds.map(badge)),
  );
}

// A unit is as wide as its share of the deployable; the empty places divide the rest.
function drawBar(part, cardKey, { find, opened }) {
  const share = (unit) => 1 / (offerOf(part, unit)?.total || 1);
  const cells = part.units.map((unit, n) => {
    const [look, mark] = styleOf(unit.state);
    const name = offerOf(part, unit)?.label ?? unit.offer;
    const label = [name, unit.function_name, unit.state, unit.instance_uuid].filter(Boolean).join(", ");
    const key = unit.van_uuid ? keyOf("van", unit.van_uuid) : keyOf(...cardKey, part.name, n);
    const found = find && unitMentions(find, unit) ? ".found" : "";
    const properties = { key, title: label, ariaLabel: label, ariaExpanded: key === opened };
    return withShare(el(`button.cell.${look}${found}`, properties, mark), share(unit));
  });
  const smallest = 1 / Math.max(1, ...part.offers.map((offer) => offer.total));
  const rest = Math.max(1 - part.units.reduce((sum, unit) => sum + share(unit), 0), part.vacancies * smallest);
  const drawn = part.vacancies > MOST_CELLS ? 1 : part.vacancies;
  for (let n = 0; n < drawn; n++) {
    cells.push(withShare(el(part.unavailable ? "span.cell.unavailable" : "span.cell.free"), rest / drawn));
  }
  if (!drawn && rest > 0.01) cells.push(withShare(el("span.cell.unavailable"), rest));
  return el("div.bar", cells);
}

function caption(part) {
  const free = part.offers.filter((offer) => offer.free).map((offer) => `${offer.free} ${offer.short_label}`);
  // In pieces, so that a line does not break at the hyphens of a name.
  if (free.length) return free.map((each, n) => el("span", n ? `or ${each}` : `free: ${each}`));
  const nameOf = (unit) => offerOf(part, unit)?.short_label ?? unit.offer;
  return part.unavailable ? "takes no binds" : `full: ${[...new Set(part.units.map(nameOf))].join(", ")}`;
}
