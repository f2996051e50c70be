"""Prepares, verifies and releases each kind of unit on an NVIDIA card."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.nvml import CONTROL_NODES, GpuStatus, MigInstance
from accel.drivers.host_access import device_nodes, mdevctl
from accel.drivers.nvidia import clients, mig_mode, offers
from accel.drivers.nvidia.card import DRIVER, NvidiaCard, busy_as_in_use
from accel.drivers.nvidia.passthrough import PassthroughUnit
from accel.model.handles import DEVICE_NODE, GPU_INSTANCE, Handle
from accel.model.hardware import Unit


class ContainerUnit:
    """A whole card that stays on NVIDIA's driver. Its handle names the card's device nodes."""

    def __init__(self, card: NvidiaCard, unit: Unit, monitors: Collection[str]) -> None:
        self._card = card
        self._unit = unit
        self._monitors = monitors

    def prepare(self) -> Handle:
        """Turn MIG mode off, create the card's device nodes, and return their handle."""
        card = self._card
        _probe_if_driverless(card)
        if self._unit.handle is None:  # In a restore, the processes on it are its owner's.
            card.require_idle("be given to a container")
            nodes = self._own_nodes(card.nvml().status())
            _require_no_users(card, nodes, self._monitors, card.address)
        mig_mode.set_mode(card, on=False)
        status = card.nvml().status()
        card.nvml().make_nodes([self._own_nodes(status)[0], *CONTROL_NODES])
        return self._handle(status)

    def verify(self) -> bool:
        """Return whether the card is on NVIDIA's driver, out of MIG mode, with the same nodes."""
        if self._card.pf.driver() != DRIVER:
            return False
        status = self._card.nvml().status()
        return not status.mig and self._unit.handle == self._handle(status)

    def release(self) -> None:
        self.require_unused()  # Nothing is removed.

    def require_unused(self) -> None:
        """Raise InUse while a process or a container has the card."""
        card = self._card
        if self._unit.handle is None or card.pf.driver() != DRIVER:
            return
        _require_no_users(card, self._own_nodes(card.nvml().status()), self._monitors, card.address)
        # Ask NVML again: the scan misses a process that starts while it runs.
        if card.nvml().status().processes:
            raise InUse(f"a process is still running on {card.address}")

    def _own_nodes(self, status: GpuStatus) -> list[str]:
        """Return the nodes that are this card's alone, beginning with /dev/nvidiaN."""
        return [f"/dev/nvidia{status.minor}", *self._card.drm_nodes()]

    def _handle(self, status: GpuStatus) -> Handle:
        return _node_handle([*self._own_nodes(status), *CONTROL_NODES], status.uuid)


class MigUnit:
    """A MIG instance. It cannot carry our UUID, so it is known by its profile and first slice."""

    def __init__(self, card: NvidiaCard, unit: Unit, monitors: Collection[str] = ()) -> None:
        self._card = card
        self._unit = unit
        self._monitors = monitors
        self._start = offers.first_slice(unit.place) or 0
        self._name = offers.mig_name_of(unit.place) or ""
        self._title = f"{self._name} of {card.address}"

    def prepare(self) -> Handle:
        """Turn MIG mode on, create the instance and its device nodes, and return their handle."""
        _probe_if_driverless(self._card)
        mig_mode.set_mode(self._card, on=True)
        instance = self.make()
        self._card.nvml().make_nodes(instance.nodes)
        return self._handle(instance)

    def verify(self) -> bool:
        """Return whether the instance exists, with the UUID and the nodes in its handle."""
        found, handle = self.find(), self._unit.handle
        if not (found and found.uuid):
            return False
        return handle is None or handle.info == self._handle(found).info

    def require_unused(self) -> None:
        """Raise InUse while a process or a container has the instance's own nodes."""
        handle = self._unit.handle
        if handle and handle.type == DEVICE_NODE:
            # The next instance in this place gets the same nodes, even if this one is gone.
            nodes = handle.info["path"], *handle.info["other_paths"].split(",")
            own = [node for node in nodes if node.startswith("/dev/nvidia-caps/")]
            _require_no_users(self._card, own, self._monitors, self._title)

    def release(self) -> None:
        """Destroy the instance, or raise InUse while a process or a container has it."""
        self.require_unused()
        if found := self.find():
            with busy_as_in_use(f"{self._title} is still in use"):
                self._card.nvml().destroy(found.id)
            if self.find():
                raise DriverError(f"MIG instance {found.id} is still there after its removal")

    def make(self) -> MigInstance:
        """Create the instance unless it exists, and return it as read back."""
        card = self._card
        profile = next(
            (p for p in card.layout().profiles if offers.mig_name(p) == self._name), None
        )
        if profile is None:
            raise DriverError(f"{card.address} has no profile {self._name}")
        card.nvml().create(profile.id, self._start)
        found = self.find()
        if found is None or not found.uuid:
            raise DriverError(
                f"{card.address} accepted the request for {self._name} but made nothing"
            )
        return found

    def find(self) -> MigInstance | None:
        """Return the instance of the unit's profile at the unit's first slice, or None."""
        if self._card.pf.driver() != DRIVER:  # An unbind destroys all instances.
            return None
        layout = self._card.nvml().layout()
        ids = {each.id for each in layout.profiles if offers.mig_name(each) == self._name}
        here = (each for each in layout.instances if each.start == self._start)
        return next((each for each in here if each.profile in ids), None)

    def _handle(self, instance: MigInstance) -> Handle:
        graphics = self._card.drm_nodes() if "+gfx" in self._name else []
        handle = _node_handle([*instance.nodes, *graphics], instance.uuid)
        return replace(handle, details={GPU_INSTANCE: str(instance.id)})


