"""Which offers the consumer of a request can use: a VM, a container, or a hypervisor plugin."""

from collections.abc import Sequence

from accel.model.handles import DEVICE_NODE, MDEV, PCI, TEST_PCI
from accel.model.hardware import Offer
from accel.model.profiles import ATTACH_TARGET, AttachTarget, Request

# By exclusion, because only its own plugin knows what a third party's type of handle is good for.
UNUSABLE_HANDLES = {AttachTarget.VM: (DEVICE_NODE,), AttachTarget.CONTAINER: (PCI, MDEV, TEST_PCI)}


def can_use(request: Request, offer: Offer) -> bool:
    """Return whether the offer suits both the request's handle types and its attach target."""
    return _accepts_handle(request, offer) and _suits_target(request, offer)


def explain_mismatch(request: Request, offers: Sequence[Offer]) -> str:
    """Return why the request's consumer can use none of these offers, and what to change."""
    offered, key = f"it offers {request.resource_class}", f"{ATTACH_TARGET}={request.target}"
    takes = f"the consumer takes only {', '.join(request.handle_types)}"
    accepted = [offer for offer in offers if _accepts_handle(request, offer)]
    types = " or ".join(dict.fromkeys(offer.handle_type for offer in accepted or offers))
    if not accepted:
        return f"{offered} only as a {types} handle, and {takes}"
    has_others = len(accepted) < len(offers)
    if all(offer.for_container for offer in accepted):
        form = f" as a {types} handle" if has_others else ""
        if request.target:
            return f"{offered}{form} only to containers, and the group has {key}"
        return f"{offered}{form} only to containers; add {ATTACH_TARGET}=container to the group"
    if has_others:
        return f"{key} rules out its {types} handle, and {takes}"
    return f"{offered} only as a {types} handle, which {key} rules out"


def _accepts_handle(request: Request, offer: Offer) -> bool:
    return not request.handle_types or offer.handle_type in request.handle_types


def _suits_target(request: Request, offer: Offer) -> bool:
    """Return whether the offer suits the request's attach target: a VM, a container or none."""
    if request.target is None:
        return not offer.for_container or request.offer == offer.name
    if offer.for_container:
        return request.target is AttachTarget.CONTAINER
    return offer.handle_type not in UNUSABLE_HANDLES[request.target]
