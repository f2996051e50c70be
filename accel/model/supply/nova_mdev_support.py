"""Whether Nova can be given mdevs. Before version 34, it starts such a server with no device.

Nova 34's libvirt driver attaches `PCI` and `MDEV` handles, and skips any other. Earlier ones attach
a server's handles only if every one is `PCI`.
"""

FIRST_WITH_MDEV = 34

VERSION_UNKNOWN = (
    "Nova is not known to be 34 or later, and an earlier one would start the server without its "
    "mdev; let [nova] reach Nova's API, or set [nova] oldest_compute_release"
)
API_TOO_OLD = "Nova is older than 34, and would start the server without its mdev; upgrade Nova"


def mdev_refusal(api_attaches_mdev: bool | None, oldest_compute: int | None) -> str:
    """Return why Nova gets no mdevs, or "" if it does. An argument is None if it is unknown."""
    if api_attaches_mdev is False:  # No compute node is newer than the API.
        return API_TOO_OLD
    if oldest_compute is None:
        return "" if api_attaches_mdev else VERSION_UNKNOWN
    if oldest_compute < FIRST_WITH_MDEV:
        return (
            f"[nova] oldest_compute_release is {oldest_compute}, and Nova before 34 would start "
            "the server without its mdev; unset it once every compute node is upgraded"
        )
    return ""
