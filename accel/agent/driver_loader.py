"""Finds and loads the installed drivers, through stevedore's entry points."""

from collections.abc import Sequence
from contextlib import suppress

import stevedore
from oslo_config import cfg

from accel import spelling
from accel.conf import loading
from accel.drivers import Driver, Host
from accel.errors import AccelError, Invalid

NAMESPACE = "accel.drivers"
FAKE_DRIVER = "fake_driver"


def list_installed() -> list[str]:
    """Return the installed drivers' names, without importing any of them."""
    manager: stevedore.ExtensionManager[Driver] = stevedore.NamedExtensionManager(NAMESPACE, [])
    return sorted(set(manager.entry_points_names()))


def resolve_name(name: str) -> str:
    """Return the installed name of a driver given in any letter case, or raise Invalid."""
    names = {each.lower(): each for each in list_installed()}
    if name.lower() not in names:
        near = spelling.nearest(name, names, min_similarity=0.6)
        hint = f"is {near} meant?" if near else f"the drivers are {', '.join(names)}"
        raise Invalid(f"there is no driver named {name!r}; {hint}")
    return names[name.lower()]


def load_class(name: str) -> type[Driver]:
    """Import a driver's class. Raise Invalid if that fails, or it is not a Driver."""
    name = resolve_name(name)
    try:
        plugin: object = stevedore.DriverManager(NAMESPACE, name).driver
    except Exception as error:
        raise Invalid(f"driver {name} cannot be loaded: {error}") from error
    if not (isinstance(plugin, type) and issubclass(plugin, Driver)):
        raise Invalid(f"driver {name} is not a subclass of accel.drivers.Driver")
    return plugin


def load(names: Sequence[str], host: Host, conf: cfg.ConfigOpts) -> dict[str, Driver]:
    """Register and check the named drivers' options, and return an instance of each by name."""
    classes = {name: load_class(name) for name in map(resolve_name, filter(None, names))}
    for each in classes.values():
        loading.register(conf, each.options.items())
    loading.check_values(conf)
    return {name: each(host, conf) for name, each in classes.items()}


def list_hardware_drivers() -> list[str]:
    """Return the names of the installed drivers for local, real hardware.

    Vendors' drivers come before the generic ones, which could otherwise take their cards.
    """
    real = [name for name in list_installed() if name not in (FAKE_DRIVER, "nvmf_spdk_driver")]
    return sorted(real, key=lambda name: name in ("mdev_driver", "nvme_driver", "pci_driver"))


def load_enabled(
    host: Host, conf: cfg.ConfigOpts, if_unset: Sequence[str] | None = None
) -> dict[str, Driver]:
    """Load the drivers in `[agent] enabled_drivers`, or `if_unset`. It is an error to have none."""
    names = if_unset if conf.agent.enabled_drivers is None else conf.agent.enabled_drivers
    if names is None:
        raise loading.bad_option(conf, "agent", "enabled_drivers", _suggest_drivers(host, conf))
    if not any(names):
        raise loading.bad_option(conf, "agent", "enabled_drivers", "it names no driver")
    try:
        return load(names, host, conf)
    except (Invalid, cfg.Error) as error:
        raise loading.bad_option(conf, "agent", "enabled_drivers", str(error)) from error


def _suggest_drivers(host: Host, conf: cfg.ConfigOpts) -> str:
    """Return the message for an unset `enabled_drivers`, naming the drivers that see cards here."""
    from accel.agent import discovery  # Every service imports this module, to check its options.

    drivers: dict[str, Driver] = {}
    for name in list_hardware_drivers():
        with suppress(AccelError, cfg.Error):  # One that cannot be loaded is not suggested.
            drivers |= load([name], host, conf)
    finders = {name for name, _ in discovery.discover_devices(drivers)[0]}
    names = ", ".join(name for name in drivers if name in finders)
    found = f"These drivers see cards here: {names}" if names else "No driver sees a card here"
    return (
        f"it is not set. {found}; `accel discover` has the details. Name the drivers to use, "
        f"or {FAKE_DRIVER} for test devices that stand for no hardware"
    )


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Return every installed driver's options by section, for the sample configuration."""
    sections: dict[str, dict[str, cfg.Opt]] = {}
    for name in list_installed():
        for section, options in load_class(name).options.items():
            # Drivers may share options.
            sections.setdefault(section, {}).update({each.dest: each for each in options})
    return [(section, list(options.values())) for section, options in sections.items()]
