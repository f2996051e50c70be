import json

import pytest

from accel.bitstreams import formats, xclbin
from tests.support.samples import sample


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("aws-vector-add", "vector_add"), ("pynq-default", ""), ("vck190-no-ip-layout", "")],
)
def test_a_real_xclbin_gives_its_known_values(name, kernel):
    expected = json.loads(sample("expected.json").read_text())[f"xclbin/{name}.xclbin"]
    size = expected.pop("size")
    del expected["sha256"]

    with sample(f"xclbin/{name}.xclbin").open("rb") as file:
        image = formats.read_header(file, name, size)
        assert xclbin.describe(file, size) == expected

    assert (image.function_id, image.function_name) == (expected["uuid"], kernel)
