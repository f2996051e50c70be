"""Draws the fleet in a terminal. Colour only repeats what the characters say."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import click
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from accel.cli import fleet_sharing
from accel.cli.rich_text import plain_table, plain_text
from accel.client import FleetMap, HostMap
from accel.errors import escape_unprintable

Json = Mapping[str, Any]
OfferFilter = Callable[[Json], bool]

# By a place's state: its mark, its style, and its name in the legend.
STATE_STYLES = {
    "ready": ("#", "blue on blue", "in use"),
    "taken": ("=", "white on bright_black", "another project's"),
    "preparing": ("+", "black on yellow", "preparing"),
    "programming": ("+", "black on yellow", "programming"),
    "releasing": ("-", "black on yellow", "releasing"),
    "withheld": ("W", "bright_white on red", "withheld"),
    "quarantined": ("Q", "bright_white on red", "quarantined"),
    "lost": ("!", "bright_white on red", "lost"),
    "foreign": ("F", "bright_white on magenta", "foreign"),
    "free": (".", "green", "free"),
    "unavailable": ("/", "dim", "unavailable"),
}
IN_PROGRESS = ("preparing", "programming", "releasing")
HARMLESS_PROBLEMS = ("drained", "disabled", "foreign", "held_back")
"""Shown last and in yellow: an operator chose them, or they do no harm."""
PROBLEMS_BY_SEVERITY = ("cloned", "silent", "missing", "fault", "lost", "quarantined")
FEW_PROBLEMS = 10
FEW_SHARED = 10
"""Rows in each list of projects, queued requests and leases, above the hosts."""
TRUNCATED_NOTE = "There is more. Name some hosts, or use --find, --type, --free or --problems."
BAR_WIDTH = 24
"""Columns, with a gap after each unit. It leaves room for two types within 80."""


@dataclass(frozen=True)
class _HangingIndent:
    """A line whose tail wraps under itself. A table would do, but is slow with 8,000 rows."""

    head: Text
    tail: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indent = self.head.cell_len
        first, *rest = self.tail.wrap(console, max(options.max_width - indent, BAR_WIDTH))
        yield self.head + first
        yield from (Text(" " * indent) + line for line in rest)


def show(
    hosts: Sequence[HostMap] | None,
    sharing: Json | None = None,
    *,
    all_problems: bool,
    counted: OfferFilter | None = None,
) -> None:
    """Print the map once. The totals have only the `counted` offers."""
    blocks = _render_map(hosts, sharing, None if all_problems else FEW_PROBLEMS, counted)
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(Group(*blocks), crop=False)
    for line in captured.get().splitlines():
        click.echo(line.rstrip(), color=console.is_terminal)


def watch(snapshots: Iterable[FleetMap | str], *, all_problems: bool, counted: OfferFilter) -> None:
    """Redraw the map on the whole screen for each snapshot.

    A snapshot that is a string says why the service gave none; the last map then stays.
    """
    last = FleetMap(hosts=(), sharing=None)
    with Live(screen=True, auto_refresh=False) as live:
        for seen in snapshots:
            if isinstance(seen, str):
                status = plain_text(f"Out of date. {seen}", "bold red")
            else:
                last = seen
                status = plain_text(f"Updated {time.strftime('%H:%M:%S')}. Ctrl-C ends.", "dim")
            height = live.console.height
            # The map must not be pushed off a small screen by what stands above it.
            most_problems = None if all_problems else height // 8
            blocks = _render_map(last.hosts, last.sharing, most_problems, counted, brief=True)
            lines = live.console.render_lines(Group(status, *islice(blocks, height)))
            note = "There is more, without --watch." if last.hosts is None else TRUNCATED_NOTE
            more = [plain_text(note, "dim")] if len(lines) > height else []
            fitting = SegmentLines(lines[: height - len(more)], new_lines=True)
            live.update(Group(fitting, *more), refresh=True)


def _render_map(
    hosts: Sequence[HostMap] | None,
    sharing: Json | None,
    most_problems: int | None,
    counted: OfferFilter | None,
    *,
    brief: bool = False,
) -> Iterator[RenderableType]:
    """Yield the map's parts: totals, problems, sharing, free units, legend, and each host's cards.

    If `hosts` is None it is only the sharing, at full length.
    """
    if hosts is None:
        yield fleet_sharing.render_summary(sharing)
        yield from fleet_sharing.render_lists(sharing, None)
        return
    if not hosts:
        nothing = "No hosts to show: no agent has reported, or none passes the filters."
        yield plain_text("No problems to show." if most_problems is None else nothing)
        yield from fleet_sharing.render_lists(sharing, FEW_SHARED)
        return
    cards = [card for host in hosts for card in host.cards]
    parts = [part for card in cards for part in card["deployables"]]
    states = Counter(unit["state"] for part in parts for unit in part["units"])
    counts = {"host": len(hosts), "card": len(cards), "unit": states.total()}
    totals = ", ".join(f"{n} {noun}{'' if n == 1 else 's'}" for noun, n in counts.items())
    yield plain_text(
        f"{totals} taken, {sum(states[each] for each in IN_PROGRESS)} in progress", "bold"
    )
    if sharing:
        yield fleet_sharing.render_summary(sharing)
    yield from _render_problems(hosts, most_problems, brief)
    if not brief:
        yield from fleet_sharing.render_lists(sharing, FEW_SHARED)
    # The free units of only the cards with problems would be mistaken for the fleet's.
    if most_problems is not None:
        yield from _render_offer_totals(parts, counted, brief)
    yield Text()
    shown = [state for state in STATE_STYLES if states[state] or state in ("free", "unavailable")]
    entries = (_marks(state, 1) + plain_text(f" {STATE_STYLES[state][2]}") for state in shown)
    yield Columns(entries, padding=(0, 2))
    widths = [
        max((len(escape_unprintable(c[key])) for c in cards), default=0)
        for key in ("type", "address")
    ]
    yield Text()
    yield plain_text(f"{'Host':{sum(widths) + 6}}{'Units':{BAR_WIDTH + 1}}Free", "bold underline")
    for host in hosts:
        if host is not hosts[0]:
            yield Text()
        yield plain_text(host.name, "bold") + _badges(host, None)
        yield from _render_cards(host, widths)


def _render_problems(
    hosts: Sequence[HostMap], most: int | None, brief: bool
) -> Iterator[RenderableType]:
    """Yield a table of the `most` severest problems or, if that is None, all with remedies."""

    def severity(pair: tuple[HostMap, Json]) -> tuple[bool, int]:
        kind = pair[1]["kind"]
        # A kind that is not listed comes after those that are.
        return kind in HARMLESS_PROBLEMS, (*PROBLEMS_BY_SEVERITY, kind).index(kind)

    found = sorted(((host, each) for host in hosts for each in host.problems), key=severity)
    if not found:
        return
    if most is None and not brief:
        for host, each in found:
            yield from _render_problem_in_full(host, each)
        return
    table = plain_table("Problem", "Where", "Why")
    table.show_header = not brief
    for host, each in found[:most]:
        why = plain_text(each["detail"])
        if brief:
            why.no_wrap, why.overflow = True, "ellipsis"
        table.add_row(_badge(each["kind"]), plain_text(_where(host, each)), why)
    yield Text()
    yield table
    if left := len(found) - table.row_count:
        yield plain_text(f"{left} more; --problems lists them all, with what to do.", "dim")
    elif not brief:
        yield plain_text("--problems says what to do about each.", "dim")


def _render_problem_in_full(host: HostMap, problem: Json) -> Iterator[RenderableType]:
    """Yield a problem's whole text, its remedy, and its commands."""
    indent = Text("  ")
    yield Text()
    yield _badge(problem["kind"]) + plain_text(f"  {_where(host, problem)}", "bold")
    yield _HangingIndent(indent, plain_text(problem["detail"]))
    yield _HangingIndent(indent, plain_text(problem.get("remedy", "")))
    for each in problem.get("commands", ()):
        yield _HangingIndent(indent, plain_text(f"{each['purpose']}:", "dim"))
        # It stays one line, so that it can be copied.
        line = plain_text(f"    {each['command']}", "cyan")
        line.no_wrap, line.overflow = True, "ignore"
        yield line


