"""accel discover"""

import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from accel.cli import configuration
from accel.cli.output import format_option, say

if TYPE_CHECKING:
    from oslo_config import cfg

    from accel.drivers import Driver
    from accel.drivers.contract.full_host import FullHost
    from accel.model.hardware import Device

MISSING_SHOWN = 10


@click.command()
@click.option(
    "--driver",
    "names",
    multiple=True,
    metavar="NAME",
    help="May be repeated. The default is [agent] enabled_drivers if that is set, "
    "or else every driver of real hardware.",
)
@click.option(
    "--sysfs-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A copy of /sys to read instead.",
)
@click.option(
    "--machine",
    metavar="NAME",
    help="A simulated machine to look at instead: default, hgx-h100, hgx-h100-shared, l40s, "
    "alveo, or a file.",
)
@click.option(
    "--capture",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Also record all that is read, with serials, UUIDs and the host's name replaced.",
)
@click.option(
    "--replay",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="A capture to look at instead, with the drivers and options that it was made with.",
)
@configuration.option("The agent's, for its drivers and their options.")
@format_option
def discover(
    names: Sequence[str],
    sysfs_root: Path | None,
    machine: str | None,
    capture: Path | None,
    replay: Path | None,
    config_files: Sequence[str],
    form: str,
) -> None:
    """Show what the drivers see here. It changes nothing and needs no service."""
    if sum(each is not None for each in (sysfs_root, machine, replay)) > 1:
        raise click.UsageError("Give only one of --sysfs-root, --machine and --replay.")
    if replay and (capture or config_files):
        raise click.UsageError("--replay takes neither --capture nor --config-file.")
    if replay:
        _replay(replay, names, form)
        return
    conf = configuration.load(config_files)
    if machine is None:
        host = _real_host(sysfs_root or Path("/sys"), conf)
    else:
        host = _simulated_host(machine, conf)
    if capture:
        _capture(capture, host, conf, names, form)
    else:
        found = _discover_and_print(_load_drivers(names, host, conf), form)
        _warn_of_unwiped_fpgas(found, conf, err=form == "json")


def _real_host(sysfs: Path, conf: "cfg.ConfigOpts") -> "FullHost":
    """Return a host that reads this sysfs, and enable all drivers of real hardware by default."""
    from accel.agent import driver_loader
    from accel.drivers.linux import LinuxHost

    conf.set_default("enabled_drivers", driver_loader.list_hardware_drivers(), "agent")
    if not any((sysfs / name).is_dir() for name in ("bus", "class", "devices")):
        hint = f"; try {sysfs / 'sys'}" if (sysfs / "sys").is_dir() else ""
        why = f"{sysfs} has no bus, class or devices directory{hint}."
        raise click.BadParameter(why, param_hint="--sysfs-root")
    return LinuxHost(sysfs, probing=False)


def _simulated_host(choice: str, conf: "cfg.ConfigOpts") -> "FullHost":
    """Return a temporary simulated host, and set the defaults that its drivers need."""
    from accel.cmd.service import simulation

    chosen = simulation.load(choice)
    chosen.configure(conf)
    directory = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    return chosen.host(Path(directory))


def _load_drivers(
    names: Sequence[str], host: "FullHost", conf: "cfg.ConfigOpts"
) -> dict[str, "Driver"]:
    from accel.agent import driver_loader
    from accel.errors import Invalid

    try:
        if names:
            return driver_loader.load(names, host, conf)
        return driver_loader.load_enabled(host, conf)
    except Invalid as error:
        raise click.BadParameter(str(error), param_hint="--driver") from error


def _capture(
    path: Path, host: "FullHost", conf: "cfg.ConfigOpts", names: Sequence[str], form: str
) -> None:
    """Run discovery and print the result, recording all that it reads in a redacted file."""
    from accel.agent import discovery
    from accel.agent.capture import file, recording, redaction
    from accel.cli import discovery_output

    recorder = recording.Recorder(host, conf)
    drivers = _load_drivers(names, recorder.host, conf)
    found = discovery.discover_devices(drivers)
    own_names = conf.host, conf.agent.resource_provider_name or "", socket.gethostname()
    # Before printing, which a closed pipe may end.
    file.write(path, redaction.redact(recorder.capture(drivers), own_names))
    discovery_output.show(*found, list(drivers), form)
    _warn_of_unwiped_fpgas(found[0], conf, err=True)
    say(f"The capture is in {path}. It is text: read it before you pass it on.", err=True)


def _replay(path: Path, names: Sequence[str], form: str) -> None:
    """Run discovery on a capture file, and warn about calls that it has no answer to."""
    from oslo_config import cfg

    from accel.agent import driver_loader
    from accel.agent.capture import file, replaying
    from accel.errors import AccelError, Invalid

    capture = file.read(path)
    replay = replaying.Replay(capture)
    try:
        chosen = [driver_loader.resolve_name(name) for name in names or capture.drivers]
    except Invalid as error:
        if names:
            raise click.BadParameter(str(error), param_hint="--driver") from error
        raise file.refusal_error(
            path, f"install its drivers, or choose with --driver: {error}"
        ) from error
    try:
        drivers = driver_loader.load(chosen, replay.host, replay.conf)
    except (AccelError, cfg.Error, TypeError, ValueError) as error:
        raise file.refusal_error(path, f"its options cannot be used: {error}") from error
    _discover_and_print(drivers, form)
    if missing := list(replay.missing):
        more = len(missing) - MISSING_SHOWN
        say(
            f"Warning: {path} has no answer to these calls, so the result may differ from the "
            "host's. What they ask for was taken as absent.",
            *(f"  {each}" for each in missing[:MISSING_SHOWN]),
            *([f"  and {more} more"] if more > 0 else []),
            err=True,
        )


def _discover_and_print(
    drivers: Mapping[str, "Driver"], form: str
) -> Sequence[tuple[str, "Device"]]:
    from accel.agent import discovery
    from accel.cli import discovery_output

    found, skipped = discovery.discover_devices(drivers)
    discovery_output.show(found, skipped, list(drivers), form)
    return found


def _warn_of_unwiped_fpgas(
    found: Sequence[tuple[str, "Device"]], conf: "cfg.ConfigOpts", *, err: bool
) -> None:
    """Name the FPGAs that cannot pass between projects, because nothing wipes them."""
    from accel.agent import blank_bitstreams
    from accel.model.devices import fpga_wiping

    fpgas = [part for _, each in found for part in each.deployables if fpga_wiping.applies_to(part)]
    if not fpgas:
        return
    with tempfile.TemporaryDirectory() as directory:
        blanks = blank_bitstreams.load_configured(conf, Path(directory))
    for part in fpgas:
        if why := fpga_wiping.why_not_scheduled(blank_bitstreams.with_wiping(part, blanks)):
            say(f"{part.name} goes only to the project that last used it: {why}", err=err)
