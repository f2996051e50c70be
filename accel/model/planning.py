"""Places all the units of a request at once, on the best deployables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from accel.model.fit import Cause, Refusal, choices, fit, matching, obstacle
from accel.model.hardware import Deployable, Holding, Place, Tenure
from accel.model.profiles import Request

# A request that cannot fit would otherwise try every arrangement of its groups.
MAX_DEAD_ENDS = 200


@dataclass(frozen=True)
class Site:
    """A deployable with what it holds."""

    deployable: Deployable
    held: tuple[Holding, ...] = ()
    loaded: str | None = None
    """The digest of the bitstream that it runs."""
    closed: str | None = None
    """Why it takes no new units."""


@dataclass(frozen=True)
class Demand:
    """Units that one deployable, out of those named in `among`, must serve together."""

    requests: Sequence[Request]
    among: Sequence[str]


@dataclass(frozen=True)
class Choice:
    deployable: str
    places: tuple[Place, ...]
    cost: int


@dataclass(frozen=True)
class Shortfall:
    """The first demand that could not be met, and why each deployable refused it."""

    demand: int
    refusals: Mapping[str, Refusal]


def plan(sites: Mapping[str, Site], demands: Sequence[Demand]) -> list[Choice] | Shortfall:
    """One choice for each demand.

    It backtracks, so that a loose demand does not take the only card that a strict one can use.
    """
    furthest = Shortfall(-1, {})
    dead_ends = 0

    def search(sites: Mapping[str, Site], chosen: list[Choice]) -> list[Choice] | None:
        nonlocal furthest, dead_ends
        if len(chosen) == len(demands):
            return chosen
        demand = demands[len(chosen)]
        options: list[Choice] = []
        refusals: dict[str, Refusal] = {}
        for name in demand.among:
            for found in _arrangements(sites[name], demand.requests):
                if isinstance(found, Refusal):
                    refusals.setdefault(name, found)
                else:
                    options.append(Choice(name, found, _cost(sites[name], found[0])))
        if not options and len(chosen) > furthest.demand:
            furthest = Shortfall(len(chosen), refusals)
        for option in sorted(options, key=lambda option: option.cost):
            site = sites[option.deployable]
            after = Site(site.deployable, site.held + _owned(option.places), site.loaded)
            if whole := search({**sites, option.deployable: after}, [*chosen, option]):
                return whole
            dead_ends += 1
            if dead_ends > MAX_DEAD_ENDS:
                break
        return None

    found = search(sites, [])
    return furthest if found is None else found


def _arrangements(site: Site, requests: Sequence[Request]) -> Iterator[tuple[Place, ...] | Refusal]:
    """For each offer that the first unit could take, the places of all the units."""
    if site.closed:
        wrong = matching(site.deployable, requests[0])
        yield wrong if isinstance(wrong, Refusal) else Refusal(Cause.CLOSED, site.closed)
        return
    firsts = choices(site.deployable, site.held, requests[0])
    if isinstance(firsts, Refusal):
        yield firsts
        return
    for first in firsts:
        places: tuple[Place, ...] = (first,)
        for request in requests[1:]:
            found = fit(site.deployable, site.held + _owned(places), request)
            if isinstance(found, Refusal):
                if found.cause is Cause.FULL:
                    found = Refusal(
                        Cause.FULL,
                        f"it has room for {len(places)} of the group's {len(requests)} units, "
                        "and one deployable must serve a whole group",
                    )
                yield found
                break
            places = (*places, found)
        else:
            yield places


def _owned(places: Sequence[Place]) -> tuple[Holding, ...]:
    return tuple(Holding("", place, Tenure.OWNED) for place in places)


def _cost(site: Site, place: Place) -> int:
    """Avoid programming, then waiting for a cleaning, then taking an idle card's freedom."""
    programs = place.image is not None and place.image.digest != site.loaded
    evicts = programs and site.loaded is not None
    waits = obstacle(site.deployable, site.held, place) is not None
    idle = not site.held and not site.deployable.foreign
    return 8 * programs + 4 * evicts + 2 * waits + idle
