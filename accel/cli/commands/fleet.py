"""accel fleet"""

import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from accel.cli import completion
from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import connect, format_option, print_json, say

if TYPE_CHECKING:
    from accel.client import FleetMap, HostMap

FetchMap = Callable[[], "FleetMap"]
TYPE_KEYS = ("label", "short_label", "display_name", "name", "resource_class")


@dataclasses.dataclass(frozen=True)
class Filters:
    """The host names, type and flags by which `accel fleet` narrows its map."""

    hosts: Sequence[str]
    type: str | None
    free: bool
    problems: bool

    def __bool__(self) -> bool:
        return any(dataclasses.astuple(self))

    def apply(self, fleet: Sequence["HostMap"]) -> list["HostMap"]:
        """Return the matching hosts in order of name, each with only its matching cards."""
        kept = []
        for host in sorted(filter(self._keeps_host, fleet), key=lambda host: host.name):
            cards = [card for card in host.cards if self._keeps_card(host, card)]
            here = {None, *(card["address"] for card in cards)}
            problems = [each for each in host.problems if each["address"] in here]
            needs_a_card = self.type or self.free or (self.problems and not problems)
            if cards or not needs_a_card:
                kept.append(dataclasses.replace(host, cards=cards, problems=problems))
        return kept

    def unmatched_names(self, fleet: Sequence["HostMap"]) -> Iterator[str]:
        """Yield an error for each host pattern or type that matches nothing in the fleet.

        Otherwise a typo would look like a host without problems, or a type that is full.
        """
        for pattern in self.hosts:
            if not any(_matches(host.name, pattern) for host in fleet):
                yield f"No host is called {pattern!r}; `accel host list` names them."
        if self.type and not any(
            self._matching_offers(card) for host in fleet for card in host.cards
        ):
            yield f"No card offers {self.type!r}; `accel fleet` shows the types and classes."

    def _keeps_host(self, host: "HostMap") -> bool:
        return not self.hosts or any(_matches(host.name, pattern) for pattern in self.hosts)

    def _keeps_card(self, host: "HostMap", card: Any) -> bool:
        """Return whether the card passes --type, --free and --problems."""
        offers = self._matching_offers(card)
        troubled = any(each["address"] in (None, card["address"]) for each in host.problems)
        return (
            (bool(offers) or not self.type)
            and (any(offer["free"] for offer in offers) or not self.free)
            and (troubled or not self.problems)
        )

    def _matching_offers(self, card: Any) -> list[Any]:
        """Return the card's offers that --type names; all of them without --type."""
        return [
            offer
            for part in card["deployables"]
            for offer in part["offers"]
            if any(_matches(offer[key], self.type or "*") for key in TYPE_KEYS)
        ]


@click.command()
@click.argument("hosts", nargs=-1, metavar="[HOST]...", shell_complete=completion.hosts)
@click.option("--type", "type_", metavar="NAME", help="Only cards with this offer or class.")
@click.option("--free", is_flag=True, help="Only cards with free units.")
@click.option("--problems", is_flag=True, help="Only cards with problems, and every problem.")
@click.option("--sharing", is_flag=True, help="Only the projects, the queue and the leases.")
@click.option("--watch", is_flag=True, help="Keep the map up to date, until Ctrl-C.")
@click.option(
    "--interval",
    type=click.IntRange(1, 3600),
    default=2,
    show_default=True,
    metavar="SECONDS",
    help="The pause between two updates of --watch.",
)
@format_option
def fleet(
    hosts: Sequence[str],
    type_: str | None,
    free: bool,
    problems: bool,
    sharing: bool,
    watch: bool,
    interval: int,
    form: str,
) -> None:
    """Show hosts, cards and their units as a map.

    HOST and NAME may have wildcards, as in 'gpu-*'. The map also has each project's holdings and
    quota, the queue and the leases. A member sees only those, of its own project.
    """
    from rich.console import Console

    from accel.cli import fleet_map
    from accel.client import FleetMap

    filters = Filters(hosts, type_, free, problems)
    if sharing and filters:
        raise click.UsageError("--sharing takes no HOST, --type, --free or --problems.")
    fetch = partial(connect().fleet_map, hosts=not sharing)
    whole = fetch()
    # The filters are about cards, and the JSON is a list of hosts.
    only_hosts = not sharing and (filters or form == "json")
    if only_hosts and whole.hosts is None:
        hint = "`accel fleet --sharing` shows your project."
        raise CommandError("Policy does not allow accel:fleet:get.", hint, status=ExitStatus.DENIED)
    if unknown := list(filters.unmatched_names(whole.hosts or ())):
        raise CommandError(*unknown, status=ExitStatus.NOT_FOUND)

    def narrow(found: FleetMap) -> FleetMap:
        kept = found.hosts and filters.apply(found.hosts)
        return FleetMap(hosts=kept, sharing=None if only_hosts else found.sharing)

    first = narrow(whole)
    if not watch:
        if form == "json":
            print_json(first.sharing if sharing else first.hosts)
        else:
            fleet_map.show(first.hosts, first.sharing, all_problems=problems)
        return
    snapshots = _poll(first, lambda: narrow(fetch()), interval)
    if form == "table" and Console().is_interactive:
        fleet_map.watch(snapshots, all_problems=problems)
        return
    for each in _changed_maps(snapshots):
        if form == "json":
            click.echo(
                json.dumps(each.sharing if sharing else each.hosts, default=dataclasses.asdict)
            )
        else:
            click.echo(f"-- {time.strftime('%Y-%m-%d %H:%M:%S')}")
            fleet_map.show(each.hosts, each.sharing, all_problems=problems)


def _matches(name: str, pattern: str) -> bool:
    """Return whether the name matches the shell-style pattern, ignoring case."""
    return name == pattern or fnmatchcase(name.lower(), pattern.lower())


def _poll(first: "FleetMap", fetch: FetchMap, interval: int) -> Iterator["FleetMap | str"]:
    """Yield the map at each interval; or, while the service is unavailable, the reason."""
    from accel.client import ApiError, ClientError

    yield first
    while True:
        time.sleep(interval)
        try:
            yield fetch()
        except ClientError as error:
            # Waiting will not fix a token or a role.
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise
            yield f"{error} Trying again every {interval} s."


def _changed_maps(snapshots: Iterator["FleetMap | str"]) -> Iterator["FleetMap"]:
    """Yield only the maps that differ from the last, for a pipe. Report each outage once."""
    last: object = None
    for seen in snapshots:
        if isinstance(seen, str):
            if not isinstance(last, str):
                say(seen, err=True)
            last = seen
            continue
        # A heartbeat alone is not a change.
        comparable = (
            [dataclasses.replace(host, seen_at="") for host in seen.hosts or ()],
            seen.sharing,
        )
        if comparable != last:
            last = comparable
            yield seen
