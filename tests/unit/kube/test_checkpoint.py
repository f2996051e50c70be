import json

from accel.kube.checkpoint import Checkpoint

RELEASED = {
    "name": "card-0",
    "route": "example.org/gpu",
    "instance": "i",
    "binding": "b",
    "deployable": "d",
    "offer": "o",
    "profile": None,
    "owner": "default/vm",
    "van": None,
    "refused": False,
    "turn": "t",
    "started": True,
    "boot": "first",
    "nodes": ["/dev/vfio/7"],
}


def test_a_record_is_read_and_written_with_its_released_field_names(tmp_path):
    path = tmp_path / "card-0.json"
    path.write_text(json.dumps(RELEASED))
    checkpoint = Checkpoint(tmp_path)
    device = checkpoint.get("card-0")
    assert (device.resource, device.allocation_id) == ("example.org/gpu", "t")

    checkpoint.remove("card-0")
    checkpoint.save(device)
    assert json.loads(path.read_text()) == RELEASED | {
        "private_bitstreams": False,
        "given_up": False,
        "project": None,
        "unbooked": False,
    }
