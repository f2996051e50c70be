"""The heap that each step of a large bitstream's life takes."""

import os
import shutil
import tracemalloc
from contextlib import closing, contextmanager
from unittest import mock

from accel.sim import bitstreams
from tests.support.api import function
from tests.support.hardware import PAC
from tests.support.images import GlanceStandIn, command, new_key, stored
from tests.support.rig import Rig


def peaks(directory, store, size):
    """Return the peak heap in bytes of each step, from signing an image to loading it."""
    found = {}

    @contextmanager
    def step(name):
        tracemalloc.start()
        try:
            yield
            found[name] = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    key = new_key(directory / "key", directory / "trust")
    file = stored(directory / "large.gbs", bitstreams.build("large"), key)
    os.truncate(file, size)
    config = f"[bitstreams]\ntrust_store = {directory / 'trust'}\nrequire_signature = true\n"
    with (
        closing(GlanceStandIn(directory)) as glance,
        closing(Rig(directory, config=config + glance.config * (store == "glance"))) as rig,
        mock.patch("accel.client.environment.glance_adapter", glance.adapter),
    ):
        rig.start_agent()
        region, profile = rig.api.deployable(PAC)["uuid"], rig.api.profile(function("large"))
        with step("inspect"):
            assert command("inspect", file, "--format", "json")["size"] == size
        with step("sign"):
            command("sign", file, "--key", key)
        with step("add"):
            where = ["--glance"] if store == "glance" else ["--directory", rig.bitstreams]
            command("add", file, *where, env={"OS_AUTH_URL": glance.url})
        with step("lookup"):
            started = rig.api.try_bind(device_profile_name=profile, deployable_uuid=region)
        with step("fetch and load"):
            rig.settle()
        assert rig.api.binding(started.json)["state"] == "Bound"
        assert rig.hardware["one"].fpga().function == bitstreams.function_id("large")
    shutil.rmtree(directory)
    return found
