"""What the plugins share for devices that are passed through with VFIO."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from accel.client import Van
from accel.hypervisor import bars, irq_steering
from accel.hypervisor.base import Hypervisor, HypervisorError
from accel.model.handles import COMPANIONS, MDEV, PCI, PciAddress

VFIO_PCI = "vfio-pci"


class VfioHypervisor(Hypervisor):
    """The base of the plugins whose guests are QEMU machines."""

    options: ClassVar[Mapping[str, Collection[str] | range]] = {
        "display": ("off", "on"),
        "irqs": ("off", "node", "cpuset"),
        "reserve_gb": range(4097),
        "switches": ("on", "off"),
        "timeout": range(1, 3601),
    }

    def companions(self, van: Van) -> Sequence[Van]:
        return companions(van)

    def after_attach(self, guest: str, vans: Sequence[Van]) -> None:
        self._check_guest(guest, [van for van in vans if van.type in (PCI, MDEV)])
        # An mdev's interrupts come from its parent's driver, and not from an IRQ of its own.
        functions = [(source(van), van) for van in vans if van.type == PCI]
        mode = self.settings.get("irqs")
        # The rules here are about this host's functions, whose addresses another host has too.
        if functions and self._is_local():
            for address, van in functions:
                irq_steering.drop_stale(address, van)
                if mode == "off":
                    irq_steering.stop(van)
        if functions and mode not in (None, "off"):
            if not self._is_local():
                raise HypervisorError(
                    f"Interrupts can be steered only on the guest's host, {self.hostname()}; "
                    "attach there, or set irqs=off."
                )
            cpus = self._cpu_set(guest) if mode == "cpuset" else None
            irq_steering.steer(functions, vans, cpus)

    def after_detach(self, van: Van) -> None:
        irq_steering.stop(van)

    @abstractmethod
    def _check_guest(self, guest: str, vans: Sequence[Van]) -> None:
        """See to it that the guest can map the VANs' BARs, or raise HypervisorError."""

    @abstractmethod
    def _cpu_set(self, guest: str) -> Collection[int]:
        """Return the host CPUs that the guest runs on."""

    def _is_local(self) -> bool:
        """Return whether this process runs on the guests' host, and so sees its sysfs."""
        return True

    def _bars(self, source: str) -> list[bars.Bar]:
        """Return a host device's BARs, if they can be known before it is plugged."""
        return bars.read(source) if self._is_local() else []

    def _may_need_window(self, source: str) -> bool:
        """Return whether the device's BARs are unknown, or too large for an empty port."""
        known = self._bars(source)
        return not known or bars.are_large(known)

    @property
    def _timeout(self) -> int:
        return int(self.settings.get("timeout", 60))

    @property
    def _reserve_gb(self) -> int | None:
        return int(self.settings["reserve_gb"]) if "reserve_gb" in self.settings else None

    @property
    def _uses_switches(self) -> bool:
        return self.settings.get("switches") != "off"


def companions(van: Van) -> list[Van]:
    """Return the other PCI functions that the VAN's handle lists, each in the form of a VAN.

    Their `uuid` is no UUID, so that an audit does not take them for VANs.
    """
    found = []
    for text in filter(None, van.details.get(COMPANIONS, "").split(",")):
        address = PciAddress.parse(text)
        if address is None:
            raise HypervisorError(
                f"VAN {van.uuid} lists {text!r}, not a PCI address; release it and bind again."
            )
        found.append(
            replace(
                van,
                uuid=f"{van.uuid}-{''.join(address)}",
                info=address._asdict(),
                details={key: value for key, value in van.details.items() if key != COMPANIONS},
                slot=None,
                numa_node=None,
                pci_path=(),
                guest_addresses={},
            )
        )
    return found


def with_companions(vans: Sequence[Van]) -> list[Van]:
    """Return the VANs, and then all their companions."""
    return [*vans, *(each for van in vans for each in companions(van))]


def source(van: Van) -> str:
    """Return the host's name for the VAN's device: an mdev's UUID, or a PCI address."""
    if van.type == MDEV:
        return van.uuid
    if van.type != PCI:
        raise HypervisorError(
            f"VAN {van.uuid} is of type {van.type}, and a QEMU guest takes only {PCI} and {MDEV}; "
            "bind another profile, or use the hypervisor plugin for that type."
        )
    try:
        return str(PciAddress.of(van.info))
    except (KeyError, ValueError):
        raise HypervisorError(
            f"VAN {van.uuid} has no PCI address in {dict(van.info)}; release it and bind again."
        ) from None


def model(van: Van) -> str:
    """Return the VFIO device API of the VAN's device, such as vfio-pci or vfio-ap."""
    return van.details.get("model", VFIO_PCI) if van.type == MDEV else VFIO_PCI


def require_pci(van: Van) -> None:
    """Raise HypervisorError unless a guest sees the VAN as a PCI device."""
    if model(van) != VFIO_PCI:
        raise HypervisorError(
            f"VAN {van.uuid} is a {model(van)!r} device, which has no PCI address in a guest; "
            "render it for libvirt, and add that to the domain."
        )


def unplug_timeout_error(guest: str, van: Van, seconds: int) -> HypervisorError:
    return HypervisorError(
        f"Guest {guest!r} has not closed VAN {van.uuid} after {seconds} s, though it still may. "
        "Stop what uses the device in the guest, or stop the guest, and detach again; "
        "the setting `timeout` allows longer."
    )


def guest_paused_error(guest: str, van: Van) -> HypervisorError:
    return HypervisorError(
        f"Guest {guest!r} is paused, so it cannot close VAN {van.uuid}; "
        "resume or stop it, and detach again."
    )
