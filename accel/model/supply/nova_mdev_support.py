"""Whether Nova can be given mdevs. Before 34, it starts a server that has one with no device."""

FIRST_WITH_MDEV = 34

VERSION_UNKNOWN = (
    "Nova is not known to be 34 or later, and an earlier one would start the server without its "
    "mdev; let [nova] reach Nova's API, or set [nova] oldest_compute_release"
)
API_TOO_OLD = "Nova is older than 34, and would start the server without its mdev; upgrade Nova"


def mdev_refusal(api_attaches_mdev: bool | None, oldest_compute: int | None) -> str:
    """Why Nova gets no mdevs, or "" if it does. None stands for what is not known."""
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
