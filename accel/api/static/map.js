// Draws the types and the hosts.
"use strict";

// By a unit's state: its class, and a mark for those who cannot tell the colours apart.
const UNIT_STYLES = {
  ready: ["ready", ""],
  taken: ["taken", "·"],
  preparing: ["working", "↑"],
  programming: ["working", "↑"],
  releasing: ["working", "↓"],
  moving: ["moving", "⇄"],
  withheld: ["withheld", "W"],
  quarantined: ["broken", "Q"],
  lost: ["broken", "!"],
  foreign: ["foreign", "F"],
  released: ["free", ""],
  free: ["free", ""],
  unavailable: ["unavailable", ""],
};
const MOST_CELLS = 16;
const MOST_FUNCTIONS = 4;

const styleOf = (state) => UNIT_STYLES[state] ?? ["taken", "?"];
// A unit in a move is drawn as that, unless something else is happening to it.
const stateOf = (unit) => (unit.move && unit.state === "ready" ? "moving" : unit.state);
const describeMove = ({ role, hostname }) => `moving ${role === "source" ? "to" : "from"} ${hostname || "its former host"}`;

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

function drawType(type, chosen) {
  const shares = { ready: type.taken, free: type.free, unavailable: type.total - type.taken - type.free };
  const present = Object.entries(shares).filter(([, n]) => n > 0);
  const serving = [...type.serving].map(([name, n]) => `${n.toLocaleString("en")} for ${name}`);
  return el(
    "button.type.box",
    { key: keyOf("type", type.key), ariaPressed: isType(type, chosen), title: titleOf(type) },
    el("span.name", el("b", type.label), el("span.faint", type.resource_class.replace(/^CUSTOM_/, ""))),
    serving.length > 0 && el("span.serving.faint", serving.slice(0, MOST_FUNCTIONS).join(", "), serving.length > MOST_FUNCTIONS && ", …"),
    el(
      "span.count",
      el(type.free ? "strong" : "strong.none", type.free.toLocaleString("en")),
      el("span.faint", " free · ", el("span.whole", `${type.taken.toLocaleString("en")} taken`)),
    ),
    el("span.meter", present.map(([name, n]) => withShare(el(`i.${name}`), n))),
  );
}

function drawHost(host, marked) {
  const own = host.problems.filter((problem) => !problem.address);
  const name = el("button", { key: keyOf("host", host.name) }, el("h3", host.name), kindsOf(own).map(badge));
  return el(
    "article.host",
    el("div.label", name, el("span.faint", counted(host.cards.length, "card"))),
    el("div.cards", host.cards.map((card) => drawCard(host, card, marked))),
  );
}

function drawCard(host, card, marked) {
  const key = ["card", host.name, card.address];
  const kinds = kindsOf(host.problems.filter((problem) => problem.address === card.address));
  const disabled = host.problems.find((problem) => problem.address === card.address && problem.kind === "disabled");
  return el(
    kinds.every((kind) => NOTICES.includes(kind)) ? "div.card" : "div.card.troubled",
    el(
      "button.name",
      { key: keyOf(...key), title: card.product_name ?? card.model },
      el("b", card.type),
      card.product_name && el("span.product", card.product_name),
      el("code.faint", card.address.replace(/^0000:/, "")),
    ),
    deployablesOf(card).flatMap((part) => [drawBar(part, key, marked), el("p.faint", caption(part, disabled))]),
    [...new Set(unitsOf(card).flatMap((unit) => (unit.move ? describeMove(unit.move) : [])))].map((text) => el("p.move", text)),
    kinds.length > 0 && el("p.badges", kinds.map(badge)),
  );
}

// A unit is as wide as its share of the deployable; the empty places divide the rest.
function drawBar(part, cardKey, { matches, opened }) {
  const share = (unit) => 1 / (offerOf(part, unit)?.total || 1);
  const cells = part.units.map((unit, n) => {
    const [look, mark] = styleOf(stateOf(unit));
    const name = offerOf(part, unit)?.label ?? unit.offer;
    const label = [name, unit.function_name, unit.state, unit.move && describeMove(unit.move), unit.instance_uuid].filter(Boolean).join(", ");
    const key = unit.van_uuid ? keyOf("van", unit.van_uuid) : keyOf(...cardKey, part.name, n);
    const found = matches?.(unitTexts(unit)) ? ".found" : "";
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

function caption(part, disabled) {
  if (disabled) return el("span.reason", { title: disabled.detail }, disabled.detail);
  const free = part.offers.filter((offer) => offer.free).map((offer) => `${offer.free} ${offer.short_label}`);
  // In pieces, so that a line does not break at the hyphens of a name.
  if (free.length) return [...free.map((each, n) => el("span", n ? `or ${each}` : `free: ${each}`)), part.serves && el("span", `(${part.serves} only)`)];
  const nameOf = (unit) => offerOf(part, unit)?.short_label ?? unit.offer;
  return part.unavailable ? "it takes no binds" : `full: ${[...new Set(part.units.map(nameOf))].join(", ")}`;
}
