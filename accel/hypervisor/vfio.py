"""What the plugins share for devices that are passed through with VFIO."""

from accel.client import Van
from accel.hypervisor.base import HypervisorError
from accel.model.handles import MDEV, PCI, PciAddress

VFIO_PCI = "vfio-pci"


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
