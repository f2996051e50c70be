"""What `accel-status upgrade check` says of the bindings that an earlier release stored."""

from collections.abc import Iterator

import sqlalchemy as sa

from accel.db import tables
from accel.ledger.allocation import bindings, ownership, vans
from accel.ledger.transaction import Transaction
from accel.model.scheduling.assignments import KUBERNETES
from accel.model.states import WANTED


def list_warnings(tx: Transaction) -> list[str]:
    """Return a warning for each stored binding that today's rules would not allow."""
    return [
        *_warn_of_shared_instances(tx),
        *_warn_of_incomplete_bindings(tx),
        *_warn_of_private_bitstreams(tx),
    ]


def _warn_of_shared_instances(tx: Transaction) -> Iterator[str]:
    for instance in ownership.list_shared_instances(tx):
        owner, *others = (project or "(none)" for project in instance.projects)
        yield (
            f"instance {instance.uuid} of project {owner} also has units of {', '.join(others)}: "
            f"find them with `accel binding list --instance {instance.uuid} --format json`, "
            "and release them"
        )


def _warn_of_incomplete_bindings(tx: Transaction) -> Iterator[str]:
    for binding in bindings.list_incomplete(tx, sa.true()):
        yield (
            f"binding {binding.uuid} has {len(binding.arqs)} of its {binding.units} units, so it "
            "reads BindFailed and cannot be attached: release it, and bind again"
        )


def _warn_of_private_bitstreams(tx: Transaction) -> Iterator[str]:
    scheduler = tables.vans.c.request["scheduler"].as_string()
    for van in vans.find(tx, tables.vans.c.state.in_(WANTED) & (scheduler == KUBERNETES)):
        if van.place.image and not van.place.image.public:
            yield (
                f"VAN {van.uuid} gives Kubernetes the private bitstream {van.place.image.id}: "
                "a claim can no longer name its profile, so name that in a DeviceClass, "
                "and upgrade accel-kube"
            )
