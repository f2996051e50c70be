"""The client of the REST API, with a method for each call."""

from typing import Self

from accel.client import environment
from accel.client.apply import ApplyMethods
from accel.client.bindings import BindingMethods
from accel.client.inventory import InventoryMethods
from accel.client.profiles import ProfileMethods
from accel.client.projects import ProjectMethods
from accel.client.reports import ReportMethods
from accel.client.transport import Transport
from accel.client.vans import VanMethods


class Client(
    ApplyMethods,
    BindingMethods,
    InventoryMethods,
    ProfileMethods,
    ProjectMethods,
    ReportMethods,
    VanMethods,
):
    """A client of one accel service. `url` may end in /v2 or not.

    Methods that return a list follow the pages, and return all of it. A UUID may be given as a
    string or as a `uuid.UUID`; records hold it as a string.
    """

    def __init__(self, url: str, token: str | None = None, *, timeout: float = 30) -> None:
        self._api = Transport(url, token, timeout)
        self.url = self._api.url

    @classmethod
    def from_environment(cls) -> Self:
        """Connect through ACCEL_URL and ACCEL_TOKEN, the OS_* variables, or `accel serve`."""
        url, credentials = environment.locate_service()
        client = cls(url)
        client._api.credentials = credentials
        client._api.session.verify = environment.tls_verify_setting()
        return client

    def close(self) -> None:
        self._api.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()
