"""Words the reasons in `accel explain`, so that each holds for many deployables at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from accel.model import offer_names
from accel.model.hardware import Deployable, Offer, Tenure
from accel.model.profiles import COUNT, GPU_CLASSES, Request
from accel.model.scheduling import fit, matching, ranking
from accel.model.scheduling.fit import Cause, Refusal
from accel.model.scheduling.group_planner import NoFit, plan_groups
from accel.model.scheduling.state import DeployableState, GroupRequest

NOUNS = {**dict.fromkeys(GPU_CLASSES, "card"), "FPGA": "region"}
SINGULAR = {"are": "is", "have": "has", "lack": "lacks", "run": "runs", "share": "shares"}


@dataclass(frozen=True)
class ReasonTemplate:
    """A reason without its subject, under which deployables are counted."""

    cause: str
    predicate: str
    """The words that follow a plural subject, such as "are full"."""


@dataclass(frozen=True)
class Reason:
    """A reason as the API gives it, such as "12 cards are full"."""

    cause: str
    count: int
    message: str
    examples: Sequence[str] = ()


SILENT = ReasonTemplate("silent", "are silent")
DRAINED = ReasonTemplate("drained", "are on a drained host")
DISABLED = ReasonTemplate("disabled", "are disabled")
FAULTY = ReasonTemplate("unusable", "are faulty or missing")
HELD_BACK = ReasonTemplate("held_back", "are held back for a queued request")
UNEXAMINED = ReasonTemplate("unexamined", "are in states too rare to be listed")


def format_reason(
    template: ReasonTemplate, count: int, noun: str, examples: Sequence[str] = (), note: str = ""
) -> Reason:
    """Return a reason whose message has the count and the noun as its subject."""
    verb, _, rest = template.predicate.partition(" ")
    subject = f"1 {noun} {SINGULAR.get(verb, verb)}" if count == 1 else f"{count} {noun}s {verb}"
    return Reason(template.cause, count, f"{subject} {rest}{note}", examples)


def device_noun(request: Request) -> str:
    """Return what to call the devices that serve a request: "card", "region" or "device"."""
    return NOUNS.get(request.resource_class, "device")


def describe_shortage(groups: Sequence[Sequence[Request]]) -> str:
    """Return what a host lacks if it has room for each group alone, to follow "no host"."""
    first = groups[0][0]
    if any(unit != first for group in groups for unit in group):
        return "has room for all its groups"
    units = sum(map(len, groups))
    if first.resource_class != "PGPU":
        return f"has room for {units} such units"
    is_narrowed = first.models or first.min_memory_mb or first.required or first.forbidden
    return f"has {units} free cards{' that match' if is_narrowed else ''}"


def find_refusal(state: DeployableState, requests: Sequence[Request]) -> Refusal | None:
    """Return why one group's units do not fit on the deployable, or None if they do."""
    planned = plan_groups({"": state}, [GroupRequest(requests, [""])])
    return planned.refusals[""] if isinstance(planned, NoFit) else None


def supply_category(state: DeployableState, request: Request) -> str:
    """Return the scheduler that could place the request on a deployable with room for it.

    If none could, return why: "blank", "draining" or "other_type".
    """
    matches = fit.matching_offers(state.deployable, request)
    offers = [] if isinstance(matches, Refusal) else [offer for offer, _ in matches]
    if state.assignment.scheduler and any(ranking.is_on_offer(state, offer) for offer in offers):
        return state.assignment.scheduler
    return "other_type" if state.assignment.state == "open" else state.assignment.state


def classify_refusal(
    state: DeployableState, requests: Sequence[Request], refusal: Refusal
) -> ReasonTemplate:
    """Return the general reason that a refusal counts under. It names no owner or bitstream."""
    spec, request, occupants = state.deployable, requests[0], state.occupants()
    matches = fit.matching_offers(spec, request)
    offers = [] if isinstance(matches, Refusal) else [offer for offer, _ in matches]
    if refusal.cause is Cause.MODEL:
        return ReasonTemplate("model", f"are {refusal.reason.removeprefix('it is ')}")
    if refusal.cause is Cause.MEMORY:
        return ReasonTemplate("memory", f"have {refusal.reason.removeprefix('it has ')}")
    if refusal.cause is Cause.TRAITS:
        return ReasonTemplate("traits", _describe_trait_mismatch(state, request))
    if refusal.cause is Cause.QUOTA:
        return ReasonTemplate("quota", "are beyond the project's quota")
    if refusal.cause is Cause.CLOSED:
        return ReasonTemplate("unusable", f"are closed: {refusal.reason}")
    if refusal.cause is Cause.MODE and occupants:
        place = occupants[0].place
        if place.mode not in (offer.mode for offer in offers):
            if (taken := spec.offer(place.offer)) and matching.is_whole_card(taken):
                return ReasonTemplate("mode", "are taken whole")
            return ReasonTemplate("mode", f"are in mode {_mode_name(state, place.mode)}")
        if place.owner:
            predicate = "share an IOMMU group or a reset with another instance's unit"
            return ReasonTemplate("mode", predicate)
        if place.image:
            return ReasonTemplate("mode", "run another bitstream")
    if refusal.cause in (Cause.MODE, Cause.FULL):
        if len(requests) > 1 and not find_refusal(state, requests[:1]):
            return ReasonTemplate("full", _describe_too_few_units(spec, offers, requests))
        tenures = sorted({each.tenure for each in occupants} - {Tenure.OWNED})
        detail = f", with units {' or '.join(tenures)}" if tenures else ""
        return ReasonTemplate("full", f"are full{detail}")
    cause = {Cause.IMAGE: "bitstream", Cause.FORM: "form"}.get(refusal.cause, "class")
    return ReasonTemplate(cause, f"cannot serve it ({refusal.reason})")


def _describe_too_few_units(
    spec: Deployable, offers: Sequence[Offer], requests: Sequence[Request]
) -> str:
    """Return, as a plural predicate, that a group asks more of one deployable than it has."""
    amount = len(requests)
    is_one_class = all(each == requests[0] for each in requests)
    if is_one_class and all(fit.total_units(spec, offer) == 1 for offer in offers):
        instead = f"resources:{requests[0].resource_class}=1 with {COUNT}={amount}"
        return f"have room for 1 such unit; for {amount}, ask for {instead}"
    return f"have room for fewer than {amount} units"


def _mode_name(state: DeployableState, mode: str) -> str:
    """Return a mode's name for users: the label of its vGPU type, if it is named for one."""
    offer = state.deployable.offer(mode)
    return offer_names.label(offer) if offer and offer.resource_class == "VGPU" else mode


def _describe_trait_mismatch(state: DeployableState, request: Request) -> str:
    """Return which traits the nearest offer lacks or must not have, as a plural predicate."""

    def faults(traits: Sequence[str]) -> tuple[list[str], list[str]]:
        lacks = [trait for trait in request.required if trait not in traits]
        return lacks, [trait for trait in request.forbidden if trait in traits]

    offers = (o for o in state.deployable.offers if matching.has_class(request, o))
    lacks, has = min((faults(o.traits) for o in offers), key=lambda f: len(f[0]) + len(f[1]))
    if lacks:
        return f"lack {' and '.join(lacks)}"
    if has:
        return f"have forbidden {' and '.join(has)}"
    return "lack the traits for each of the group's classes"
