"""Collects the drivers' rules for new device profiles.

The API applies them all, as it does not know which drivers the agents run.
"""

from accel.drivers.generic import profile_rules as generic
from accel.drivers.intel_fpga import profile_rules as intel_fpga
from accel.drivers.nvidia import profile_rules as nvidia

DRIVER_RULES = (generic.RULES, nvidia.RULES, intel_fpga.RULES)
