"""The options that any of accel's services reads, whichever service asks.

A process registers only its own options, and libraries register theirs late. So they are looked up
where the sample's generator finds them, and only as far as a file needs: an import costs memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from typing import Any

from oslo_config import cfg

from accel.agent import driver_loader
from accel.conf import ini, options
from accel.errors import Invalid

MESSAGING = ("rabbit", "kafka", "notifications", "metrics", "tracing")
NAMESPACES = {
    "DEFAULT": ("oslo.log", "oslo.messaging", "oslo.service.service", "oslo.config"),
    "accel_privileged": ("oslo.privsep",),
    "database": ("oslo.db",),
    "keystone_authtoken": ("keystonemiddleware.auth_token",),
    "oslo_middleware": ("oslo.middleware.http_proxy_to_wsgi",),
    "oslo_policy": ("oslo.policy",),
    **dict.fromkeys(("glance", "nova", "placement"), ("accel.openstack",)),
    **{f"oslo_messaging_{part}": ("oslo.messaging",) for part in MESSAGING},
}
"""For each section, the entry points of oslo.config.opts that add to it, cheapest first."""
RENAMED = {"privsep": "accel_privileged"}
"""oslo.privsep lists its options under a section that each of its users renames."""

CYBORG_SECTIONS = """
    backend_defaults cache cors cyborg_sys_admin healthcheck keystone oslo_concurrency
    oslo_messaging_amqp oslo_reports oslo_versionedobjects privsep profiler service_catalog
    service_user
"""
CYBORG_OPTIONS = {
    "DEFAULT": """
        bindir fatal_exception_format_errors max_age pybasedir quota_driver quota_fpgas quota_gpus
        reservation_expire run_external_periodic_tasks thread_pool_size until_refresh
    """,
    "agent": "resource_provider_startup_retries",
    "api": "api_paste_config",
    "database": "mysql_engine",
    "glance": "api_insecure",
    "keystone_authtoken": "signing_dir",
    "oslo_middleware": "max_request_body_size",
    "ssl": "ca_file ciphers version",
}


def is_cyborg_only(setting: ini.Setting) -> bool:
    """Return whether the setting is valid in a cyborg.conf, although accel does not use it."""
    names = CYBORG_OPTIONS.get(setting.section, "").split()
    return setting.name in names or setting.section in CYBORG_SECTIONS.split()


class KnownOptions:
    """The options of accel, its drivers and its libraries, loaded only as far as needed."""

    def __init__(self, settings: Sequence[ini.Setting]) -> None:
        self._values = {(each.section, each.name): each.value for each in settings}
        self._loaded: set[str] = set()
        self._deprecated: dict[tuple[str, str], cfg.Opt] = {}
        self.sections: dict[str, dict[str, cfg.Opt]] = {section: {} for section in NAMESPACES}
        """What has been looked up so far. It is complete after `find` has found nothing."""
        self._add(options.list_opts())

    def find(self, section: str, name: str) -> cfg.Opt | None:
        """Return the option with this current or deprecated name, or None if there is none."""
        for more in self._option_sources(section):
            self._add(more)
            current = self.sections.get(section, {}).get(name)
            if found := current or self._deprecated.get((section, name)):
                return found
        return None

    def _option_sources(self, section: str) -> Iterator[Iterable[tuple[Any, Sequence[cfg.Opt]]]]:
        """Yield batches of options that may belong to the section, cheapest import first."""
        yield ()  # What is loaded may be enough.
        yield from self._load_namespaces(NAMESPACES.get(section, ()))
        yield self._credential_options(section)
        yield self._per_type_sections()
        enabled = self._list_value("agent", "enabled_drivers")
        for name in (*enabled, *driver_loader.list_installed()):
            if self._is_first_load(name):
                with suppress(Invalid):  # An agent that needs the driver reports it.
                    yield driver_loader.load_class(name).options.items()
        yield from self._load_namespaces(each for names in NAMESPACES.values() for each in names)

    def _is_first_load(self, source: str) -> bool:
        """Record that the source is loaded, and return whether that is new."""
        new = source not in self._loaded
        self._loaded.add(source)
        return new

    @cached_property
    def _entry_points(self) -> metadata.EntryPoints:
        return metadata.entry_points(group="oslo.config.opts")

    def _load_namespaces(self, names: Iterable[str]) -> Iterator[Any]:
        """Yield the options of each oslo.config.opts entry point that is not loaded yet."""
        return (self._entry_points[name].load()() for name in names if self._is_first_load(name))

    def _credential_options(self, section: str) -> Iterator[tuple[str, Sequence[cfg.Opt]]]:
        """Yield keystoneauth's options, if this is a service's section or its `auth_section`."""
        users = ("glance", "keystone_authtoken", "nova", "placement")
        named = [name for user in users for name in self._list_value(user, "auth_section")]
        if section not in (*users, *named):
            return
        from keystoneauth1 import exceptions, loading

        yield section, loading.get_auth_common_conf_options()
        kinds = self._list_value(section, "auth_type") + self._list_value(section, "auth_plugin")
        for kind in kinds:
            # A service that needs a missing plugin reports it.
            with suppress(exceptions.NoMatchingPlugin, ImportError):
                yield section, loading.get_auth_plugin_conf_options(kind)

    def _per_type_sections(self) -> Iterator[tuple[str, Sequence[cfg.Opt]]]:
        """Yield the sections that `enabled_vgpu_types` and `enabled_nic_types` bring into being."""
        for kind in self._list_value("gpu_devices", "enabled_vgpu_types"):
            from accel.drivers.nvidia.driver import DEVICE_ADDRESSES_OPTION

            yield f"vgpu_{kind}", [DEVICE_ADDRESSES_OPTION]
        for kind in self._list_value("nic_devices", "enabled_nic_types"):
            from accel.drivers.passthrough.nic import TYPE_OPTIONS

            yield kind, TYPE_OPTIONS

    def _list_value(self, section: str, name: str) -> list[str]:
        """Return the comma-separated items that the files give an option, in lower case."""
        items = self._values.get((section, name), "").split(",")
        return [each.strip().lower() for each in items if each.strip()]

    def _add(self, sections: Iterable[tuple[Any, Sequence[cfg.Opt]]]) -> None:
        """Index these options by section, under their current and their deprecated names."""
        for group, opts in sections:
            section = ini.section_name(getattr(group, "name", group) or "DEFAULT")
            section = RENAMED.get(section, section)
            for opt in opts:
                self.sections.setdefault(section, {})[opt.dest.lower()] = opt
                for old in opt.deprecated_opts:
                    name = (old.name or opt.dest).replace("-", "_")
                    self._deprecated[ini.section_name(old.group or section), name] = opt