def _where(host: HostMap, problem: Json) -> str:
    return f"{host.name} {problem['address'] or ''}".rstrip()


def _render_offer_totals(
    parts: Sequence[Json], counted: OfferFilter | None, brief: bool
) -> Iterator[RenderableType]:
    """Yield the free, taken and total units of each offer, summed over the deployables."""
    counts: dict[tuple[str, str], Counter[str]] = {}
    for part in parts:
        # A place that is being cleaned can be claimed, so it counts as free.
        held = Counter(unit["offer"] for unit in part["units"] if unit["state"] != "releasing")
        for offer in filter(counted, part["offers"]):
            count = counts.setdefault((offer["resource_class"], offer["label"]), Counter())
            count.update(free=offer["free"], taken=held[offer["name"]], total=offer["total"])
    table = plain_table("Type", "Class")
    for heading in ("Free", "Taken", "Most"):
        table.add_column(heading, justify="right")
    for (resource_class, name), count in sorted(counts.items()):
        free = plain_text(str(count["free"]), "bold green" if count["free"] else "dim")
        others = (str(count[column]) for column in ("taken", "total"))
        table.add_row(plain_text(name), plain_text(resource_class), free, *others)
    yield Text()
    listed = ", ".join(f"{count['free']} {name}" for (_, name), count in sorted(counts.items()))
    yield _HangingIndent(plain_text("Free: ", "bold"), plain_text(listed)) if brief else table
    if len(counts) > 1 and any(len(part["offers"]) > 1 for part in parts):
        yield plain_text(
            "Types that share a card compete for it, so the counts do not add up.", "dim"
        )


