"""accel with one safeguard taken out, to show that the simulation would notice."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import sqlalchemy as sa

from accel.agent.reconcile import accept
from accel.agent.reconcile.drive_tracker import DriveTracker
from accel.agent.reconcile.reconciler import Reconciler, with_digest
from accel.agent.reporter import Reporter
from accel.api.nova import server_quotas
from accel.drivers.host_access import identity, mdevs, pci
from accel.drivers.intel_fpga.card import DflCard
from accel.drivers.passthrough.nvme import ErasingDriver
from accel.ledger import clock_jumps, delays
from accel.ledger.allocation import arqs, claims, releases
from accel.ledger.projects import holdings, usage_rows
from accel.ledger.scheduling import host_search
from accel.ledger.sharing import holds, lease_expiry, queue_changes
from accel.ledger.sharing.queue_server import QueueServer
from accel.ledger.transaction import Transaction
from accel.model.devices import fpga_wiping
from accel.model.devices.drives import StorageRecord
from accel.model.handles import mdev_handle
from accel.model.scheduling.state import DeployableState
from accel.model.sharing.holdings import Move
from accel.model.timeline import Timeline
from tests.simulation import cards, hosts
from tests.simulation.world import Focus


def _nothing(*_arguments):
    pass


def _accept_any_generation(deployable, order, *rest, accept=accept.accept_order, **options):
    deployable.generation = min(deployable.generation, order.generation)
    return accept(deployable, order, *rest, **options)


def _create_without_looking(parent, kind, uuid):
    if not parent.holds(kind, uuid):
        parent.host.write(f"{parent.path}/mdev_supported_types/{kind}/create", uuid)
    return mdev_handle(parent.address, kind)


def _erase_whatever_was_ordered(tracker, order, accept=DriveTracker.accept_order):
    if order and order.ticket:
        order = replace(order, ticket=tracker._ticket)
    accept(tracker, order)


def _kept_ignoring(why_kept=lease_expiry._why_kept, **columns):
    """`_why_kept`, as if each unit had these values."""
    return lambda units: why_kept([SimpleNamespace(**each._asdict() | columns) for each in units])


def _take_for_unused(tx, answer, record=lease_expiry.record_answer):
    record(tx, replace(answer, in_use=None))


def _release_without_looking_at_the_lease(tx, uuid, _asked_at):
    held = arqs.lock(tx, releases.BY_BINDING, binding=uuid)
    row = tx.execute(lease_expiry.BY_UUID, {"uuid": uuid}).first()
    if row and not lease_expiry._read_units(tx, [row])[1][uuid]:
        releases.delete_detached(tx, held)


def _hold_back_from_all(on_host, request, usable_states=host_search.usable_states):
    states = usable_states(on_host, request)
    return {name: state.with_hold(request.usable_holds) for name, state in states.items()}


NO_JUMPS = SimpleNamespace(current_timeline=lambda tx: Timeline(tx.now, elapsed=math.inf))

SAFEGUARDS = {
    "reservation": [(fpga_wiping, "why_project_refused", _nothing)],
    "fence": [(accept, "accept_order", _accept_any_generation)],
    "in-use-check": [(pci, "require_closed", _nothing)],
    "read-back": [(mdevs.Parent, "create", _create_without_looking)],
    "cleaning": [
        (pci.Function, "reset", _nothing),
        (DflCard, "reset_port", _nothing),
        (ErasingDriver, "erase", _nothing),
    ],
    "withholding": [
        (StorageRecord, "withheld", lambda _record: []),
        (DriveTracker, "require_clean", _nothing),
    ],
    "erase-ticket": [(DriveTracker, "accept_order", _erase_whatever_was_ordered)],
    "erase-confirmation": [(DriveTracker, "defer_erase", _nothing)],
    "identity": [(identity, "why_different", _nothing)],
    "losses": [(Reconciler, "report_unfinished", lambda _self, last, why: with_digest(last, why))],
    "boot-id": [(Reporter, "is_for_this_boot", lambda _self, _order: True)],
    "elapsed-time": [(clock_jumps, "cutoff", lambda tx, age: tx.now - age)],
    "clock-repair": [(clock_jumps, "_set_times", _nothing)],
    "serialised-claim": [(Transaction, "lock_hosts", _nothing)],
    "quota": [(claims, "_require_within_quotas", _nothing)],
    "quota-move": [(holdings, "of_binding", lambda _tx, _uuid: [])],
    "quota-move-overlap": [(Move, "overlap", lambda _move, _key: 0)],
    "quota-evacuation": [(server_quotas, "find_evacuating", lambda _ctx, _targets: set())],
    "usage-start": [(usage_rows, "start", _nothing)],
    "usage-end": [(usage_rows, "end", _nothing)],
    "lease-attached": [
        (lease_expiry, "_why_kept", _kept_ignoring(attachment=None)),
        (releases, "_require_detached", _nothing),
    ],
    "lease-drive": [(lease_expiry, "_why_kept", _kept_ignoring(storage=None, driver=None))],
    "lease-move": [(lease_expiry, "IN_MOVES", lease_expiry.IN_MOVES.where(sa.false()))],
    "lease-open": [(lease_expiry, "record_answer", _take_for_unused)],
    "lease-answer-age": [(delays, "USE_CHECK_TIMEOUT", timedelta(days=1))],
    "lease-extension": [(lease_expiry, "release_if_free", _release_without_looking_at_the_lease)],
    "lease-clock": [(lease_expiry, "clock_jumps", NO_JUMPS)],
    "lease-expiry": [(lease_expiry, "release_if_free", _nothing)],
    "queue-serving": [(QueueServer, "_serve", _nothing)],
    "queue-wakeup": [(queue_changes, "list_free_offers", lambda _tx, _ids: {})],
    "hold": [(holds, "_store", _nothing)],
    "hold-closing": [(DeployableState, "with_hold", lambda state, _usable=(): state)],
    "hold-grants": [(host_search, "usable_states", _hold_back_from_all)],
}

QUOTAS = Focus([cards.MdevGpu], sharing=("quotas",))
LEASES = Focus([cards.MdevGpu], sharing=("leases",))
QUEUE = Focus([cards.MdevGpu], sharing=("queue", "pods"))

# Where each matters, so that a few seeds are enough.
FOCUS = {
    "reservation": Focus([cards.Ofs]),
    "fence": Focus([cards.MdevGpu], messages=("message repeated",)),
    "in-use-check": Focus([cards.MdevGpu, cards.Ofs], [("release_under_guest",)]),
    "read-back": Focus([cards.MdevGpu], [("arm_fault", hosts.IGNORED)]),
    "cleaning": Focus([cards.Nvme, cards.Passthrough]),
    "withholding": Focus([cards.Nvme]),
    "erase-ticket": Focus([cards.Nvme], [("write_to_drive",)]),
    "erase-confirmation": Focus([cards.Nvme], [("reuse_drive",)]),
    "identity": Focus([cards.Ofs, cards.NvidiaMig], [("rearrange",)]),
    "losses": Focus([cards.MdevGpu], [("boot_with_full_journal",)]),
    "boot-id": Focus([cards.MdevGpu], [("clone",)]),
    "elapsed-time": Focus([cards.MdevGpu], [("set_clock",)]),
    "clock-repair": Focus([cards.MdevGpu], [("set_clock",)]),
    "serialised-claim": Focus([cards.MdevGpu], [("race",)]),
    **{name: QUOTAS for name in SAFEGUARDS if name.startswith("quota")},
    **{name: LEASES for name in SAFEGUARDS if name.startswith(("lease", "usage"))},
    **{name: QUEUE for name in SAFEGUARDS if name.startswith(("queue", "hold"))},
    "lease-drive": LEASES._replace(kinds=[cards.Nvme]),
    "lease-clock": LEASES._replace(faults=[("set_clock",)]),
}


@contextmanager
def without(safeguard):
    with ExitStack() as stack:
        for change in SAFEGUARDS[safeguard]:
            stack.enter_context(patch.object(*change))
        yield
