"""accel fleet"""

import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from accel.cli import completion
from accel.cli.exit_status import CommandError, ExitStatus
from accel.cli.output import connect, format_option, print_json, say

if TYPE_CHECKING:
    from accel.client import HostMap

Look = Callable[[], list["HostMap"]]
TYPE_KEYS = ("label", "short_label", "display_name", "name", "resource_class")


@dataclasses.dataclass(frozen=True)
class Filters:
    hosts: Sequence[str]
    type: str | None
    free: bool
    problems: bool

    def apply(self, fleet: Sequence["HostMap"]) -> list["HostMap"]:
        """The hosts that pass, by name, each with only those of its cards that do."""
        kept = []
        for host in sorted(filter(self._is_named, fleet), key=lambda host: host.name):
            cards = [card for card in host.cards if self._passes(host, card)]
            here = {None, *(card["address"] for card in cards)}
            problems = [each for each in host.problems if each["address"] in here]
            if cards or not (self.type or self.free or (self.problems and not problems)):
                kept.append(dataclasses.replace(host, cards=cards, problems=problems))
        return kept

    def unknown(self, fleet: Sequence["HostMap"]) -> Iterator[str]:
        """A misspelt name must not pass for a host that is well, or a type that is full."""
        for pattern in self.hosts:
            if not any(_matches(host.name, pattern) for host in fleet):
                yield f"No host is called {pattern!r}; `accel host list` names them."
        if self.type and not any(self._offers(card) for host in fleet for card in host.cards):
            yield f"No card offers {self.type!r}; `accel fleet` shows the types and classes."

    def _is_named(self, host: "HostMap") -> bool:
        return not self.hosts or any(_matches(host.name, pattern) for pattern in self.hosts)

    def _passes(self, host: "HostMap", card: Any) -> bool:
        offers = self._offers(card)
        troubled = any(each["address"] in (None, card["address"]) for each in host.problems)
        return (
            (bool(offers) or not self.type)
            and (any(offer["free"] for offer in offers) or not self.free)
            and (troubled or not self.problems)
        )

    def _offers(self, card: Any) -> list[Any]:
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
@click.option("--watch", is_flag=True, help="Keep the map up to date, until Ctrl-C.")
@click.option(
    "--interval",
    type=click.IntRange(1, 3600),
    default=2,
    show_default=True,
    metavar="SECONDS",
    help="The pause between two looks of --watch.",
)
@format_option
def fleet(
    hosts: Sequence[str],
    type_: str | None,
    free: bool,
    problems: bool,
    watch: bool,
    interval: int,
    form: str,
) -> None:
    """Show hosts, cards and their units as a map.

    HOST and NAME may have wildcards, as in 'gpu-*'.
    """
    from rich.console import Console

    from accel.cli import fleet_map

    client, filters = connect(), Filters(hosts, type_, free, problems)
    whole = client.fleet()
    if unknown := list(filters.unknown(whole)):
        raise CommandError(*unknown, status=ExitStatus.NOT_FOUND)
    first = filters.apply(whole)
    if not watch:
        if form == "json":
            print_json(first)
        else:
            fleet_map.show(first, all_problems=problems)
        return
    looks = _looks(first, lambda: filters.apply(client.fleet()), interval)
    if form == "table" and Console().is_interactive:
        fleet_map.watch(looks, all_problems=problems)
        return
    for each in _changes(looks):
        if form == "json":
            click.echo(json.dumps(each, default=dataclasses.asdict))
        else:
            click.echo(f"-- {time.strftime('%Y-%m-%d %H:%M:%S')}")
            fleet_map.show(each, all_problems=problems)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name.lower(), pattern.lower())


def _looks(first: list["HostMap"], look: Look, interval: int) -> Iterator[list["HostMap"] | str]:
    """The map, again and again; or, while the service is away, the reason."""
    from accel.client import ApiError, ClientError

    yield first
    while True:
        time.sleep(interval)
        try:
            yield look()
        except ClientError as error:
            # Waiting will not mend a token or a role.
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise
            yield f"{error} Trying again every {interval} s."


def _changes(looks: Iterator[list["HostMap"] | str]) -> Iterator[list["HostMap"]]:
    """For a pipe, which cannot be redrawn. Outages go to stderr, once each."""
    last: object = None
    for seen in looks:
        if isinstance(seen, str):
            if not isinstance(last, str):
                say(seen, err=True)
            last = seen
        # A heartbeat is no news.
        elif (news := [dataclasses.replace(host, seen_at="") for host in seen]) != last:
            last = news
            yield seen
