"""Read-only proxies of the ports through which drivers reach the host, such as sysfs and NVML.

Everything here follows from the ports' type hints, so a new method is captured with no change.
"""

import copy
import errno
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from accel import codec, jsonfile
from accel.drivers.contract.full_host import FullHost

CHANGING = {"nvml.lock_for_unbind"}
"""Methods that change the machine although they return a value. All that return None do."""
READING_COMMANDS = {
    "nvme": ("version", "id", "id-ctrl", "list-ns", "log", "sanitize-log"),
    "fmpm": ("-l",),
}
"""The first arguments with which `run` changes nothing, by tool."""
DERIVED = {"glob", "read_optional"}
"""They only call other methods of the port, and those calls are recorded."""


@dataclass(frozen=True)
class PortMethod:
    """A method of a port, with its return type."""

    name: str
    """Such as `read`, or `nvml.status` for a method of the port that `nvml` returns."""
    function: Callable[..., Any]
    returns: Any

    @property
    def attribute(self) -> str:
        """Its name on its own port, such as `status` for `nvml.status`."""
        return self.function.__name__

    @property
    def port(self) -> type | None:
        """The port that it returns, if it returns one."""
        kinds = (self.returns, *get_args(self.returns))
        return next((kind for kind in kinds if inspect.isabstract(kind)), None)

    @property
    def changes(self) -> bool:
        """Whether calling it changes the machine."""
        return self.returns is type(None) or self.name in CHANGING

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(bool if self.port else self.returns)

    def load(self, data: Any) -> Any:
        """Return a recorded result as the method's own type; for a port, whether there was one."""
        try:
            return self._adapter.validate_python(data)
        except ValidationError as error:
            # pydantic ignores a dataclass's unknown fields, but not those of a named tuple.
            known = copy.deepcopy(data)
            for each in error.errors():
                if each["type"] in jsonfile.UNKNOWN_KEY:
                    *parents, name = each["loc"]
                    del functools.reduce(operator.getitem, parents, known)[name]
            return self._adapter.validate_python(known)


@dataclass(frozen=True)
class PortCall:
    """One call of a port's method."""

    method: PortMethod
    arguments: list[Any]
    """As JSON data, after those of the call that returned the port."""
    invoke: Callable[[Any], Any]
    """Makes the call on another object of the port."""
    default: Callable[[], Any] | None
    """Runs the port's own body of the method, unless it is abstract."""


@functools.cache
def list_methods(port: type = FullHost, prefix: str = "") -> dict[str, PortMethod]:
    """Return the port's methods by name, and those of the ports that it returns."""
    found = {}
    for name, function in inspect.getmembers(port, inspect.isfunction):
        if not name.startswith("_") and prefix + name not in DERIVED:
            method = PortMethod(prefix + name, function, get_type_hints(function)["return"])
            found[method.name] = method
            if method.port:
                found |= list_methods(method.port, f"{method.name}.")
    return found


def read_only_proxy(answer: Callable[[PortCall], Any], parent: PortCall | None = None) -> Any:
    """Return a stand-in for the host port that passes reads to `answer`, and refuses changes.

    With `parent`, it stands in for the port that this call returns.
    """
    port = (parent and parent.method.port) or FullHost
    prefix = f"{parent.method.name}." if parent else ""
    earlier = parent.arguments if parent else []

    def implement(method: PortMethod) -> Callable[..., Any]:
        signature = inspect.signature(method.function)

        def call(self: object, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(self, *args, **kwargs).arguments
            own = [to_data(v) for name, v in given.items() if name not in ("self", "timeout")]
            if method.changes or (method.name == "run" and not _is_read_only_command(*own)):
                raise PermissionError(errno.EPERM, f"a capture does not allow {method.name}")
            body = functools.partial(method.function, self, *args, **kwargs)
            return answer(
                PortCall(
                    method,
                    [*earlier, *own],
                    lambda target: getattr(target, method.attribute)(*args, **kwargs),
                    None if method.attribute in port.__abstractmethods__ else body,  # type: ignore[attr-defined]
                )
            )

        return call

    own = (each for each in list_methods().values() if each.name == prefix + each.attribute)
    return type(port.__name__, (port,), {each.attribute: implement(each) for each in own})()


def _is_read_only_command(tool: str, arguments: list[str]) -> bool:
    return bool(arguments) and arguments[0] in READING_COMMANDS.get(tool, ())


def to_data(value: Any) -> Any:
    """Return a value as JSON data. Records keep their fields' names, so fields can be added."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_data(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return [to_data(each) for each in value]
    return value if isinstance(value, str) else codec.dump(value)
