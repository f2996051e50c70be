"""Cyborg's own Tempest plugin, run against accel."""

import json

import pytest

from tests.openstack.cloud import IN_LAB

# They demand HTTP 500 for a caller's mistake, where accel answers 400, 400 and 409.
DEMAND_500 = (
    "test_create_device_profile_name_is_null",
    "test_create_device_profile_name_to_long",
    "test_create_device_profile_server_fault",
)
# Its ten tests log in to a guest, and the lab has none.
NEEDS_A_GUEST = "test_pci_driver_lifecycle"


@pytest.mark.timeout(900)
def test_the_plugin_passes(cloud, accel, tmp_path):
    accel.wait_for_placement()
    report = tmp_path / "report.json"
    arguments = [IN_LAB / "run_tempest.py", report, *DEMAND_500, NEEDS_A_GUEST]

    done = cloud.run("python", *arguments, cwd=tmp_path, timeout=600)

    assert done.returncode == 0, done.stderr
    outcomes = json.loads(report.read_text())
    assert not outcomes["not_passed"], "\n".join(outcomes["not_passed"])
    assert outcomes["version"] == "2.8.0"
    assert (len(outcomes["passed"]), len(outcomes["left_out"])) == (41, len(DEMAND_500) + 10)
