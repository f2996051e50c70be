"""`accel discover` on public captures of NVIDIA hosts, each of which is a partial tree."""

from tests.functional.cli.test_discover import discover, offers
from tests.support.samples import sample, unpacked_sysfs


def replayed(recording, root):
    """A umockdev recording as a tree: P is a device, A an attribute and L a link."""
    for record in recording.read_text().strip().split("\n\n"):
        for kind, text in (line.split(": ", 1) for line in record.splitlines()):
            name, _, value = text.partition("=")
            if kind == "P":
                device = root / text.lstrip("/")
                device.mkdir(parents=True, exist_ok=True)
            elif kind == "A":
                (device / name).parent.mkdir(parents=True, exist_ok=True)
                (device / name).write_text(value.replace("\\n", "\n"))
            elif kind == "L":
                (device / name).symlink_to(value)
            elif (kind, name) == ("E", "SUBSYSTEM"):
                (root / "bus" / value / "devices").mkdir(parents=True, exist_ok=True)
                (root / "bus" / value / "devices" / device.name).symlink_to(device)
    return root


def only_card(sysfs, address):
    devices, _ = discover(sysfs)
    assert {name: each["driver"] for name, each in devices.items()} == {
        address: "nvidia_gpu_driver"
    }
    return devices[address]


def traits(card, name):
    return next(set(o["traits"]) for o in card["deployables"][0]["offers"] if o["name"] == name)


def test_an_a2_with_sixteen_vfs_is_one_card_that_others_hold(tmp_path):
    card = only_card(replayed(sample("sysfs/nvidia-a2-host.umockdev"), tmp_path), "0000:08:00.0")

    assert (card["vendor"], card["model"], card["board_info"]["vfs"]) == ("10de", "25b6", "16")
    assert offers(card) == {}
    assert card["board_info"]["not_offered_whole"] == "other software is using it"
    held = [each["place"] for each in card["deployables"][0]["foreign"]]
    assert [(place["offer"], place["position"]["name"]) for place in held] == [
        ("nvidia-754", "vf0"),
        ("nvidia-751", "vf2"),
        ("nvidia-746", "vf12"),
    ]


def test_a_free_a2_vf_has_room_for_one_vgpu_of_the_size_in_use(tmp_path):
    card = only_card(unpacked_sysfs("nvidia-a2-vf-mdev", tmp_path), "0000:08:01.7")

    assert sorted(offers(card)) == [f"nvidia-{number}" for number in range(742, 757)]
    assert {name: room for name, room in offers(card).items() if room[0]} == {
        f"nvidia-{number}": (1, 4) for number in (746, 751, 754)
    }
    assert traits(card, "nvidia-746") >= {
        "CUSTOM_NVIDIA_25B6_A2_4Q",
        "CUSTOM_VGPU_HEADS_4",
        "CUSTOM_VGPU_FRAMEBUFFER_4096M",
    }


def test_an_l40s_vf_offers_its_creatable_types_as_an_unmanaged_function(tmp_path):
    card = only_card(unpacked_sysfs("nvidia-l40s-vf-vfio", tmp_path), "0000:26:00.4")

    assert offers(card) == {f"nvidia-{number}": (1, 1) for number in (*range(1145, 1167), 2164)}
    assert all(
        o["unmanaged"] and o["handle_type"] == "PCI" for o in card["deployables"][0]["offers"]
    )
    assert traits(card, "nvidia-1153") >= {
        "CUSTOM_MDEV_NAME_NVIDIA_L40S_12Q",
        "CUSTOM_VGPU_FRAMEBUFFER_12288M",
    }
