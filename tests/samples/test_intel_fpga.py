import json

import pytest
from click.testing import CliRunner

from accel.cli.commands.start.discover import discover
from tests.support.samples import unpacked_sysfs

D5005 = "PAC_D5005", "9346116DA52D5CA8B06AA9A389EF7C8D", "F7DF405CBD7ACF7222F144B0B93ACD18"
A10 = "PAC_ARRIA10", "F64E598BEA11517FA28E7BC65D885104", "D8424DC4A4A3C413F89E433683F9040B"


@pytest.mark.parametrize(
    ("name", "product", "ids", "free"),
    [("dfl-d5005", "0b2b", D5005, 1), ("dfl-a10", "09c4", A10, 1), ("legacy-a10", "09c4", A10, 0)],
)
def test_a_capture_gives_its_ids(tmp_path, name, product, ids, free):
    root = unpacked_sysfs(name, tmp_path)
    model, interface, function = ids

    done = CliRunner().invoke(discover, ["--sysfs-root", str(root), "--format", "json"])

    assert done.exit_code == 0, done.output
    shown = json.loads(done.stdout)
    (device,) = shown["devices"]
    ((offer,),) = (each["offers"] for each in device["deployables"])
    assert (device["driver"], device["address"]) == ("intel_fpga_driver", "0000:05:00.0")
    assert (device["board_info"]["product_id"], offer["total"], offer["free"]) == (product, 1, free)
    assert set(offer["traits"]) == {
        "CUSTOM_FPGA_INTEL",
        f"CUSTOM_FPGA_INTEL_{model}",
        f"CUSTOM_FPGA_REGION_INTEL_{interface}",
        f"CUSTOM_FPGA_FUNCTION_ID_INTEL_{function}",
        "CUSTOM_FPGA_WHOLE_REGION",
    }
    reasons = [each["reason"] for each in shown["skipped"] if each["driver"] == device["driver"]]
    assert ["out-of-tree" in reason for reason in reasons] == [True] * (not free)
