"""The client's methods for hosts, devices, deployables and bitstreams."""

import time
from uuid import UUID

from accel.client import retries
from accel.client.transport import Transport, without_none
from accel.client.types import (
    Bitstream,
    Deployable,
    Device,
    Host,
)


class InventoryMethods:
    """A base class of `Client`."""

    _api: Transport

    def hosts(self) -> list[Host]:
        return self._api.list_all(Host, "hosts")

    def host(self, name: str) -> Host:
        return self._api.parse(Host, self._api.send("GET", ["hosts", name]))

    def drain_host(self, name: str, reason: str | None = None) -> None:
        """Keep new binds off a host. It keeps its units."""
        self._api.send("POST", ["hosts", name, "drain"], {"reason": reason})

    def resume_host(self, name: str) -> None:
        self._api.send("POST", ["hosts", name, "resume"])

    def choose_host(self, name: str, boot_id: str | UUID) -> None:
        """Of the machines that use this host name, make the one with this boot id the host."""
        self._api.send("POST", ["hosts", name, "choose"], {"boot_id": boot_id})

    def forget_host(self, name: str) -> None:
        """Remove a silent host on which no instance holds a unit."""
        self._api.send("DELETE", ["hosts", name])

    def devices(self, *, hostname: str | None = None) -> list[Device]:
        """List the cards of the fleet, or of one host."""
        return self._api.list_all(Device, "devices", hostname=hostname)

    def disable_device(self, uuid: str | UUID, reason: str | None = None) -> None:
        """Keep new binds off a device. It keeps its units."""
        self._api.send("POST", ["devices", uuid, "disable"], without_none(reason=reason))

    def enable_device(self, uuid: str | UUID) -> None:
        self._api.send("POST", ["devices", uuid, "enable"])

    def clean_device(self, uuid: str | UUID, *, wait: float = 900) -> Device:
        """Erase an idle drive that is not known to be clean, so that it is offered.

        The result has a `cleaning_fault` if that failed, and is `cleaning` if the wait ran out.
        """
        deadline = time.monotonic() + wait
        reply = self._api.send("POST", ["devices", uuid, "clean"])
        with retries.after_stored_write(f"The order to erase device {uuid}"):
            device = self._api.parse(Device, reply)
            while device.cleaning and time.monotonic() < deadline:
                time.sleep(0.5)
                device = self._api.parse(Device, self._api.send("GET", ["devices", uuid]))
        return device

    def forget_device(self, uuid: str | UUID) -> None:
        """Remove a missing device on which no instance holds a unit."""
        self._api.send("DELETE", ["devices", uuid])

    def traits(self) -> dict[str, list[str]]:
        """Return each resource class that a device has offered, with its traits."""
        return self._api.parse(
            dict[str, list[str]], self._api.send("GET", ["traits"]).get("traits")
        )

    def products(self) -> list[str]:
        """Return the product names that devices have had, which `accel:model` is matched with."""
        return self._api.parse(list[str], self._api.send("GET", ["traits"]).get("products", []))

    def deployables(
        self, *, hostname: str | None = None, name: str | None = None
    ) -> list[Deployable]:
        return self._api.list_all(Deployable, "deployables", hostname=hostname, name=name)

    def bitstreams(self) -> list[Bitstream]:
        """List the bitstreams that the caller may use, and unusable ones with their `fault`."""
        return self._api.list_all(Bitstream, "bitstreams")