class VgpuUnit:
    """A vGPU, time-sliced or backed by a MIG instance."""

    def __init__(self, card: NvidiaCard, unit: Unit) -> None:
        self._card = card
        self._kind, self._uuid = unit.place.offer, unit.uuid
        self._vf = offers.vf_number(unit.place.position)
        self._backing = MigUnit(card, unit) if unit.place.mode == offers.MIG else None

    def prepare(self) -> Handle:
        """Set the MIG mode, enable the VFs, create any backing instance, and then the vGPU.

        The order matters: each step would undo the later ones.
        """
        card = self._card
        _probe_if_driverless(card)
        mig_mode.set_mode(card, on=self._backing is not None)
        if self._vf is not None:
            card.enable_vfs()
        parent = card.wait_for_vgpu_parent(self._vf)
        instance = self._backing.make() if self._backing else None
        handle = parent.create(self._kind, self._uuid)
        # NVIDIA's driver picks among the idle instances of the profile, whoever made them.
        if instance and (chosen := parent.instance(self._uuid)) not in (None, instance.id):
            parent.remove(self._kind, self._uuid)
            raise DriverError(
                f"{card.address} put the vGPU on MIG instance {chosen}, which was not made for it"
            )
        return handle

    def verify(self) -> bool:
        """Return whether the vGPU exists with its type, and so does any backing instance."""
        parent = self._card.vgpu_parent(self._vf)
        if parent is None or parent.live().get(parent.name(self._uuid)) != self._kind:
            return False
        return self._backing is None or self._backing.find() is not None

    def require_unused(self) -> None:
        """Raise InUse while a guest has the vGPU open."""
        if parent := self._card.vgpu_parent(self._vf):
            parent.require_unused(self._kind, self._uuid)

    def release(self) -> None:
        """Remove the vGPU, its mdevctl definition and any backing instance."""
        if parent := self._card.vgpu_parent(self._vf):
            parent.remove(self._kind, self._uuid)
        # Even with no parent, as after a reboot, which disables the VFs.
        mdevctl.undefine(self._card.host, self._uuid)
        if self._backing:
            self._backing.release()


UnitHandler = PassthroughUnit | ContainerUnit | MigUnit | VgpuUnit


def handler_for(card: NvidiaCard, unit: Unit, monitors: Collection[str]) -> UnitHandler:
    """Return the object that prepares, verifies and releases this kind of unit.

    `monitors` names the programs that may keep a card open from one container to the next.
    """
    if unit.place.offer == offers.WHOLE:
        return PassthroughUnit(card, unit)
    if unit.place.offer == offers.CONTAINER:
        return ContainerUnit(card, unit, monitors)
    return VgpuUnit(card, unit) if offers.is_vgpu(unit.place) else MigUnit(card, unit, monitors)


def _probe_if_driverless(card: NvidiaCard) -> None:
    """Let the kernel bind a driverless card: the probe after a passthrough can fail silently."""
    if card.pf.exists() and card.pf.driver() is None:
        card.pf.probe()


def _require_no_users(
    card: NvidiaCard, nodes: Sequence[str], monitors: Collection[str], what: str
) -> None:
    """Raise InUse if a process other than accel or one of the `monitors` has the nodes."""
    device_nodes.require_unused(
        card.host, nodes, what, lambda holder: clients.is_user(holder, monitors)
    )


def _node_handle(nodes: Sequence[str], uuid: str) -> Handle:
    """Return a DEVICE_NODE handle whose path is the first of `nodes`."""
    path, *others = nodes
    return Handle(DEVICE_NODE, {"path": path, "other_paths": ",".join(others), "uuid": uuid})
