"""The connection to libvirt, through the optional libvirt-python."""

import importlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from accel.hypervisor.base import HypervisorError, UnknownGuest


def import_libvirt(module: str = "libvirt") -> Any:
    """Return a module of libvirt-python. Raise HypervisorError if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HypervisorError(
            f"libvirt's Python bindings cannot be loaded ({error}); install accel[libvirt]."
        ) from error


@contextmanager
def translate_errors(what: str, remedy: str = "see libvirtd's log") -> Iterator[None]:
    """Turn libvirt's errors into HypervisorError or UnknownGuest: "could not WHAT; REMEDY"."""
    libvirt = import_libvirt()
    try:
        yield
    except libvirt.libvirtError as error:
        gone = error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN
        kind = UnknownGuest if gone else HypervisorError
        raise kind(f"libvirt could not {what}: {str(error).rstrip('.')}; {remedy}.") from error


class Connection:
    def __init__(self, uri: str | None) -> None:
        self._uri = uri
        self._open: Any = None

    def get(self) -> Any:
        """Return the open connection, connecting first if there is none or it has died."""
        libvirt = import_libvirt()
        remedy = "check the URI, that libvirtd runs, and that this user may reach it"
        with translate_errors(f"connect to {self._uri or 'its default URI'}", remedy):
            if self._open is not None and not self._open.isAlive():
                self.close()
            if self._open is None:
                # Without a handler, libvirt prints each error as well as raising it.
                libvirt.registerErrorHandler(lambda *_: None, None)
                self._open = libvirt.open(self._uri)
        return self._open

    def find_domain(self, name: str) -> Any:
        """Return libvirt's handle for the domain of that name or UUID, or raise UnknownGuest."""
        host, what = self.get(), f"look up {name!r}"
        # ValueError is for text that is no UUID, or that C cannot hold.
        with suppress(UnknownGuest, ValueError), translate_errors(what):
            return host.lookupByName(name)
        with suppress(UnknownGuest, ValueError), translate_errors(what):
            return host.lookupByUUIDString(str(uuid.UUID(name)))
        raise UnknownGuest(
            f"libvirt has no domain {name!r} at {self._uri or 'its default URI'}; "
            "`virsh list --all` shows those that it has."
        )

    def close(self) -> None:
        if self._open is not None:
            with suppress(import_libvirt().libvirtError):
                self._open.close()
            self._open = None
