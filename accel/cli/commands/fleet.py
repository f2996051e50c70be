"""accel fleet"""

import dataclasses
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
# What --find searches. The page's search has the same fields and the same rule.
CARD_KEYS = ("address", "type", "vendor", "model", "product_name", "driver", "uuid")
OWNER_KEYS = ("van_uuid", "instance_uuid", "project_id", "device_profile_name", "function_name")


@dataclasses.dataclass(frozen=True)
class Filters:
    """The host names, text, type and flags by which `accel fleet` narrows its map."""

    hosts: Sequence[str]
    find: str
    type: str | None
    free: bool
    in_progress: bool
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
            if cards or self._keeps_without_cards(host, problems):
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

    def _keeps_without_cards(self, host: "HostMap", problems: Sequence[Any]) -> bool:
        needs_a_card = (
            self.type or self.free or self.in_progress or (self.problems and not problems)
        )
        return not needs_a_card and self._finds([host.name, *_values(problems, OWNER_KEYS)])

    def _keeps_card(self, host: "HostMap", card: Any) -> bool:
        """Return whether the card passes all the filters but the hosts' names."""
        from accel.cli.fleet_map import IN_PROGRESS

        offers = self._matching_offers(card)
        problems = [each for each in host.problems if each["address"] in (None, card["address"])]
        states = (unit["state"] for part in card["deployables"] for unit in part["units"])
        return (
            (bool(offers) or not self.type)
            and (any(offer["free"] for offer in offers) or not self.free)
            and (not self.in_progress or any(state in IN_PROGRESS for state in states))
            and (bool(problems) or not self.problems)
            and self._finds(_searched_texts(host, card, problems))
        )

    def keeps_offer(self, offer: Any) -> bool:
        """Return whether --type names the offer; without it, every offer is kept."""
        return not self.type or any(_matches(offer[key], self.type) for key in TYPE_KEYS)

    def _matching_offers(self, card: Any) -> list[Any]:
        offers = (offer for part in card["deployables"] for offer in part["offers"])
        return list(filter(self.keeps_offer, offers))

    def _finds(self, texts: Iterable[str]) -> bool:
        """Return whether a text contains --find or, if that has wildcards, matches it whole."""
        pattern = self.find if re.search("[*?]", self.find) else f"*{self.find}*"
        pattern = pattern.lower().replace("[", "[[]")
        return not self.find or any(fnmatchcase(text.lower(), pattern) for text in texts)


def _searched_texts(host: "HostMap", card: Any, problems: Sequence[Any]) -> Iterator[str]:
    yield host.name
    yield from _values([card], CARD_KEYS)
    yield from _values(problems, OWNER_KEYS)
    for part in card["deployables"]:
        yield from _values([part], ("name", "serves"))
        yield from _values(part["offers"], TYPE_KEYS)
        yield from _values(part["units"], OWNER_KEYS)


def _values(records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Iterator[str]:
    return (value for record in records for key in keys if (value := record.get(key)))


@click.command()
@click.argument("hosts", nargs=-1, metavar="[HOST]...", shell_complete=completion.hosts)
@click.option(
    "--find",
    default="",
    metavar="TEXT",
    help="Only cards that have this in a name, type, profile, function, project or UUID.",
)
@click.option("--type", "type_", metavar="NAME", help="Only cards with this offer or class.")
@click.option("--free", is_flag=True, help="Only cards with free units.")
@click.option("--in-progress", is_flag=True, help="Only cards that prepare or clean a unit.")
@click.option(
    "--problems", is_flag=True, help="Only cards with problems, and what to do about each."
)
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
    find: str,
    type_: str | None,
    free: bool,
    in_progress: bool,
    problems: bool,
    sharing: bool,
    watch: bool,
    interval: int,
    form: str,
) -> None:
    """Show hosts, cards and their units as a map.

    HOST, TEXT and NAME may have wildcards, as in 'gpu-*'. The counts cover what passes the
    filters. The map also has each project's holdings and quota, the queue and the leases. A member
    sees only those, of its own project.

    It lists the ten gravest problems, or all with --problems. The other lists have ten rows, or 200
    with --sharing; `accel quota list` and `accel binding list` are never cut. --format json gives
    the hosts of GET /v2/fleet, or with --sharing its `sharing`.

    --watch carries on through an outage. In a pipe, it prints a map or a line of JSON at each
    change.
    """
    from rich.console import Console

    from accel.cli import fleet_map
    from accel.client import FleetMap

    filters = Filters(hosts, find.strip(), type_, free, in_progress, problems)
    if sharing and filters:
        raise click.UsageError("--sharing takes no HOST, and no other filter.")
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
    show = partial(fleet_map.show, all_problems=problems, counted=filters.keeps_offer)
    if not watch:
        if form == "json":
            print_json(first.sharing if sharing else first.hosts)
        else:
            show(first.hosts, first.sharing)
        return
    snapshots = _poll(first, lambda: narrow(fetch()), interval)
    if form == "table" and Console().is_interactive:
        fleet_map.watch(snapshots, all_problems=problems, counted=filters.keeps_offer)
        return
    for each in _changed_maps(snapshots):
        if form == "json":
            click.echo(
                json.dumps(each.sharing if sharing else each.hosts, default=dataclasses.asdict)
            )
        else:
            click.echo(f"-- {time.strftime('%Y-%m-%d %H:%M:%S')}")
            show(each.hosts, each.sharing)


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
