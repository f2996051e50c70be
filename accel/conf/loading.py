"""Loads the configuration. Errors name the file, line and option."""

import os
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from oslo_config import cfg
from oslo_log import log

from accel import ca_bundle
from accel.conf import ini, options
from accel.errors import BadConfiguration

SECRETS = ("password", "secret", "secret_key", "token", "connection", "transport_url")
PACKAGES = {
    "bmemcached": "python-binary-memcached",
    "confluent_kafka": "confluent-kafka",
    "memcache": "python-memcached",
    "MySQLdb": "mysqlclient",
    "opentelemetry": "opentelemetry-sdk",
    "psycopg": "psycopg (accel's postgresql extra)",
    "pymysql": "PyMySQL (accel's mysql extra)",
    "systemd": "systemd-python (accel's journal extra)",
}
"""What to install for the optional modules that are not named like their packages."""


def new(conf: cfg.ConfigOpts | None = None) -> cfg.ConfigOpts:
    """Register accel's and oslo.log's options on `conf`, or on a new object, and return it."""
    conf = cfg.ConfigOpts() if conf is None else conf
    log.register_options(conf)
    register(conf, options.list_opts())
    return conf


def register(conf: cfg.ConfigOpts, sections: Iterable[tuple[str, Sequence[cfg.Opt]]]) -> None:
    """Register options that are given by section name."""
    for section, opts in sections:
        conf.register_opts(opts, None if section == "DEFAULT" else section)


def parse(conf: cfg.ConfigOpts, argv: Sequence[str], *, search: bool = True) -> None:
    """Read the command line and the files into `conf`, and validate the values.

    With `search`, and no file named in `argv`, /etc/accel/accel.conf is read.
    """
    default_paths: list[str] | None = None if search else []
    # oslo.config has no hook for this, and reads the files again by itself on SIGHUP.
    cfg.ConfigParser = ini.Parser  # type: ignore[misc]
    try:
        conf(
            list(argv),
            project="accel",
            version=metadata.version("accel"),
            default_config_files=default_paths,
            default_config_dirs=default_paths,
        )
    except (cfg.Error, OSError) as error:
        raise BadConfiguration(str(error)) from error
    _check_secrets(conf)
    check_values(conf)
    if bundle := ca_bundle.for_requests():
        # Only the environment reaches every session, keystonemiddleware's among them.
        os.environ["REQUESTS_CA_BUNDLE"] = bundle
    if conf.host_timeout < 2 * conf.heartbeat_interval:
        why = f"it must be at least twice heartbeat_interval, which is {conf.heartbeat_interval}"
        raise bad_option(conf, "DEFAULT", "host_timeout", why)


def _check_secrets(conf: cfg.ConfigOpts) -> None:
    """Refuse a secret with a `$` that names no option.

    A library that met `abc$def` would fail with a traceback that quotes `def`.
    """
    last = {(each.section, each.name): each for each in settings(conf)}
    known = {*conf, *(name for _, name in last)}
    for setting in last.values():
        if setting.name.endswith(SECRETS):
            template = conf.Template(setting.value.replace(r"\$", "$$"))
            if any(known.isdisjoint(each.split(".")) for each in template.get_identifiers()):
                why = "a $ in it names no option; write $$ for the sign itself"
                raise bad_option(conf, setting.section, setting.name, why)


def read_again(conf: cfg.ConfigOpts) -> cfg.ConfigOpts:
    """Return a new configuration from the same files. The running service keeps `conf`."""
    fresh = new()
    parse(fresh, [f"--config-file={path}" for path in _config_files(conf)], search=False)
    return fresh


def escape_dollars(value: object) -> str:
    """Escape each $, which oslo.config would take for a reference to another option."""
    return str(value).replace("$", "$$")


def check_values(conf: cfg.ConfigOpts) -> None:
    """Raise BadConfiguration for any bad value now; oslo.config would only do so on use."""
    for name in list(conf):
        value = _read_option(conf, "DEFAULT", name)
        if isinstance(value, cfg.ConfigOpts.GroupAttr):
            for option in value:
                _read_option(conf, name, option)


def _read_option(conf: cfg.ConfigOpts, section: str, name: str) -> object:
    """Return an option's value, or raise BadConfiguration with its file and line."""
    try:
        return conf[name] if section == "DEFAULT" else conf[section][name]
    except (cfg.Error, ValueError) as error:
        cause = error.__context__ if isinstance(error, cfg.ConfigFileValueError) else None
        raise bad_option(conf, section, name, str(cause or error)) from error


def _config_files(conf: cfg.ConfigOpts) -> list[Path]:
    """Return the configuration files, in the order in which oslo.config read them."""
    files = [Path(name).expanduser() for name in conf.config_file or ()]
    folders = [Path(name).expanduser() for name in conf.config_dirs or conf.default_config_dirs]
    inside = [path for folder in folders for path in sorted(folder.glob("*.conf"))]
    # oslo.config reads what it finds by itself before what the command line names.
    if not conf.config_dirs and conf.config_file != conf.default_config_files:
        return inside + files
    return files + inside


def settings(conf: cfg.ConfigOpts) -> list[ini.Setting]:
    """Return every setting in the files, whether or not its option is registered."""
    try:
        return [setting for path in _config_files(conf) for setting in ini.read(path)]
    except OSError as error:
        raise BadConfiguration(str(error)) from error


def has_section(conf: cfg.ConfigOpts, name: str) -> bool:
    """Return whether the files set any option in this section."""
    return any(setting.section == name for setting in settings(conf))


def bad_option(conf: cfg.ConfigOpts, section: str, name: str, why: str) -> BadConfiguration:
    """Return an error about an option, naming the file and line that set it."""
    found = [each for each in settings(conf) if (each.section, each.name) == (section, name)]
    files = ", ".join(conf.config_file or ()) or "no configuration file"
    where = found[-1] if found else f"[{section}] {name} ({files})"
    return BadConfiguration(f"{where}: {why.rstrip('.')}{'' if why.endswith('?') else '.'}")


def missing_library(
    conf: cfg.ConfigOpts, section: str, name: str, module: str | None
) -> BadConfiguration:
    """Return an error that says which package the option's value needs."""
    top = str(module).partition(".")[0]
    why = f"it needs the Python package {PACKAGES.get(top, top)}, which is not installed"
    return bad_option(conf, section, name, why)
