"""The contract of a hypervisor plugin, and its loading."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import stevedore

from accel.client import ApiError, Client, Van

NAMESPACE = "accel.hypervisors"


class HypervisorError(Exception):
    """The message names the cause."""


class Hypervisor(ABC):
    @abstractmethod
    def render(self, vans: Sequence[Van]) -> str:
        """The VANs, in order, as this hypervisor's configuration."""


def load(name: str) -> Hypervisor:
    manager = stevedore.NamedExtensionManager[Hypervisor](
        NAMESPACE, [name], invoke_on_load=True, on_missing_entrypoints_callback=None
    )
    for extension in manager:
        assert extension.obj is not None
        return extension.obj
    known = ", ".join(sorted(set(manager.entry_points_names())))
    raise HypervisorError(f"There is no hypervisor plugin named {name!r}; there is {known}.")


def ready_vans(client: Client, instance_uuid: str) -> list[Van]:
    """All of the instance's VANs in the guest's order, or an error: never just some of them."""
    vans = [van for van in client.vans(instance_uuid) if van.slot is not None]
    for van in vans:
        if van.state != "Ready":
            why = van.fault or "wait until its binding is Bound"
            raise HypervisorError(f"VAN {van.uuid} is {van.state}: {why}.")
    # A request of Nova's kind fails alone, and then has no VAN. The service role sees none.
    try:
        failed = [arq for arq in client.arqs(instance_uuid) if arq.fault and not arq.binding_uuid]
    except ApiError as error:
        if error.status != 403:
            raise
        failed = []
    if failed:
        raise HypervisorError(f"Accelerator request {failed[0].uuid} failed: {failed[0].fault}.")
    if not vans:
        raise HypervisorError(
            f"Instance {instance_uuid} has no accelerators; bind a profile first."
        )
    return sorted(vans, key=lambda van: van.slot or 0)
