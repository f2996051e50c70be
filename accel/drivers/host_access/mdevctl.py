"""Removes the persistent definition of an mdev.

Nova defines an mdev through libvirt, and so in mdevctl, if libvirt does not know it when its
server starts. Nova never removes the definition. It would make the released mdev again at each
boot, and keep nova-compute from starting once the card holds another type.
"""

from oslo_log import log

from accel.drivers.contract.driver import DriverError
from accel.drivers.contract.host import Host

LOG = log.getLogger(__name__)
TOOL = "mdevctl"


def undefine(host: Host, uuid: str) -> None:
    """Remove mdevctl's definition of an mdev, if it has one.

    Call it only for a unit that is being released: nobody else has a claim on that UUID.
    """
    if host.has_tool(TOOL) and _is_defined(host, uuid):
        done = host.run(TOOL, ["undefine", "--uuid", uuid])
        if done.status or _is_defined(host, uuid):
            raise DriverError(
                f"mdevctl keeps its definition of mdev {uuid}, which would make it again "
                f"({done.complaint()}); let the agent's service write /etc/mdevctl.d"
            )


def _is_defined(host: Host, uuid: str) -> bool:
    """Return whether mdevctl has a persistent definition with this UUID."""
    listed = host.run(TOOL, ["list", "--defined", "--uuid", uuid])
    if listed.status:  # Then it cannot start a defined mdev either.
        LOG.warning("mdevctl cannot list its definitions: %s", listed.complaint())
    return not listed.status and uuid in listed.stdout
