"""Why a profile does not fit, in words that hold for many deployables at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from accel.model import offer_names
from accel.model.hardware import Tenure
from accel.model.profiles import Request
from accel.model.scheduling import fit, ranking
from accel.model.scheduling.fit import Cause, Refusal
from accel.model.scheduling.planner import NoFit, plan_groups
from accel.model.scheduling.state import DeployableState, GroupRequest

NOUNS = {"PGPU": "card", "VGPU": "card", "CUSTOM_MIG": "card", "FPGA": "region"}
SINGULAR = {"are": "is", "have": "has", "lack": "lacks", "run": "runs", "share": "shares"}


@dataclass(frozen=True)
class ReasonTemplate:
    cause: str
    predicate: str
    """What follows a subject in the plural."""


@dataclass(frozen=True)
class Reason:
    cause: str
    count: int
    message: str
    examples: Sequence[str] = ()


SILENT = ReasonTemplate("silent", "are silent")
DRAINED = ReasonTemplate("drained", "are on a drained host")
DISABLED = ReasonTemplate("disabled", "are disabled")
FAULTY = ReasonTemplate("unusable", "are faulty or missing")
UNEXAMINED = ReasonTemplate("unexamined", "are in states too rare to be listed")


def format_reason(
    why: ReasonTemplate, count: int, noun: str, examples: Sequence[str] = (), note: str = ""
) -> Reason:
    verb, _, rest = why.predicate.partition(" ")
    subject = f"1 {noun} {SINGULAR.get(verb, verb)}" if count == 1 else f"{count} {noun}s {verb}"
    return Reason(why.cause, count, f"{subject} {rest}{note}", examples)


def device_noun(request: Request) -> str:
    return NOUNS.get(request.resource_class, "device")


def find_refusal(site: DeployableState, requests: Sequence[Request]) -> Refusal | None:
    """What keeps one group off the deployable."""
    planned = plan_groups({"": site}, [GroupRequest(requests, [""])])
    return planned.refusals[""] if isinstance(planned, NoFit) else None


def supply_category(site: DeployableState, request: Request) -> str:
    """Which scheduler could place the request here, on a deployable that has room for it."""
    matches = fit.matching_offers(site.deployable, request)
    offers = [] if isinstance(matches, Refusal) else [offer for offer, _ in matches]
    if site.assignment.scheduler and any(ranking.is_on_offer(site, offer) for offer in offers):
        return site.assignment.scheduler
    return "other_type" if site.assignment.state == "open" else site.assignment.state


def classify_refusal(
    site: DeployableState, requests: Sequence[Request], refused: Refusal
) -> ReasonTemplate:
    """It names neither owners nor their bitstreams."""
    shape, request, taken = site.deployable, requests[0], site.occupants()
    matches = fit.matching_offers(shape, request)
    offers = [] if isinstance(matches, Refusal) else [offer for offer, _ in matches]
    if refused.cause is Cause.TRAITS:
        return ReasonTemplate("traits", _wrong_traits(site, request))
    if refused.cause is Cause.CLOSED:
        return ReasonTemplate("unusable", f"are closed: {refused.reason}")
    if refused.cause is Cause.MODE and taken:
        if taken[0].place.mode not in (offer.mode for offer in offers):
            return ReasonTemplate("mode", f"are in mode {_mode_name(site, taken[0].place.mode)}")
        if taken[0].place.owner:
            return ReasonTemplate(
                "mode", "share an IOMMU group or a reset with another instance's unit"
            )
        if taken[0].place.image:
            return ReasonTemplate("mode", "run another bitstream")
    if refused.cause in (Cause.MODE, Cause.FULL):
        if len(requests) > 1 and not find_refusal(site, requests[:1]):
            return ReasonTemplate("full", f"have room for fewer than {len(requests)} units")
        odd = sorted({each.tenure for each in taken} - {Tenure.OWNED})
        return ReasonTemplate(
            "full", f"are full, with units {' or '.join(odd)}" if odd else "are full"
        )
    cause = {Cause.IMAGE: "bitstream", Cause.FORM: "form"}.get(refused.cause, "class")
    return ReasonTemplate(cause, f"cannot serve it ({refused.reason})")


def _mode_name(site: DeployableState, mode: str) -> str:
    """A type of vGPU may be a mode of its own, under the type's id."""
    offer = site.deployable.offer(mode)
    return offer_names.label(offer) if offer and offer.resource_class == "VGPU" else mode


def _wrong_traits(site: DeployableState, request: Request) -> str:
    def faults(traits: Sequence[str]) -> tuple[list[str], list[str]]:
        lacks = [trait for trait in request.required if trait not in traits]
        return lacks, [trait for trait in request.forbidden if trait in traits]

    offers = (o for o in site.deployable.offers if o.resource_class == request.resource_class)
    lacks, has = min((faults(o.traits) for o in offers), key=lambda f: len(f[0]) + len(f[1]))
    if lacks or has:
        return f"lack {' and '.join(lacks)}" if lacks else f"have forbidden {' and '.join(has)}"
    return "lack the traits for each of the group's classes"
