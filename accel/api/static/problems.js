// Draws the map's problems and the audit's findings: as rows, and in full with what to do.
"use strict";

const KIND_TITLES = {
  allocation: "Allocation differs from Placement",
  cloned: "Two machines use one host name",
  closed: "Deployable offers no units",
  disabled: "Card is disabled",
  drained: "Host is drained",
  failed: "Bind failed",
  fault: "Card has a fault",
  foreign: "Other software holds units",
  held_back: "Card is held for the queue",
  instance_gone: "Instance is gone",
  lost: "Unit is lost",
  missing: "Card is missing",
  overdue: "Lease is overdue",
  provider: "Provider differs from the ledger",
  quarantined: "Unit is quarantined",
  shared: "Instance is in several projects",
  silent: "Host is silent",
  stale_move: "Move has not ended",
  unowned: "Unit has no owner",
  unpublished: "Not published in Placement",
  withheld: "Unit is still open",
};

const nameOfKind = (kind) => kind.replaceAll("_", " ");
const titleOfKind = (kind) => KIND_TITLES[kind] ?? nameOfKind(kind);
const toneOf = (kind) => (NOTICES.includes(kind) ? "notice" : "failure");
const badge = (kind) => el(`span.badge.${toneOf(kind)}`, nameOfKind(kind));
const kindsOf = (problems) => [...new Set(problems.map((problem) => problem.kind))];

function describeTime({ kind, detail, since, stale, found }) {
  if (stale) return `Not rechecked; found ${formatTime(found)}`;
  if (!since || detail.includes(since)) return null;
  return `${kind === "failed" ? "At" : "Since"} ${formatTime(since)}`;
}

function drawKinds(problems, chosen) {
  return kindsOf(problems).map((kind) =>
    el(
      `button.badge.${toneOf(kind)}`,
      { key: keyOf("kind", kind), ariaPressed: kind === chosen },
      `${problems.filter((problem) => problem.kind === kind).length} ${nameOfKind(kind)}`,
    ),
  );
}

function drawProblem(problem) {
  const time = describeTime(problem);
  return el(
    "li",
    el(
      "button",
      { key: problem.key },
      badge(problem.kind),
      el("span.where", el("b", problem.hostname), " ", el("code.faint", problem.address)),
      el("span.detail", prose(problem.detail), time && el("span.faint", ` · ${time}`)),
    ),
  );
}

function drawDetail(problem) {
  const time = describeTime(problem);
  return el("div", el("p", prose(problem.detail)), time && el("p.faint", time));
}

function drawRemedy({ remedy, commands }) {
  const drawCommand = ({ purpose, command }) =>
    el(
      "li",
      el("p.faint", purpose),
      // Browsers offer the clipboard only over HTTPS and on loopback.
      el("p.command", el("code", command), navigator.clipboard && el("button", { key: keyOf("copy", command) }, "Copy")),
    );
  return el("div.remedy", el("p", prose(remedy)), commands.length > 0 && el("ul", commands.map(drawCommand)));
}
