"""Records what discovery reads."""

from collections.abc import Mapping
from functools import partial
from importlib import metadata
from typing import Any

from oslo_config import cfg

from accel.agent.capture import ports, replaying
from accel.agent.capture.file import Capture, RecordedCall, RecordedError, call_key
from accel.conf import loading
from accel.drivers import Driver
from accel.drivers.contract.full_host import FullHost


class Recorder:
    """Records the drivers' calls. Give them its `host` in place of the real one."""

    def __init__(self, real: FullHost, conf: cfg.ConfigOpts) -> None:
        self._conf = conf
        self._calls: dict[str, RecordedCall] = {}
        self.host: FullHost = ports.read_only_proxy(partial(self._call_and_record, real))
        # It decides which questions drivers ask, so a later version may need it.
        self.host.can_probe()

    def capture(self, drivers: Mapping[str, Driver]) -> Capture:
        """Return the calls so far, with the drivers' options that are set and not secret."""
        secret = {
            (section, option.dest)
            for driver in drivers.values()
            for section, options in driver.options.items()
            for option in options
            if option.secret
        }
        options: dict[str, dict[str, Any]] = {}
        built_in = _registered_options(replaying.CapturedOptions({}))
        for section, name in sorted(_registered_options(self._conf) - built_in - secret):
            group = None if section == "DEFAULT" else section
            source = self._conf.get_location(name, group)
            is_set = source and source.location != cfg.Locations.opt_default
            if is_set and not name.endswith(loading.SECRETS):
                value = (self._conf[group] if group else self._conf)[name]
                options.setdefault(section, {})[name] = value
        return Capture(list(drivers), [*self._calls.values()], options, metadata.version("accel"))

    def _call_and_record(self, real: object, request: ports.PortCall) -> Any:
        """Make a call on the real port, and record its result or error.

        A repeated call gets the first answer, so that discovery sees what a replay will.
        """
        method = request.method
        name = call_key(method.name, request.arguments)
        if name in self._calls and not method.port:
            return replaying.replay_call(method, self._calls[name])
        try:
            result = request.invoke(real)
        except Exception as error:
            recorded = _to_recorded_error(error)
            self._calls[name] = RecordedCall(method.name, request.arguments, error=recorded)
            raise
        data = result is not None if method.port else ports.to_data(result)
        self._calls[name] = RecordedCall(method.name, request.arguments, data)
        if method.port and result is not None:
            return ports.read_only_proxy(partial(self._call_and_record, result), request)
        return result


def _registered_options(conf: cfg.ConfigOpts) -> set[tuple[str, str]]:
    """Return the section and name of each registered option."""
    found = set()
    for name in list(conf):
        if isinstance(group := conf[name], cfg.ConfigOpts.GroupAttr):
            found |= {(name, option) for option in group}
        else:
            found.add(("DEFAULT", name))
    return found


def _to_recorded_error(error: Exception) -> RecordedError:
    specific = type(error).__mro__[:-3]  # Without Exception, BaseException and object.
    classes = [each.__name__ for each in specific] or ["Exception"]
    if isinstance(error, OSError) and error.strerror:
        filename = error.filename and str(error.filename)
        return RecordedError(classes, error.strerror, error.errno, filename)
    return RecordedError(classes, str(error))
