"""A capture's options of the wrong type."""

import json

import pytest
from click.testing import CliRunner

from accel.cli.main import main


@pytest.mark.parametrize("value", [{"a": 1}, 3, True, None], ids=str)
def test_an_option_of_the_wrong_type_is_refused_with_the_files_name(tmp_path, value):
    path, options = tmp_path / "capture.json", {"gpu_devices": {"enabled_vgpu_types": value}}
    capture = {"accel_capture": 1, "drivers": ["nvidia_gpu_driver"], "calls": []}
    path.write_text(json.dumps({**capture, "options": options}))

    done = CliRunner().invoke(main, ["discover", "--replay", str(path)])

    assert done.exit_code == 1
    assert done.stderr.startswith(f"Error: The capture {path} is refused: ")
    assert f"[gpu_devices] enabled_vgpu_types cannot be {json.dumps(value)}" in done.stderr
