"""Chooses an agent's simulated machine, and refuses to change the one that a directory holds."""

from dataclasses import dataclass
from pathlib import Path

from oslo_config import cfg
from oslo_log import log

from accel import codec, files, jsonfile, spelling
from accel.agent import driver_loader
from accel.conf import loading
from accel.errors import BadConfiguration, Invalid
from accel.sim import bitstreams, machine_file, named_machines, toolkit
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine

LOG = log.getLogger(__name__)
STATE = "machine.json"
ORIGIN = "machine-origin.json"
TOOLKIT = "nvidia-toolkit"
DEFAULT_DRIVERS = ["mdev_driver", "intel_fpga_driver"]


@dataclass(frozen=True)
class Origin:
    """What a simulated machine was made from."""

    name: str = named_machines.DEFAULT
    """The machine's name, or the path of its file."""
    digest: str = ""
    """A digest of the file's content, so that the file may be moved or reformatted."""


@dataclass(frozen=True)
class Simulation:
    """A simulated machine, and the name or file that it came from."""

    origin: Origin
    machine: Machine

    def configure(self, conf: cfg.ConfigOpts) -> None:
        """Set the options that the machine needs, as defaults that the files can override."""
        # Its cards hold nobody's data.
        conf.set_default("allow_unwiped_fpgas", True, "agent")
        conf.set_default("wiping_time", 0, "agent")
        if self.origin == Origin():
            conf.set_default("enabled_drivers", DEFAULT_DRIVERS, "agent")
            return
        names = named_machines.drivers(self.machine) or DEFAULT_DRIVERS
        conf.set_default("enabled_drivers", names, "agent")
        for name in names:
            loading.register(conf, driver_loader.load_class(name).options.items())
        for section, specs in named_machines.device_specs(self.machine).items():
            conf.set_default("device_spec", specs, section)

    def host(self, directory: Path) -> SimulatedHost:
        """Return the host that is stored in the directory, creating it if there is none."""
        if not (directory / STATE).exists():
            # First, so that a crash leaves no machine that would be taken for the default one.
            with files.atomic_write(directory / ORIGIN) as file:
                file.write(codec.to_json(self.origin))
        return SimulatedHost(directory / STATE, self.machine)

    def start(self, conf: cfg.ConfigOpts, directory: Path) -> SimulatedHost:
        """Set defaults, install example files and return the host. Needs the directory's lock."""
        LOG.warning("The cards of %s are simulated: machine %s", conf.host, self.origin.name)
        self.configure(conf)
        try:
            bitstreams.install_examples(Path(conf.bitstreams.directory))
            if self.machine.alveos:
                bitstreams.install_alveo_example(Path(conf.bitstreams.directory))
        except OSError as error:
            LOG.warning("The example bitstreams cannot be written: %s", error)
        if self.machine.nvidia:
            toolkit.install(directory / TOOLKIT)
        return self.host(directory)


def load(choice: str) -> Simulation:
    """Return a new machine, given its name or the path of its file."""
    if make := named_machines.NAMED.get(choice.lower()):
        return Simulation(Origin(choice.lower()), make())
    path = Path(choice).expanduser()
    if not (path.exists() or path.suffix or "/" in choice):
        near = spelling.nearest(choice, named_machines.NAMED, min_similarity=0.5)
        raise Invalid(
            f"There is no simulated machine {choice!r}{f'; is {near} meant?' if near else '.'} "
            f"Give one of {', '.join(named_machines.NAMED)}, or the path of a machine file."
        )
    machine, digest = machine_file.read(path)
    return Simulation(Origin(str(path.absolute()), digest), machine)


def configured(conf: cfg.ConfigOpts, directory: Path) -> Simulation:
    """Return the machine for an agent with this directory, without changing anything.

    If `simulated_machine` is unset, that is the one stored in the directory, or else the default.
    """
    choice = conf.agent.simulated_machine
    try:
        wanted = load(choice) if choice else None
    except Invalid as error:
        source = conf.get_location("simulated_machine", "agent")
        if source and source.location != cfg.Locations.user:
            raise
        raise loading.bad_option(conf, "agent", "simulated_machine", str(error)) from error
    stored = _read_stored(directory)
    if stored and wanted:
        _require_same(stored.origin, wanted.origin, directory)
    return stored or wanted or load(named_machines.DEFAULT)


def _read_stored(directory: Path) -> Simulation | None:
    """Return the machine that the directory holds, or None."""
    if not (directory / STATE).exists():
        return None
    path = directory / ORIGIN
    try:
        origin = codec.from_json(Origin, path.read_bytes()) if path.exists() else Origin()
        path = directory / STATE
        return Simulation(origin, codec.from_json(Machine, path.read_bytes()))
    except OSError as error:
        raise BadConfiguration(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise BadConfiguration(f"{path} is damaged: {jsonfile.describe_error(error)}.") from error


def _require_same(stored: Origin, wanted: Origin, directory: Path) -> None:
    """Raise BadConfiguration if the directory holds another machine than the wanted one."""
    if (stored.digest or stored.name) == (wanted.digest or wanted.name):
        return
    other = "as that file was before it changed" if stored.name == wanted.name else None
    raise BadConfiguration(
        f"{directory} holds the simulated machine {stored.name}, {other or f'not {wanted.name}'}. "
        "Choose another state directory (--state-dir, or state_path), or name no machine "
        "to go on with that one."
    )
