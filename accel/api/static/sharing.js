// Draws the projects, the queue and the leases. The API has ordered them, and cut long lists.
"use strict";

const FEW_SHARED = { projects: 6, queue: 5, leases: 5 };
// The API rounds what is held to four decimals, and not the limit.
const ROUNDING = 1e-4;
const SECONDS = { d: 86400, h: 3600, m: 60, s: 1 };

const formatAmount = (n) => n.toLocaleString("en", { maximumFractionDigits: 2 });

function formatDuration(seconds) {
  const terms = Object.entries(SECONDS).map(([unit, size]) => {
    const amount = Math.floor(seconds / size);
    seconds %= size;
    return amount ? amount + unit : "";
  });
  return terms.join("");
}

function drawHolding(key, held, limit) {
  const left = limit - held;
  const look = left < -ROUNDING ? "over" : left < ROUNDING ? "full" : "ready";
  const shares = [[look, held], ["unavailable", left]].filter(([, n]) => n > ROUNDING);
  const amount = el("span.amount", look === "over" && badge("over"), el("b", formatAmount(held)), limit != null && ` of ${formatAmount(limit)}`);
  return el(
    "span.holding",
    el("span.name", el("span.faint", key), amount),
    limit != null && el("span.meter", shares.map(([name, n]) => withShare(el(`i.${name}`), n / Math.max(held, limit)))),
  );
}

function drawProject({ project_id, limits, held }, { find, mapped }) {
  const terms = [
    !Object.keys(limits).length && "no quota",
    limits.self_service && "self-service",
    limits.max_duration && `leases up to ${formatDuration(limits.max_duration)}`,
  ].filter(Boolean);
  return el(
    mapped ? "button.project.box" : "div.project.box",
    mapped ? { key: keyOf("project", project_id), ariaPressed: project_id === find } : {},
    el("b", project_id),
    Object.entries(held).map(([key, amount]) => drawHolding(key, amount, limits[key])),
    terms.length > 0 && el("span.faint", terms.join(" · ")),
  );
}

function drawBinding(mark, binding, ...lines) {
  return el(
    "li",
    el("p", mark, el("b", binding.project_id ?? "(no project)"), el("span", binding.device_profile_name)),
    lines.filter(Boolean).map((line) => el("p", line)),
    el("p.faint", el("span", "binding ", mono(binding.uuid)), el("span", "instance ", mono(binding.instance_uuid))),
  );
}

function drawQueued(request) {
  const held = request.held_back;
  return drawBinding(
    el("span.badge.notice", { title: "Position in the queue" }, `#${request.position.toLocaleString("en")}`),
    request,
    request.reason && withLocalTimes(request.reason),
    held && [badge("held_back"), el("b", held.hostname), held.addresses.map(mono)].flat(),
  );
}

function drawLease(lease) {
  const end = `${formatTime(lease.expires_at)}, on ${lease.hostname}`;
  return drawBinding(lease.overdue != null && badge("overdue"), lease, lease.overdue == null ? `Ends ${end}` : `Ended ${end}: ${withLocalTimes(lease.overdue)}`);
}

// `expanded` has the names of the lists that are shown at their full length.
function drawSharing(sharing, expanded, chosen) {
  const drawers = { projects: (project) => drawProject(project, chosen), queue: drawQueued, leases: drawLease };
  for (const [name, drawRow] of Object.entries(drawers)) {
    const all = sharing?.[name] ?? [];
    const total = sharing?.totals[name] ?? 0;
    const shown = expanded.includes(name) ? all : all.slice(0, FEW_SHARED[name]);
    $(name).closest("section").hidden = !all.length;
    setChildren($(name), shown.map(drawRow));
    const overdue = name === "leases" && sharing?.totals.overdue ? ` · ${formatAmount(sharing.totals.overdue)} overdue` : "";
    setText(`${name}-total`, total ? formatAmount(total) + overdue : "");
    const more = expanded.includes(name)
      ? `Show fewer (${shown.length} of ${formatAmount(total)} shown)`
      : `${formatAmount(total - shown.length)} more`;
    setText(`${name}-more`, all.length > FEW_SHARED[name] ? more : "");
  }
  $("bindings").hidden = !sharing?.queue.length && !sharing?.leases.length;
}
