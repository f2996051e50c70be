"""The upgrade checks for servers that would start without their devices."""

from collections.abc import Collection, Mapping, Sequence

from oslo_upgradecheck.upgradecheck import Code, Result

from accel.agent.driver_loader import FAKE_DRIVER
from accel.model.handles import MDEV
from accel.model.records import DeployableRecord
from accel.model.supply import nova_mdev_support


def check_mdev_support(
    deployables: Sequence[DeployableRecord], attaches: bool | None, oldest_compute: int | None
) -> Result:
    """`attaches` is what Nova's API says, or None if [nova] has no credentials."""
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
    hosts = _named({each.hostname for each in affected})
    # An operator who has set the option knows, and needs the check to pass.
    code = Code.FAILURE if oldest_compute is None else Code.WARNING
    return Result(
        code,
        f"{rule} It is not offered the mdevs of {hosts}, because {refusal}. Those in use stay.",
    )


def check_fake_devices(
    drivers: Mapping[str, Collection[str]], enabled: Collection[str] = ()
) -> Result:
    """`drivers` has each host's, and `enabled` those that the checked configuration names.

    An agent does not report whether it has `enabled_drivers`, so that is inferred.
    """
    fakes = [host for host, names in drivers.items() if FAKE_DRIVER in names]
    if not fakes:
        return Result(Code.SUCCESS)
    fact = f"These hosts publish fake FPGAs, which no guest can use: {_named(fakes)}."
    # The default was the fake driver alone, so a host that has another has set the option.
    unsure = [host for host in fakes if len(drivers[host]) == 1]
    if unsure and FAKE_DRIVER not in map(str.lower, enabled):
        step = f"An agent does not start without [agent] enabled_drivers: check {_named(unsure)}."
        return Result(Code.WARNING, f"{fact} {step}")
    return Result(Code.SUCCESS, fact)


def _named(hosts: Collection[str]) -> str:
    return ", ".join(sorted(hosts))
