"""accel-status"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

from oslo_config import cfg
from oslo_upgradecheck import upgradecheck
from oslo_upgradecheck.upgradecheck import Code, Result

from accel.agent import driver_loader
from accel.agent.driver_loader import FAKE_DRIVER
from accel.api import policy
from accel.cmd.service import config_check
from accel.cmd.service.ledger_setup import open_ledger
from accel.conf import loading
from accel.db import database
from accel.errors import AccelError, Invalid
from accel.ledger.inventory import deployables
from accel.ledger.reporting import binding_warnings, upgrade_checks
from accel.ledger.transaction import Transaction
from accel.model.devices import fpga_wiping
from accel.model.handles import MDEV
from accel.model.records import DeployableRecord, Paging
from accel.model.supply import nova_mdev_support
from accel.openstack import cloud

T = TypeVar("T")
Check = Callable[["Checks"], Result]


def _errors_as_results(check: Check) -> Check:
    """Wrap a check so that an AccelError becomes its result. A repeated one is only a warning."""

    def guarded(self: "Checks") -> Result:
        try:
            return check(self)
        except AccelError as error:
            if str(error) in self.failures:  # Several checks read the database.
                return Result(Code.WARNING, "Not checked, because of a failure above.")
            self.failures.add(str(error))
            return Result(Code.FAILURE, str(error))

    return guarded


class Checks(upgradecheck.UpgradeCommands):
    """The checks of `accel-status upgrade check`."""

    display_title = "accel's checks"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf
        self.failures: set[str] = set()

    def _read(self, query: Callable[[Transaction], T]) -> T:
        """Run one query on the ledger."""
        with ExitStack() as stack:
            return open_ledger(self._conf, stack, None).read(query)

    @cached_property
    def _deployables(self) -> list[DeployableRecord]:
        """All deployables, read from the ledger once."""

        def pages(stack: ExitStack) -> Iterator[DeployableRecord]:
            ledger, paging = open_ledger(self._conf, stack, None), Paging(500)
            while True:
                page = ledger.read(deployables.list_deployables, paging, {})
                yield from page.items
                if page.next is None:
                    return
                paging = Paging(paging.limit, page.next)

        with ExitStack() as stack:
            return list(pages(stack))

    def _check_configuration(self) -> Result:
        """Warn about settings that are ignored or look wrong."""
        notices = config_check.check_files(self._conf)
        code = Code.WARNING if any(each.is_mistake for each in notices) else Code.SUCCESS
        return Result(code, " ".join(each.text for each in notices) or None)

    def _check_database(self) -> Result:
        """Check that the database opens, and warn about closed deployables."""
        closed = [
            f"{each.name}: {each.state.closed}" for each in self._deployables if each.state.closed
        ]
        return _warn_of_first_ten(closed, f"{len(self._deployables)} deployables take binds.")

    def _check_broker(self) -> Result:
        """Check TLS to the broker, and that host names are short enough for their queues."""
        from accel.rpc import amqp, oslo_transport

        failures = [f"TLS to {each}" for each in oslo_transport.tls_failures(self._conf)]
        if failures:
            advice = "Name the broker as its certificate does, and its authority in ssl_ca_file."
            return Result(Code.FAILURE, f"{'; '.join(failures)}. {advice}")
        hosts = {each.hostname for each in self._deployables}
        long = sorted(host for host in hosts if len(host) > amqp.MAX_HOST_NAME)
        why = f"accel-agent needs a host name of at most {amqp.MAX_HOST_NAME} characters"
        return _warn_of_first_ten([f"{host}: {why}" for host in long], None)

    def _check_drivers(self) -> Result:
        """Check that the enabled drivers load, and warn about fake devices."""
        enabled = list(filter(None, self._conf.agent.enabled_drivers or ()))
        for name in enabled:
            driver_loader.load_class(name)
        return check_fake_devices(self._read(upgrade_checks.drivers_by_host), enabled)

    def _check_drives(self) -> Result:
        """Warn about drives that need an operator's action for the upgrade."""
        return _warn_of_all(self._read(upgrade_checks.drive_warnings))

    def _check_fpga_memory(self) -> Result:
        """Warn about FPGAs whose memory nothing wipes between projects."""
        specs = (each.state.deployable for each in self._deployables)
        unwiped = [spec.name for spec in specs if fpga_wiping.wiping_advice(spec)]
        if not unwiped:
            return Result(Code.SUCCESS)
        return Result(
            Code.WARNING,
            "Nothing wipes the memory of these FPGAs, so each goes only to the project that last "
            "used it, and is not offered to Nova or Kubernetes. Their units in use stay: "
            f"{', '.join(unwiped)}. Upgrade their agents, and {fpga_wiping.IMAGE_ADVICE}, or "
            f"{fpga_wiping.WAIVER_ADVICE}. "
            "With an image alone, each server or pod takes a whole region.",
        )

    def _check_policy(self) -> Result:
        """Warn about ignored policy rules, and say which default roles apply."""
        if unused := policy.unused_rule_warnings(policy.load_enforcer(self._conf)):
            return Result(Code.WARNING, " ".join(unused))
        if self._conf.oslo_policy.enforce_new_defaults:
            return Result(
                Code.SUCCESS, "Roles are enforced: a user needs reader to read, member to boot."
            )
        return Result(
            Code.SUCCESS, "The legacy defaults apply: any role in a project may read and bind."
        )

    def _check_bindings(self) -> Result:
        """Warn about bindings that need an operator's action for the upgrade."""
        return _warn_of_all(self._read(binding_warnings.list_warnings))

    def _check_placement(self) -> Result:
        """Check that Placement answers, and warn about deployables that are not published."""
        placement = cloud.connect(self._conf).placement
        if placement is None:
            return self._not_configured(
                "[placement] has no credentials, so Nova cannot schedule to any device."
            )
        placement.providers(name=self._conf.host)
        faults = [
            f"{d.name}: {d.publication.fault}" for d in self._deployables if d.publication.fault
        ]
        return _warn_of_first_ten(faults, None)

    def _check_nova(self) -> Result:
        """Check that Nova gets bind events, and can attach the handles on offer."""
        services = cloud.connect(self._conf)
        no_events = "[nova] has no credentials, so Nova is not told when a bind ends."
        if not (services.nova or services.placement):
            return self._not_configured(no_events)
        attaches = services.nova.attaches_mdev() if services.nova else None
        found = check_mdev_support(self._deployables, attaches, services.oldest_compute_release)
        if services.nova:
            return found
        return Result(max(found.code, Code.WARNING), f"{no_events} {found.details}")

    def _not_configured(self, consequence: str) -> Result:
        """Return the result for a service without credentials: a warning only under Keystone."""
        in_cloud = self._conf.api.auth_strategy == "keystone"
        return Result(Code.WARNING, consequence) if in_cloud else Result(Code.SUCCESS, "Not used.")

    _upgrade_checks: Any = (
        ("Configuration", _errors_as_results(_check_configuration)),
        ("Database", _errors_as_results(_check_database)),
        ("Broker", _errors_as_results(_check_broker)),
        ("Drivers", _errors_as_results(_check_drivers)),
        ("Drives", _errors_as_results(_check_drives)),
        ("FPGA memory", _errors_as_results(_check_fpga_memory)),
        ("Policy", _errors_as_results(_check_policy)),
        ("Bindings", _errors_as_results(_check_bindings)),
        ("Placement", _errors_as_results(_check_placement)),
        ("Nova", _errors_as_results(_check_nova)),
    )


