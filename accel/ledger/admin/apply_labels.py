"""The `labels` of an apply: which devices each entry selects, and what has to change on them."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from accel import spelling
from accel.db.json_columns import parsed
from accel.db.tables import deployables, devices, hosts
from accel.errors import Conflict, Invalid
from accel.ledger import deployable_store
from accel.ledger.deployable_store import Overrides
from accel.ledger.inventory import attributes, labels
from accel.ledger.transaction import Transaction
from accel.model.profile_values import BadValue, did_you_mean, parse_models
from accel.model.scheduling.matching import model_choice

MAX_CHANGED_DEVICES = 2000
"""Binds on their hosts wait until the transaction ends."""
MAX_COMPARISONS = 2_000_000
"""Of an entry's pattern with a host, or of an entry with a device."""
WILDCARD = re.compile(r"[*?\[]")

FLEET = (
    sa.select(
        *devices.c["id", "address", "model", "product_name"],
        hosts.c.name.label("hostname"),
        parsed(deployables.c.added, Overrides),
    )
    .select_from(deployable_store.WITH_DEVICE_AND_HOST)
    .order_by(devices.c.id)
)


@dataclass(frozen=True)
class LabelEntry:
    """Traits for the devices that match each of the other fields that is not empty."""

    traits: Sequence[str]
    hosts: Sequence[str] = ()
    """Names, or patterns as in the shell."""
    addresses: Sequence[str] = ()
    models: Sequence[str] = ()


@dataclass(frozen=True)
class LabelChange:
    hostname: str
    address: str
    added: list[str]
    removed: list[str]


@dataclass
class _Device:
    id: int
    address: str
    model: str
    labels: list[tuple[str, ...]] = field(default_factory=list)
    """Those of each of its deployables."""
    wanted: set[str] = field(default_factory=set)

    def unlisted(self) -> set[str]:
        return set().union(*self.labels) - self.wanted


def apply(
    tx: Transaction, entries: Sequence[LabelEntry], *, prune: bool
) -> tuple[list[LabelChange], int]:
    """Add the labels that are missing, and with `prune` remove all others.

    Return the changes, and how many labels stay that no entry asks for.
    """
    fleet = _Fleet(tx)
    for number, entry in enumerate(entries):
        labels.require_valid(entry.traits, f"labels[{number}].traits")
        for device in fleet.select(entry, f"labels[{number}]"):
            device.wanted.update(entry.traits)
            if len(device.wanted) > attributes.MAX_ATTRIBUTES:
                limit = attributes.MAX_ATTRIBUTES
                raise Invalid(f"labels[{number}].traits: a device may have {limit} labels.")
    changed = [
        device.id
        for device in fleet.devices.values()
        if (prune and device.unlisted()) or any(device.wanted.difference(e) for e in device.labels)
    ]
    if len(changed) > MAX_CHANGED_DEVICES:
        raise Invalid(
            f"labels: this would change {len(changed)} devices, and one apply may change "
            f"{MAX_CHANGED_DEVICES}; change the file in steps, some hosts at a time."
        )
    unlisted = 0 if prune else sum(len(device.unlisted()) for device in fleet.devices.values())
    return _write(tx, {each: fleet.devices[each].wanted for each in changed}, prune), unlisted


def _write(tx: Transaction, wanted: Mapping[int, set[str]], prune: bool) -> list[LabelChange]:
    """Lock the devices with these ids, change their labels, and return what has changed."""
    added: dict[tuple[str, str], set[str]] = defaultdict(set)
    removed: dict[tuple[str, str], set[str]] = defaultdict(set)
    for part in deployable_store.lock(tx, deployables.c.device_id.in_(wanted)) if wanted else ():
        traits, present = wanted[part.row.device_id], set(part.overrides.traits)
        add, remove = traits - present, present - traits if prune else set()
        try:
            attributes.edit(tx, part, "trait", add, remove)
        except Conflict as error:
            raise Conflict(f"labels: {error}") from None
        added[part.row.hostname, part.row.address] |= add
        removed[part.row.hostname, part.row.address] |= remove
    return [
        LabelChange(*device, sorted(added[device]), sorted(removed[device]))
        for device in sorted(added)
        if added[device] or removed[device]
    ]


class _Fleet:
    """Every device with its labels, read in one statement and without a lock."""

    def __init__(self, tx: Transaction) -> None:
        self.devices: dict[int, _Device] = {}
        self._by_host: dict[str, list[_Device]] = defaultdict(list)
        self._comparisons = 0
        for row in tx.execute(FLEET):
            if row.id not in self.devices:
                new = _Device(row.id, row.address.lower(), row.product_name or row.model)
                self.devices[row.id] = new
                self._by_host[row.hostname].append(new)
            self.devices[row.id].labels.append(row.added.traits)

    def select(self, entry: LabelEntry, path: str) -> list[_Device]:
        """Return an entry's devices. Raise Invalid for a part of it that matches none.

        That is usually a typing mistake, and pruning would remove the labels that it stood for.
        """
        if not (entry.hosts or entry.addresses or entry.models):
            raise Invalid(f'{path}: give a host, an address or a model; the host "*" means all.')
        names: set[str] = set()
        for number, pattern in enumerate(entry.hosts or ["*"]):
            names.update(self._hosts(pattern, f"{path}.hosts[{number}]"))
        found = [device for name in names for device in self._by_host[name]]
        self._count(len(found), path)
        if entry.addresses:
            found = _at_addresses(found, entry.addresses, f"{path}.addresses")
        return _of_models(found, entry.models, f"{path}.models") if entry.models else found

    def _hosts(self, pattern: str, path: str) -> list[str]:
        if pattern in self._by_host:
            return [pattern]
        if WILDCARD.search(pattern):
            self._count(len(self._by_host), path)
            if names := fnmatch.filter(self._by_host, pattern):
                return names
        near = spelling.nearest_same_model(pattern, self._by_host)
        raise Invalid(f"{path}: no host with a device matches {pattern!r}{did_you_mean(near)}")

    def _count(self, comparisons: int, path: str) -> None:
        self._comparisons += comparisons
        if self._comparisons > MAX_COMPARISONS:
            raise Invalid(
                f"{path}: the entries up to here cover more than {MAX_COMPARISONS} hosts and "
                "devices, the limit; merge those that cover the same."
            )


def _at_addresses(found: Sequence[_Device], addresses: Iterable[str], path: str) -> list[_Device]:
    """Return the devices at these addresses. As with lspci, the domain 0000 is optional."""
    present, wanted = {device.address for device in found}, set()
    for number, address in enumerate(addresses):
        if not (same := present & {address.lower(), f"0000:{address.lower()}"}):
            raise Invalid(f"{path}[{number}]: none of the hosts has a device at {address!r}.")
        wanted |= same
    return [device for device in found if device.address in wanted]


def _of_models(found: Sequence[_Device], models: Sequence[str], path: str) -> list[_Device]:
    """Return the devices of these models, which match as those of `accel:model` do."""
    present, wanted = {device.model for device in found}, set()
    for number, model in enumerate(models):
        try:
            names = parse_models(model)
        except BadValue as error:
            raise Invalid(f"{path}[{number}]: {error}") from None
        if not (same := {each for each in present if model_choice(names, each) is not None}):
            raise Invalid(
                f"{path}[{number}]: none of the devices is of the model {model!r}; "
                f"they are {', '.join(sorted(present))}."
            )
        wanted |= same
    return [device for device in found if device.model in wanted]
