"""accel with one safeguard taken out, to show that the simulation would notice."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from accel.agent.reconcile import accept
from accel.agent.reconcile.drive_tracker import DriveTracker
from accel.agent.reconcile.reconciler import Reconciler, with_digest
from accel.agent.reporter import Reporter
from accel.drivers.host_access import identity, mdevs, pci
from accel.drivers.intel_fpga.card import DflCard
from accel.drivers.passthrough.nvme import ErasingDriver
from accel.ledger import clock_jumps
from accel.ledger.transaction import Transaction
from accel.model.devices import fpga_wiping
from accel.model.devices.drives import StorageRecord
from accel.model.handles import mdev_handle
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
}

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
}


@contextmanager
def without(safeguard):
    with ExitStack() as stack:
        for change in SAFEGUARDS[safeguard]:
            stack.enter_context(patch.object(*change))
        yield