def check_mdev_support(
    deployables: Sequence[DeployableRecord], attaches: bool | None, oldest_compute: int | None
) -> Result:
    """Check that Nova can attach the mdevs that hosts offer.

    `attaches` is what Nova's API says, or None if [nova] has no credentials.
    """
    refusal = nova_mdev_support.mdev_refusal(attaches, oldest_compute)
    if not refusal:
        assumed = (
            " If a compute node is older than 34, set [nova] oldest_compute_release."
            if oldest_compute is None
            else ""
        )
        return Result(Code.SUCCESS, f"This Nova attaches PCI and MDEV handles.{assumed}")
    affected = [
        each
        for each in deployables
        if any(offer.handle_type == MDEV for offer in each.state.deployable.offers)
    ]
    rule = "Nova before 34 attaches handles only if all of a server's are PCI."
    if not affected:
        return Result(Code.SUCCESS, f"{rule} No host offers an mdev.")
    hosts = _join_sorted({each.hostname for each in affected})
    # An operator who has set the option knows, and needs the check to pass.
    code = Code.FAILURE if oldest_compute is None else Code.WARNING
    return Result(
        code,
        f"{rule} It is not offered the mdevs of {hosts}, because {refusal}. Those in use stay.",
    )


def check_fake_devices(
    drivers: Mapping[str, Collection[str]], enabled: Collection[str] = ()
) -> Result:
    """Warn about hosts that may be running the fake driver only because it was the default.

    `drivers` has each host's drivers, and `enabled` those that the checked configuration names. An
    agent does not report whether it has `enabled_drivers`, so that is inferred.
    """
    fakes = [host for host, names in drivers.items() if FAKE_DRIVER in names]
    if not fakes:
        return Result(Code.SUCCESS)
    fact = f"These hosts publish fake FPGAs, which no guest can use: {_join_sorted(fakes)}."
    # The default was the fake driver alone, so a host that has another has set the option.
    unsure = [host for host in fakes if len(drivers[host]) == 1]
    if unsure and FAKE_DRIVER not in map(str.lower, enabled):
        hosts = _join_sorted(unsure)
        step = f"An agent does not start without [agent] enabled_drivers: check {hosts}."
        return Result(Code.WARNING, f"{fact} {step}")
    return Result(Code.SUCCESS, fact)


def _join_sorted(hosts: Collection[str]) -> str:
    return ", ".join(sorted(hosts))


def _warn_of_all(steps: list[str]) -> Result:
    """Return a warning that lists every step, or success if there is none."""
    return Result(Code.WARNING, f"{'; '.join(steps)}.") if steps else Result(Code.SUCCESS)


def _warn_of_first_ten(problems: list[str], otherwise: str | None) -> Result:
    """Return a warning that lists up to ten problems, or success with `otherwise`."""
    if not problems:
        return Result(Code.SUCCESS, otherwise)
    more = f" And {len(problems) - 10} more." if len(problems) > 10 else ""
    return Result(Code.WARNING, f"{'; '.join(problems[:10])}.{more}")


def main() -> None:
    # Only oslo.upgradecheck's own main() sets this, and --json is read from it.
    conf = upgradecheck.CONF = loading.new(cfg.CONF)
    database.register_options(conf)
    upgradecheck.register_cli_options(conf, Checks(conf))
    try:
        loading.parse(conf, sys.argv[1:])
        if conf.command.check != "check":
            raise Invalid("the only command is `upgrade check`.")
    except AccelError as error:
        print(f"accel-status: {error}", file=sys.stderr)
        sys.exit(Code.FAILURE)  # The usual 1 would pass for a warning.
    sys.exit(upgradecheck.run(conf))
