"""The contract of a hypervisor plugin, and the function that loads one."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import stevedore

from accel.client import Van

NAMESPACE = "accel.hypervisors"


class HypervisorError(Exception):
    """A hypervisor operation failed. The message names the cause and the remedy."""


class UnknownGuest(HypervisorError):
    """The hypervisor answered, and has no such guest."""


@dataclass(frozen=True)
class GuestDevice:
    """A host device that a guest has been given, by accel or by anyone else."""

    source: str
    """The host's name for the device, as `Hypervisor.source` gives it for a VAN."""
    _: KW_ONLY
    address: str | None = None
    """Where the guest finds it."""
    van_uuid: str | None = None
    """Set if the plugin attached or rendered the device, and marked it with its VAN."""


@dataclass(frozen=True)
class Guest:
    """A virtual machine or a container, as its hypervisor shows it."""

    name: str
    """The name by which `Hypervisor.guest` finds it."""
    _: KW_ONLY
    instance_uuid: str | None
    running: bool
    devices: Sequence[GuestDevice] = ()
    """The devices that it has now if it is running, and otherwise those it will start with."""


class Hypervisor(ABC):
    """One host's hypervisor: the base class of plugins.

    An address says where a guest finds a device. It is text in the plugin's own format, which accel
    stores. Every method may be repeated, and raises nothing but HypervisorError.
    """

    name: ClassVar[str]
    """Its entry point's name."""
    options: ClassVar[Mapping[str, Collection[str] | range]] = {}
    """The settings that it takes, each with its allowed values. Empty allows any value."""
    handle_types: ClassVar[Collection[str]] = ()
    """The types of handle that it can attach. Only such units are bound for it; empty means any."""
    lists_stopped_guests: ClassVar[bool] = False
    """Whether `guests` includes stopped ones. If so, an audit takes a missing guest as deleted."""

    def __init__(
        self, connection: str | None = None, *, settings: Mapping[str, str | int] | None = None
    ) -> None:
        """Check the settings. A plugin connects on first use, so rendering needs no hypervisor."""
        self.connection = connection
        self.settings = {key: str(value) for key, value in (settings or {}).items()}
        for key, value in self.settings.items():
            if key not in self.options:
                known = ", ".join(self.options) or "none"
                raise HypervisorError(f"{self.name} has no setting {key!r}; it has {known}.")
            values = self.options[key]
            if isinstance(values, range):
                allowed = f"{values[0]} to {values[-1]}"
                values = set(map(str, values))
            else:
                allowed = " or ".join(values)
            if values and value not in values:
                raise HypervisorError(f"{self.name}'s {key} is {allowed}, not {value!r}.")

    @abstractmethod
    def source(self, van: Van) -> str:
        """Return the host's name for the VAN's device. Raise if its type cannot be attached."""

    @abstractmethod
    def render(self, vans: Sequence[Van], addresses: Mapping[str, str]) -> str:
        """Return the VANs as this hypervisor's configuration.

        `addresses` has, by VAN UUID, the addresses that are already decided.
        """

    @abstractmethod
    def guest(self, name: str) -> Guest:
        """Return the named guest. Raise UnknownGuest if there is none."""

    @abstractmethod
    def guests(self) -> list[Guest]:
        """Return all the guests. Raise rather than return only some."""

    @abstractmethod
    def attach(self, guest: str, van: Van, address: str | None, reserved: Collection[str]) -> str:
        """Give the guest the device, read it back, and return its address.

        That is `address` if one is given, and otherwise a free one that is not `reserved`. A device
        that the guest already has stays where it is. A failure changes nothing.
        """

    @abstractmethod
    def detach(self, guest: str, van: Van) -> None:
        """Take the device from the guest, and return only once the guest no longer has it."""

    def check_before_bind(  # noqa: B027 (most plugins have nothing to check)
        self, units: Callable[[], Sequence[Mapping[str, Any]]]
    ) -> None:
        """Raise if the attach is sure to fail, so that no hardware is changed for it.

        `units()` asks the API what the bind would take, and is empty if that cannot be told.
        """

    def companions(self, van: Van) -> Sequence[Van]:
        """Return the other devices that are attached and detached with the VAN, such as NVSwitches.

        Each is passed to the other methods as a VAN with no slot. Its address is not stored.
        """
        return ()

    def choose_addresses(
        self, guest: str, vans: Sequence[Van], addresses: Mapping[str, str]
    ) -> Mapping[str, str]:
        """Return, by VAN UUID, new addresses that depend on the other VANs. It changes nothing.

        `addresses` has those that are already decided. `attach` chooses for a VAN that is left out.
        """
        return {}

    def after_attach(self, guest: str, vans: Sequence[Van]) -> None:  # noqa: B027 (optional)
        """Finish an attach, once the guest has all these VANs. If this raises, it is undone."""

    def after_detach(self, van: Van) -> None:  # noqa: B027 (optional)
        """Undo what `after_attach` did on the host. It is also called if the guest has gone."""

    @contextmanager
    def changing(self, guest: str) -> Iterator[None]:
        """Return a context that surrounds a series of attaches or detaches, and their rollback.

        A plugin may use it to lock the guest, or to put back what it changed along the way.
        """
        yield

    def location(self) -> str:
        """Return which hypervisor this is, if a host can have several, such as by its URI."""
        return ""

    def hostname(self) -> str:
        """Return the name of the host that the guests run on."""
        return socket.gethostname()

    def close(self) -> None:  # noqa: B027 (a plugin that keeps no connection has nothing to do)
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


def load(name: str, connection: str | None = None, /, **settings: str | int) -> Hypervisor:
    """Return the named plugin. `connection` says where its hypervisor is, such as by a URI."""
    manager: stevedore.ExtensionManager[Hypervisor] = stevedore.NamedExtensionManager(
        NAMESPACE,
        [name],
        on_missing_entrypoints_callback=None,
        on_load_failure_callback=_raise_load_failure,
    )
    for extension in manager:
        return extension.plugin(connection, settings=settings)
    known = ", ".join(sorted(set(manager.entry_points_names())))
    raise HypervisorError(f"There is no hypervisor plugin named {name!r}; there is {known}.")


def _raise_load_failure(_manager: object, entry_point: object, error: BaseException) -> None:
    raise HypervisorError(f"A hypervisor plugin cannot be loaded: {entry_point}: {error}")
