"""Draws the map's projects, queue and leases in a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from accel.cli.output import format_time
from accel.cli.rich_text import plain_table, plain_text
from accel.model.sharing.durations import format_duration

Json = Mapping[str, Any]


def render_summary(sharing: Json | None) -> Text:
    """Return one line that counts the lists."""
    if sharing is None:
        return plain_text("No project has a quota, a token, a lease or a queued request.")
    line = "Projects: {projects}; queued: {queue}; leases: {leases}, {overdue} overdue"
    return plain_text(line.format_map(sharing["totals"]), "bold")


def render_lists(sharing: Json | None, most: int | None) -> Iterator[RenderableType]:
    """Yield a table for each list that is not empty, with at most so many rows if that is given."""
    for name, headings, cells, command in (
        ("projects", ("Project", "Holds", "Terms"), _project_cells, "accel quota list"),
        ("queue", ("Queue", "Project", "Request"), _queued_cells, "accel binding list"),
        ("leases", ("Lease ends (UTC)", "Project", "Binding"), _lease_cells, "accel binding list"),
    ):
        if not (sharing and sharing[name]):
            continue
        table = plain_table(*headings)
        for each in sharing[name][:most]:
            table.add_row(*cells(each))
        yield Text()
        yield table
        if (left := sharing["totals"][name] - table.row_count) > 0:
            yield plain_text(f"{left} more; see {'--sharing' if most else f'`{command}`'}.", "dim")


def _project_cells(project: Json) -> tuple[Text, ...]:
    limits, held = project["limits"], project["held"]
    terms = {
        "no quota": not limits,
        "self-service": limits.get("self_service"),
        f"leases up to {format_duration(limits.get('max_duration', 0))}": "max_duration" in limits,
    }
    return (
        plain_text(project["project_id"]),
        Text(", ").join(_holding(key, held[key], limits.get(key)) for key in held),
        plain_text(", ".join(term for term, applies in terms.items() if applies), "dim"),
    )


def _holding(key: str, held: float, limit: float | None) -> Text:
    """Return what is held of one key, against its limit if it has one."""
    text = f"{key} {round(held, 2):.10g}"
    if limit is None:
        return plain_text(text)
    text += f" of {round(limit, 2):.10g}"
    # The API rounds what is held, and not the limit.
    if held > round(limit, 4):
        return plain_text(f"{text} (over)", "bold red")
    return plain_text(text, "yellow" if held == round(limit, 4) else "")


def _queued_cells(request: Json) -> tuple[Text, ...]:
    lines = [_binding_line(request), plain_text(request["reason"], "dim")]
    if held := request["held_back"]:
        lines.append(plain_text(f"held back: {held['hostname']} {', '.join(held['addresses'])}"))
    return plain_text(str(request["position"])), _project(request), Text("\n").join(lines)


def _lease_cells(lease: Json) -> tuple[Text, ...]:
    lines = [_binding_line(lease) + plain_text(f" on {lease['hostname']}")]
    if lease["overdue"]:
        lines.append(plain_text("overdue", "bold red") + plain_text(f": {lease['overdue']}"))
    return plain_text(format_time(lease["expires_at"])), _project(lease), Text("\n").join(lines)


def _project(binding: Json) -> Text:
    return plain_text(binding["project_id"] or "-")


def _binding_line(binding: Json) -> Text:
    return plain_text(f"{binding['uuid']} {binding['device_profile_name']}")
