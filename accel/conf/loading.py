"""Reads the configuration, and refuses a bad one by file and option."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from oslo_config import cfg
from oslo_log import log

from accel.conf import options
from accel.errors import BadConfiguration

LOG = log.getLogger(__name__)


def new(conf: cfg.ConfigOpts | None = None) -> cfg.ConfigOpts:
    conf = cfg.ConfigOpts() if conf is None else conf
    log.register_options(conf)
    register(conf, options.list_opts())
    return conf


def register(conf: cfg.ConfigOpts, sections: Iterable[tuple[str, Sequence[cfg.Opt]]]) -> None:
    for section, opts in sections:
        conf.register_opts(opts, None if section == "DEFAULT" else section)


def parse(conf: cfg.ConfigOpts, argv: Sequence[str], *, search: bool = True) -> None:
    """With `search`, and no file named in `argv`, /etc/accel/accel.conf is read."""
    nowhere: list[str] | None = None if search else []
    try:
        conf(
            list(argv),
            project="accel",
            version=metadata.version("accel"),
            default_config_files=nowhere,
            default_config_dirs=nowhere,
        )
    except (cfg.Error, OSError) as error:
        hint = "; save it as UTF-8 without a byte-order mark" if "\\ufeff" in str(error) else ""
        raise BadConfiguration(f"{error}{hint}") from error
    except UnicodeError as error:
        raise BadConfiguration(
            f"A configuration file ({' '.join(argv)}) is not UTF-8: {error}"
        ) from error
    check(conf)
    if conf.host_timeout < 2 * conf.heartbeat_interval:
        why = f"it must be at least twice heartbeat_interval, which is {conf.heartbeat_interval}"
        raise bad_option(conf, "DEFAULT", "host_timeout", why)


def read_again(conf: cfg.ConfigOpts) -> cfg.ConfigOpts:
    """The same files as they are now, in a new object: the running service keeps the old one."""
    fresh = new()
    files = [f"--config-file={path}" for path in conf.config_file or ()]
    parse(fresh, files + [f"--config-dir={path}" for path in conf.config_dirs], search=False)
    return fresh


def literal(value: object) -> str:
    """Keep oslo.config from taking a $ in the value for a reference."""
    return str(value).replace("$", "$$")


def check(conf: cfg.ConfigOpts) -> None:
    """Read every option registered so far: oslo.config finds a bad value only on use."""
    for name in list(conf):
        value = _read(conf, "DEFAULT", name)
        if isinstance(value, cfg.ConfigOpts.GroupAttr):
            for option in value:
                _read(conf, name, option)


def _read(conf: cfg.ConfigOpts, section: str, name: str) -> object:
    try:
        return conf[name] if section == "DEFAULT" else conf[section][name]
    except (cfg.Error, ValueError) as error:
        cause = error.__context__ if isinstance(error, cfg.ConfigFileValueError) else None
        raise bad_option(conf, section, name, str(cause or error)) from error


def _as_written(conf: cfg.ConfigOpts) -> Iterator[tuple[str, str, str]]:
    """The file, section and name of each option in the files, last file first."""
    paths = [Path(name).expanduser() for name in conf.config_file or ()]
    paths += [path for folder in conf.config_dirs for path in sorted(Path(folder).glob("*.conf"))]
    for path in reversed(paths):
        sections: dict[str, dict[str, list[str]]] = {}
        cfg.ConfigParser(str(path), sections).parse()
        for section, values in sections.items():
            for name in values:
                yield str(path), section if section == "DEFAULT" else section.lower(), name


def has_section(conf: cfg.ConfigOpts, name: str) -> bool:
    return any(section == name for _, section, _ in _as_written(conf))


def bad_option(conf: cfg.ConfigOpts, section: str, name: str, why: str) -> BadConfiguration:
    setting = [path for path, *option in _as_written(conf) if option == [section, name]]
    where = ", ".join(setting[:1] or conf.config_file or ()) or "no configuration file"
    return BadConfiguration(f"[{section}] {name} ({where}): {why.rstrip('.')}.")


def warn_of_misspellings(conf: cfg.ConfigOpts) -> None:
    """Only near misses count: a file that services share rightly holds unknown options."""
    for path, section, name in _as_written(conf):
        group = conf if section == "DEFAULT" else getattr(conf, section, None)
        known = list(group) if isinstance(group, Mapping) else []
        if name not in known and (near := difflib.get_close_matches(name.lower(), known, 1, 0.85)):
            LOG.warning("[%s] %s (%s) is ignored; is %s meant?", section, name, path, near[0])