def _render_cards(host: HostMap, widths: Sequence[int]) -> Iterator[RenderableType]:
    """Yield the host's cards under a heading per product; a column would not fit in 80."""
    ordered = sorted(
        host.cards, key=lambda c: (c["type"], c["product_name"]) if c["product_name"] else ()
    )
    for product, cards in groupby(ordered, lambda card: card["product_name"]):
        if product:
            yield plain_text(f"  {product}", "cyan")
        for card in cards:
            yield from _render_card(host, card, widths)


def _render_card(host: HostMap, card: Json, widths: Sequence[int]) -> Iterator[RenderableType]:
    """Yield a line for each deployable of the card: address, usage bar and free units."""
    kind = escape_unprintable(card["type"])
    address = escape_unprintable(card["address"])
    label = Text.assemble(f"  {kind:{widths[0]}}  ", (f"{address:{widths[1]}}  ", "dim"))
    badges = _badges(host, card["address"])
    if not card["deployables"]:
        yield label + badges
    for part in card["deployables"]:
        tail = _caption(part) + _moves(part) + badges
        yield _HangingIndent(Text.assemble(label, _usage_bar(part), "  "), tail)


def _usage_bar(part: Json) -> Text:
    """Draw a deployable's places, each as wide as its share of the deployable."""
    cells = _bar_cells(part)
    # However small its share is, each gets a mark and a gap.
    widths = [2] * len(cells)
    while sum(widths) < BAR_WIDTH:
        shortfalls = [share * BAR_WIDTH - widths[n] for n, (_, share) in enumerate(cells)]
        widths[shortfalls.index(max(shortfalls))] += 1
    marks = (_marks(state, width - 1) for (state, _), width in zip(cells, widths, strict=True))
    return Text(" ").join(marks)


def _bar_cells(part: Json) -> list[tuple[str, float]]:
    """Return the state and share of each cell of a bar. Empty places divide what units leave."""
    totals = {offer["name"]: max(1, offer["total"]) for offer in part["offers"]}
    cells = [(unit["state"], 1 / totals.get(unit["offer"], 1)) for unit in part["units"]]
    empty, rest = part["vacancies"], 1 - sum(share for _, share in cells)
    if empty:
        drawn = empty if empty <= BAR_WIDTH // 2 else 1
        rest = max(rest, empty / max(totals.values()))
        cells += [("unavailable" if part["unavailable"] else "free", rest / drawn)] * drawn
    elif rest > 0.01:
        cells.append(("unavailable", rest))
    if len(cells) > BAR_WIDTH // 2:  # Too many to draw one by one: merge them by state.
        present = dict.fromkeys(state for state, _ in cells)
        cells = [(each, sum(share for state, share in cells if state == each)) for each in present]
    return cells


def _caption(part: Json) -> Text:
    """Return the text beside a deployable's bar: what is free, or why nothing is."""
    if free := [f"{each['free']} {each['short_label']}" for each in part["offers"] if each["free"]]:
        only = f" ({part['serves']} only)" if part.get("serves") else ""
        return plain_text(" or ".join(free) + only, "green")
    names = {offer["name"]: offer["short_label"] for offer in part["offers"]}
    held = ", ".join(dict.fromkeys(names.get(u["offer"], u["offer"]) for u in part["units"]))
    return plain_text("no binds" if part["unavailable"] else f"full: {held}", "dim")


def _moves(part: Json) -> Text:
    """Return where the deployable's units are moving to, or from."""
    moves = (unit["move"] for unit in part["units"] if "move" in unit)
    ways = (f"{'to' if m['role'] == 'source' else 'from'} {m['hostname']}" for m in moves)
    return Text().join(plain_text(f"  moving {way}", "yellow") for way in dict.fromkeys(ways))


def _marks(state: str, columns: int) -> Text:
    """Return the state's character, repeated for so many columns, in its style."""
    mark, style, _ = STATE_STYLES.get(state, STATE_STYLES["taken"])
    return plain_text(mark * columns, style)


def _badges(host: HostMap, address: str | None) -> Text:
    """Return a label for each kind of problem of one card, or of the host if `address` is None."""
    kinds = dict.fromkeys(each["kind"] for each in host.problems if each["address"] == address)
    return Text().join(Text("  ") + _badge(kind) for kind in kinds)


def _badge(kind: str) -> Text:
    """Return a problem's kind as coloured text."""
    return plain_text(kind.replace("_", " "), "yellow" if kind in HARMLESS_PROBLEMS else "bold red")
