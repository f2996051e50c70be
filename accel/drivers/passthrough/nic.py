"""`intel_nic_driver`: offers Intel's 700-series NICs, for Nova's ports."""

from typing import ClassVar

from oslo_config import cfg, types

from accel.drivers.contract.driver import trait
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci
from accel.drivers.passthrough import options
from accel.drivers.passthrough.base import OfferSpec
from accel.drivers.passthrough.candidates import PciCandidate
from accel.drivers.passthrough.vendors import SriovDriver
from accel.errors import Invalid


class InterfaceMappingType(types.String):
    """The oslo.config type of `NAME:INTERFACE|INTERFACE`."""

    def __call__(self, value: object) -> str:
        text = str(super().__call__(value))
        name, _, interfaces = text.partition(":")
        if not (name.strip() and interfaces.strip()):
            raise ValueError(f"{text!r} is not a name with interfaces, such as physnet1:eth2|eth3")
        return text


TYPE_OPTIONS = [
    cfg.ListOpt("physical_device_mappings", item_type=InterfaceMappingType(), default=[]),
    cfg.ListOpt("function_device_mappings", item_type=InterfaceMappingType(), default=[]),
    cfg.ListOpt("device_addresses", item_type=pci.AddressType(), default=[]),
]


class IntelNicDriver(SriovDriver):
    options: ClassVar = {
        "pci": options.SHARED,
        "nic_devices": [
            cfg.ListOpt(
                "enabled_nic_types",
                default=[],
                help="Sections, such as x710_static, that have physical_device_mappings and "
                "function_device_mappings (NAME:INTERFACE|INTERFACE, ...) and device_addresses.",
            )
        ],
    }
    device_type = "NIC"
    allow_list = "device_addresses or this driver's table"
    vendor, vendor_prefix = "8086", "0x"
    products = (
        *("1572", "1581", "1585", "1589", "15ff"),  # X710
        *("1580", "1583", "1584"),  # XL710
        *("158a", "158b", "0cf8", "0d58"),  # XXV710, and those on the N3000
    )

    def __init__(self, host: Host, conf: cfg.ConfigOpts) -> None:
        super().__init__(host, conf)
        for section in filter(None, conf.nic_devices.enabled_nic_types):
            conf.register_opts(TYPE_OPTIONS, section)
            for option in TYPE_OPTIONS:
                try:
                    conf[section][option.dest]
                except cfg.ConfigFileValueError as error:
                    raise Invalid(f"[{section}] {option.dest}: {error.__context__}") from error

    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        listed = self._option_values("device_addresses")
        allowed = not listed or candidate.address in listed or candidate.pf in listed
        if not (allowed and self.is_supported(candidate)):
            return None
        network = self._mapped_name("physical_device_mappings", candidate)
        names = (
            "vf" if candidate.pf else "pf",
            self._mapped_name("function_device_mappings", candidate),
        )
        return OfferSpec("CUSTOM_NIC", tuple(trait(n) for n in (*names, network) if n), network)

    def _option_values(self, option: str) -> list[str]:
        """Return an option's values from all the sections in `enabled_nic_types`."""
        sections = filter(None, self.conf.nic_devices.enabled_nic_types)
        return [value for section in sections for value in self.conf[section][option]]

    def _mapped_name(self, option: str, candidate: PciCandidate) -> str | None:
        """Return the name that a mapping option gives to the interface of the function's PF."""
        own = self.host.names(f"{pci.DEVICES}/{candidate.pf or candidate.address}/net")
        for mapping in self._option_values(option):
            name, _, interfaces = mapping.partition(":")
            if any(each.strip() in own for each in interfaces.split("|")):
                return name.strip()
        return None
