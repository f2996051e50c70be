"""Finds settings in the configuration files that are ignored or look wrong."""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from oslo_config import cfg, types
from oslo_log import log

from accel import spelling
from accel.agent import driver_loader
from accel.cmd.service.known_options import KnownOptions, is_cyborg_only
from accel.conf import loading
from accel.conf.ini import Setting
from accel.errors import Invalid

LOG = log.getLogger(__name__)


class ConfigNotice(NamedTuple):
    """A message about a setting. It is a warning if `is_mistake`, and otherwise information."""

    text: str
    is_mistake: bool = True


def log_notices(conf: cfg.ConfigOpts) -> None:
    """Check the configuration files, and log what is found."""
    for notice in check_files(conf):
        LOG.log(logging.WARNING if notice.is_mistake else logging.INFO, "%s", notice.text)


def check_files(conf: cfg.ConfigOpts) -> list[ConfigNotice]:
    """Return a notice for each unknown, overridden or suspicious setting in the files."""
    settings = loading.settings(conf)
    known = KnownOptions(settings)
    found: list[ConfigNotice] = []
    last: dict[tuple[object, ...], Setting] = {}
    unused = []
    for setting in settings:
        key = setting.file, setting.section, setting.name
        if is_cyborg_only(setting):
            unused.append(f"[{setting.section}] {setting.name}")
        elif option := known.find(setting.section, setting.name):
            found += _check_value(setting, option, last.get(key))
        else:
            found.append(ConfigNotice(f"{setting} is ignored: {_why_unknown(setting, known)}"))
        last[key] = setting
    if unused:
        text = f"accel has no use for these options of Cyborg's: {', '.join(unused)}."
        found.append(ConfigNotice(text, is_mistake=False))
    return found


def _check_value(
    setting: Setting, option: cfg.Opt, earlier: Setting | None
) -> Iterator[ConfigNotice]:
    """Yield notices about a known option: set twice, a list without commas, an unknown driver."""
    if earlier and earlier.value != setting.value and not option.multi:
        yield ConfigNotice(f"{earlier} is ignored: line {setting.line} sets it again.")
    if isinstance(option.type, types.List) and re.search(r"[^,]\n[^,]", setting.value):
        yield ConfigNotice(f"{setting} has lines with no comma between them, which make one item.")
    if (setting.section, setting.name) == ("agent", "enabled_drivers"):
        for name in filter(None, option.type(setting.value)):
            try:
                if not name.startswith("$"):
                    driver_loader.resolve_name(name)
            except Invalid as error:
                yield ConfigNotice(f"{setting}: {error}")


def _why_unknown(setting: Setting, known: KnownOptions) -> str:
    """Return why a setting matches no option, with the name or section that may be meant."""
    from keystoneauth1.loading import get_auth_plugin_conf_options

    section, name = setting.section, setting.name
    credentials = [each.dest for each in get_auth_plugin_conf_options("password")]
    if section not in known.sections:
        if section.startswith("vgpu_"):
            return "[gpu_devices] enabled_vgpu_types does not name that type."
        if name.endswith("_device_mappings"):
            return "[nic_devices] enabled_nic_types does not name that section."
        if near := spelling.nearest(section, known.sections):
            return f"there is no such section; is [{near}] meant?"
    elif name in credentials and "auth_type" in known.sections[section]:
        return "the section has no auth_type that reads it."
    homes = [f"[{each}]" for each, names in known.sections.items() if name in names]
    if homes:
        return f"it belongs in {' or '.join(homes)}."
    if section not in known.sections:
        return "there is no such section."
    near = spelling.nearest(name, known.sections[section])
    return f"there is no such option; is {near} meant?" if near else "there is no such option."
