"""Labels and pins: the traits that operators add to a device, and the types that they limit it to.

Both are attributes of the device's deployables, which is where Cyborg's clients find them.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from accel.db.tables import deployables
from accel.errors import Conflict, Invalid
from accel.ledger import deployable_store
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory import attributes, devices
from accel.ledger.transaction import Transaction
from accel.model import offer_names
from accel.model.profile_values import did_you_mean
from accel.model.supply import nova_choices


@dataclass(frozen=True)
class LabelsAndPins:
    """What operators have set on any of a device's deployables."""

    labels: list[str]
    pins: list[str]


def require_valid(traits: Sequence[str], field: str) -> None:
    """Raise Invalid, naming the item of the request's `field`, unless each can be a label."""
    for number, trait in enumerate(traits):
        where = f"{field}[{number}]"
        if nova_choices.is_mark(trait):
            raise Invalid(f"{where}: accel sets the traits {nova_choices.MARK_PREFIX}* itself.")
        if not attributes.is_trait(trait):
            words = re.findall("[A-Z0-9]+", trait.upper().removeprefix("CUSTOM"))
            meant = "_".join(["CUSTOM", *words])
            raise Invalid(
                f"{where}: {trait!r} is neither a standard trait, nor CUSTOM_ followed by A-Z, "
                f"0-9 and _{did_you_mean(meant if attributes.is_trait(meant) else None)}"
            )


def change_labels(
    tx: Transaction, uuid: str, add: Sequence[str], remove: Sequence[str]
) -> LabelsAndPins:
    """Add and remove a device's labels. Raise Conflict for a trait that it would have anyway."""
    require_valid(add, "add")
    require_valid(remove, "remove")
    if both := set(add) & set(remove):
        raise Invalid(f"remove: {min(both)} is also to be added.")
    parts = _lock_deployables(tx, uuid)
    for trait in sorted(set(remove) - set(_summarize(parts).labels)):
        if any(trait in offer.traits for part in parts for offer in part.spec.offers):
            raise Conflict(f"remove: {trait} is no label; the device's driver reports it.")
        if any(trait in part.overrides.outside for part in parts):
            raise Conflict(f"remove: {trait} is no label; remove it in Placement, where it is set.")
    for part in parts:
        attributes.edit(tx, part, "trait", add, remove)
    return _summarize(parts)


def set_pins(tx: Transaction, uuid: str, types: Sequence[str]) -> LabelsAndPins:
    """Limit a device to these types, in place of its earlier pins. With none, it may serve any.

    A deployable that has none of the types is not pinned. Units that are held stay.
    """
    parts = _lock_deployables(tx, uuid)
    names = [_pin_names(part) for part in parts]
    for number, typed in enumerate(types):
        if not any(typed.lower() in each for each in names):
            offers = (offer for part in parts for offer in part.spec.offers)
            known = (offer_names.short_label(o, parts[0].row.product_name) for o in offers)
            raise Invalid(
                f"types[{number}]: the device has no type {typed!r} on offer; "
                f"it has {', '.join(dict.fromkeys(known)) or 'none'}."
            )
    for part, each in zip(parts, names, strict=True):
        pins = {pin for typed in types for pin in each.get(typed.lower(), ())}
        attributes.edit(tx, part, "mode", pins, set(part.overrides.modes) - pins)
    return _summarize(parts)


def _pin_names(part: StoredDeployable) -> dict[str, Collection[str]]:
    """Return the offers or the mode that each name stands for, by the name in lower case.

    An offer goes by its id, and by the names that tables show for it.
    """
    offers = part.spec.offers
    shown: dict[str, set[str]] = {}
    for offer in offers:
        for name in offer_names.label(offer), offer_names.short_label(offer, part.row.product_name):
            shown.setdefault(name.lower(), set()).add(offer.name)
    ids = {name.lower(): [name] for offer in offers for name in (offer.mode, offer.name) if name}
    return {**shown, **ids}


def _lock_deployables(tx: Transaction, uuid: str) -> list[StoredDeployable]:
    device = devices.lock_device(tx, uuid)
    if not (parts := deployable_store.load(tx, deployables.c.device_id == device.id)):
        raise Conflict(f"Device {device.address} offers nothing yet, so it cannot keep this.")
    return parts


def _summarize(parts: Sequence[StoredDeployable]) -> LabelsAndPins:
    return LabelsAndPins(
        sorted({trait for part in parts for trait in part.overrides.traits}),
        sorted({mode for part in parts for mode in part.overrides.modes}),
    )
