// Runs the audit, and draws what it compared, what it could not, and what it found.
"use strict";

// A page may wait for Placement and then for Nova.
const AUDIT_SECONDS = 120;
const FINDINGS_A_STEP = 50;
const SOURCES = { hardware: "Hardware", placement: "Placement", nova: "Nova", guests: "Guests" };
// By the cause for which a source was not checked: the tone and the words of its badge.
const CAUSES = {
  not_configured: ["notice", "not configured"],
  not_on_host: ["notice", "not checked"],
  silent: ["failure", "agent silent"],
  failed: ["failure", "failing"],
  timed_out: ["failure", "no answer"],
};
const MOST_REASONS = 3;

const NO_AUDIT = { running: false, started: null, hosts: [], compared: [], unchecked: [], findings: [], onHardware: 0, error: null, beforeOutage: false, shown: FINDINGS_A_STEP };

// Adds one page of the reply. An earlier finding goes only once its host has been compared again.
function withAuditPage(audit, page) {
  const key = (each) => keyOf(each.source, each.hostname);
  const rechecked = new Set(page.compared.flatMap(({ source, hosts }) => hosts.map((hostname) => key({ source, hostname }))));
  // The map shows the hardware's findings already.
  const fresh = withKeys("finding", page.findings.filter((each) => each.source !== "hardware"));
  const foundAgain = new Set(fresh.map((each) => each.key));
  const kept = audit.findings.filter((each) => !rechecked.has(key(each)) && !foundAgain.has(each.key));
  return {
    ...audit,
    onHardware: audit.onHardware + page.findings.length - fresh.length,
    hosts: [...audit.hosts, ...page.hosts],
    compared: [...audit.compared, ...page.compared],
    unchecked: [...audit.unchecked, ...page.unchecked],
    findings: [...kept, ...fresh.map((each) => ({ ...each, found: audit.started }))],
  };
}

// It asks Placement about every deployable, so it runs only when the viewer says so.
async function* runAudit(last) {
  let audit = { ...NO_AUDIT, running: true, started: new Date(), findings: last.findings };
  let error = null;
  yield audit;
  try {
    for await (const page of pages("audit", AUDIT_SECONDS)) yield (audit = withAuditPage(audit, page));
  } catch (refused) {
    error = refused;
  }
  // An audit that ran to its end has listed every host, so any other has been forgotten.
  const listed = new Set(audit.hosts);
  const findings = audit.findings
    .map((each) => ({ ...each, stale: each.found !== audit.started }))
    .filter((each) => !each.stale || error || listed.has(each.hostname));
  yield { ...audit, running: false, error, findings };
}

// Once an outage is over, an audit that has only that to report is dropped.
const afterOutage = (audit) => (audit.error && !audit.hosts.length && !audit.findings.length ? NO_AUDIT : audit);

const hasFailures = (audit) => audit.findings.length > 0 || audit.unchecked.some((each) => CAUSES[each.cause]?.[0] === "failure");

function describeAudit({ running, started, hosts, findings, onHardware, error, beforeOutage }) {
  const reached = counted(hosts.length, "host");
  if (running) return hosts.length ? `Running: ${reached} so far…` : "Running…";
  if (error?.status === 403) return "Your role may not run the audit.";
  const stale = findings.filter((each) => each.stale).length;
  const kept = stale ? ` ${counted(stale, "earlier finding")} could not be rechecked.` : "";
  // In the past tense, because it may still be shown when accel is back.
  const why = error?.status ? error.message : "accel did not answer.";
  if (error) return `The audit of ${formatClock(started)} stopped after ${reached}: ${why}${kept} Run it again.`;
  const fresh = findings.length - stale + onHardware;
  const above = onHardware ? ` (${onHardware.toLocaleString("en")} on the hardware, listed above)` : "";
  const outcome = fresh ? counted(fresh, "finding") + above : "no findings in what was compared";
  const old = beforeOutage ? " That was before an outage, so run it again." : "";
  return `Audited ${reached} at ${formatClock(started)}: ${outcome}.${kept}${old}`;
}

function drawSource(source, { compared, unchecked }) {
  const drawLine = (tone, state, ...text) => el("li", el("b", SOURCES[source]), el(`span.badge.${tone}`, state), el("div", ...text));
  const done = compared.filter((each) => each.source === source);
  const sum = (count) => done.reduce((total, each) => total + count(each), 0);
  const drawCompared = () => {
    const amount = counted(sum((each) => each.count), done[0].what.replace(/s$/, ""));
    return drawLine("success", "compared", `${amount} on ${counted(sum((each) => each.hosts.length), "host")}`);
  };
  const drawGaps = ([cause, look]) => {
    const gaps = unchecked.filter((each) => each.source === source && each.cause === cause);
    const reasons = [...new Set(gaps.map((each) => each.reason))];
    const more = reasons.length > MOST_REASONS ? `; and ${reasons.length - MOST_REASONS} more` : "";
    return gaps.length ? drawLine(...look, el("p", prose(reasons.slice(0, MOST_REASONS).join("; ") + more)), el("p.faint", prose(gaps[0].remedy))) : [];
  };
  return [...(done.length ? [drawCompared()] : []), ...Object.entries(CAUSES).flatMap(drawGaps)];
}

function drawAudit(audit) {
  $("report").hidden = !audit.started;
  // A disabled button would lose the focus.
  $("audit").ariaDisabled = audit.running;
  setText("audited", audit.started ? describeAudit(audit) : "");
  $("sources").classList.toggle("outdated", audit.beforeOutage);
  setChildren($("sources"), Object.keys(SOURCES).flatMap((source) => drawSource(source, audit)));
  setChildren($("findings"), audit.findings.slice(0, audit.shown).map(drawProblem));
  const rest = audit.findings.length - audit.shown;
  setText("more-findings", rest > 0 ? `${rest.toLocaleString("en")} more` : "");
}
