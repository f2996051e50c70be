"""The `[pci]` options that all the passthrough drivers share."""

from oslo_config import cfg, types

from accel.drivers.host_access import pci


class VfCountType(types.String):
    """The oslo.config type of `ADDRESS=COUNT`."""

    def __call__(self, value: object) -> str:
        address, _, count = super().__call__(value).partition("=")
        if not (count.strip().isdecimal() and 0 < int(count) <= 0xFFFF):
            raise ValueError(f"{value!r} is not a PF and a number of VFs, such as 3b:00.0=8")
        return f"{pci.normalize_address(address)}={int(count)}"


SHARED = [
    cfg.ListOpt(
        "num_vfs",
        item_type=VfCountType(),
        default=[],
        help="How many VFs to enable on each PF that has none, as ADDRESS=COUNT. They are "
        "offered at once, and enabled by the first bind.",
    ),
    cfg.ListOpt(
        "allow_without_reset",
        item_type=pci.AddressType(),
        default=[],
        help="Functions to offer although they cannot be reset, so that an owner may find what "
        "the one before left. A PF's address stands for its VFs too.",
    ),
]


def num_vfs(conf: cfg.ConfigOpts, address: str) -> int:
    """Return how many VFs `[pci] num_vfs` asks for on a PF, or 0."""
    return int(dict(entry.split("=") for entry in conf.pci.num_vfs).get(address, 0))
