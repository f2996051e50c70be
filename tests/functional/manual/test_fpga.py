"""The commands of the guide to FPGAs, on the default simulated machine."""

import json
import shutil

from accel.sim import bitstreams
from tests.support.manual import commands, simulated


def test_a_bitstream_is_stored_bound_replaced_and_signed(tmp_path):
    trust = tmp_path / "trust"
    trust.mkdir()
    with simulated(tmp_path, config=f"[bitstreams]\ntrust_store = {trust}\n") as shell:
        (example,) = tmp_path.rglob("bitstreams/simulated-gzip.gbs")
        example.rename(tmp_path / "gzip.gbs")

        def listed(noun):
            return json.loads(shell.run(f"accel {noun} list --format json").stdout)

        bound = shell.run(commands("docs/guides/fpga.md", "Store a bitstream and bind it"))
        (van,) = listed("van")
        assert van["details"]["function_id"] == bitstreams.function_id("gzip")
        assert van["uuid"] in bound.stdout

        shell.env["VAN"] = van["uuid"]
        shell.run(commands("docs/guides/fpga.md", "Load another function"))
        (van,) = listed("van")
        assert van["state"] == "Ready"
        assert van["details"]["function_id"] == bitstreams.function_id("crypto")

        shell.run(commands("docs/guides/fpga.md", "Sign bitstreams"))
        shutil.copy(tmp_path / "signing.pem", trust)
        (stored,) = (each for each in listed("bitstream") if each["id"] == "gzip")
        assert (stored["signed"], stored["fault"]) == (True, None)
