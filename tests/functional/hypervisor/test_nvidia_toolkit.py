"""What the cdi plugin takes from NVIDIA's CDI specification, and when it refuses one."""

import json
import os
from pathlib import Path

import pytest
import yaml

from accel import hypervisor
from accel.hypervisor import HypervisorError
from accel.sim import toolkit
from tests.support import cdi
from tests.support.cdi import CARDS, Container, editing, gpu_van

LIBCUDA = f"libcuda.so.{toolkit.VERSION}"
FILES = ["nvidia-smi", LIBCUDA, f"libnvidia-ml.so.{toolkit.VERSION}"]
COMMON_HOOKS = [
    f"create-symlinks --link libcuda.so.1::{toolkit.LIBRARIES}/libcuda.so",
    f"update-ldcache --folder {toolkit.LIBRARIES}",
]


def link_hook(node):
    return f"create-symlinks --link=../{node}::/dev/dri/by-path/stand-in-{node}"


class Host:
    """Its files are under `root`, as accel-kube's pod sees them."""

    def __init__(self, root):
        self.root, self.directory, self.static = root, root / "run/cdi", root / "etc/cdi"
        for folder in (self.directory, self.static, root / "var"):
            folder.mkdir(parents=True)
        (root / "var/run").symlink_to("/run")
        self.spec = self.install(self.directory / "nvidia.yaml")
        self.plugin = self.load()

    def install(self, path, version=toolkit.VERSION):
        written = toolkit.install(self.root / "opt/nvidia", CARDS, version=version)
        path.write_text(written.read_text().replace(str(self.root), ""))
        return path

    def load(self, directory=None, **settings):
        places = {"host_root": self.root, "sysfs": self.root / "sys", **settings}
        return hypervisor.load("cdi", str(directory or self.directory), **places)

    def load_module(self, version):
        self.create("sys/module/nvidia/version").write_text(f"{version}\n")
        for name in toolkit.CONTROL_NODES:
            self.create(f"dev/{name}")

    def create(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).touch()
        return self.root / name

    def attach(self, *vans, plugin=None):
        plugin = plugin or self.plugin
        for van in vans or [gpu_van(1)]:
            plugin.attach("web", van, None, ())
        return Container(Path(plugin.connection), "accel.local/web=all")

    def written(self):
        return json.loads((self.directory / "accel.local-web.json").read_text())


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path.resolve())


def test_a_container_gets_its_cards_and_the_driver_once(host):
    first, second = gpu_van(1), gpu_van(2)
    both = host.attach(first, second)
    assert both.card_nodes == {*CARDS[first.info["uuid"]], *CARDS[second.info["uuid"]]}
    assert both.nodes - both.card_nodes == {f"/dev/{name}" for name in toolkit.CONTROL_NODES}
    assert both.mounts == FILES
    assert both.hooks == [*COMMON_HOOKS, link_hook("renderD129"), link_hook("renderD130")]
    assert both.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert both.env["ACCEL_VAN2_GPU_UUID"] == second.info["uuid"]
    named = Container(host.directory, "accel.local/web=van1", "accel.local/web=van2")
    assert vars(named) == vars(both)

    rendered = json.loads(host.plugin.render([first, second], {}))
    assert rendered | {"kind": "accel.local/web"} == host.written()


def test_a_mig_slice_made_after_the_specification_gets_only_its_own_nodes(host):
    own = ["/dev/nvidia-caps/nvidia-cap13", "/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia0"]
    info = {"path": own[0], "other_paths": ",".join(own[1:]), "uuid": "MIG-1234"}
    container = host.attach(cdi.van("DEVICE_NODE", **info))
    assert (container.card_nodes, container.mounts) == ({*own}, FILES)
    assert (container.hooks, container.env["ACCEL_VAN0_GPU_UUID"]) == (COMMON_HOOKS, "MIG-1234")


def test_a_renumbered_card_does_not_get_the_links_of_the_one_that_had_its_nodes(host):
    van = gpu_van(1)
    van.info["uuid"] = gpu_van(0).info["uuid"]
    assert host.attach(van).hooks == COMMON_HOOKS


def test_other_devices_and_detaching_need_no_specification(host):
    first, second = gpu_van(1), gpu_van(2)
    host.attach(first, second)
    host.spec.unlink()
    cpus, tun = cdi.van("CPUSET", 3, cpus="2-3"), cdi.van("DEVICE_NODE", 4, path="/dev/net/tun")
    assert host.attach(cpus, tun).mounts == FILES
    host.plugin.detach("web", first)
    left = Container(host.directory, "accel.local/web=all")
    assert (left.mounts, left.hooks[:-1]) == (FILES, [*COMMON_HOOKS, link_hook("renderD130")])
    assert left.hooks[-1].endswith("accel-cpuset 2-3")
    host.plugin.detach("web", second)
    left = Container(host.directory, "accel.local/web=all")
    assert (left.nodes, left.mounts, len(left.hooks)) == ({"/dev/net/tun"}, [], 1)


def test_common_edits_cannot_bring_another_card(host):
    for name in ("run/nvidia-persistenced/socket", "tmp/nvidia-mps/control"):
        host.create(name)
    bound = ["/dev/dri", "/tmp/nvidia-mps", "/run/nvidia-fabricmanager/socket"]
    with editing(host.spec) as common:
        common["env"] = ["NVIDIA_VISIBLE_DEVICES=all", "CUDA_VISIBLE_DEVICES=0"]
        common["deviceNodes"] = [
            {"path": "/dev/nvidia0"},
            {"path": "/dev/nvidia-caps/nvidia-cap1"},
            {"path": "/dev/nvidia-modeset", "hostPath": "/dev/nvidia2"},
            {"path": "/dev/nvidia-uvm", "major": 511, "minor": 0},
        ]
        for path in (*bound, "/var/run/nvidia-persistenced/socket"):
            common["mounts"].append({"hostPath": path, "containerPath": path})
    assert host.attach().mounts == [*FILES, "socket"]
    common = host.written()["containerEdits"]
    assert common["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]
    assert common["deviceNodes"] == [{"path": "/dev/nvidia-uvm"}]
    assert "persistenced" in common["mounts"][-1]["hostPath"]


@pytest.mark.parametrize(
    ("change", "version"),
    [
        (lambda common: None, "0.3.0"),
        (lambda common: common["mounts"][0].update(type="bind"), "0.4.0"),
        (lambda common: common["deviceNodes"][3].update(hostPath="/run/dev/nvidiactl"), "0.5.0"),
        (lambda common: common.update(additionalGids=[44]), "0.7.0"),
    ],
)
def test_the_file_has_the_lowest_version_that_its_content_needs(host, change, version):
    whole = yaml.safe_load(host.spec.read_text()) | {"cdiVersion": "1.1.0"}
    for device in whole["devices"]:  # The toolkit adds the group of the DRM nodes.
        device["containerEdits"]["additionalGids"] = [44]
    change(whole["containerEdits"])
    host.spec.write_text(yaml.safe_dump(whole))
    host.attach()
    assert host.written()["cdiVersion"] == version
    assert host.written()["containerEdits"] == whole["containerEdits"]


def test_the_specification_is_found_as_a_runtime_finds_it(host):
    def version(plugin=None):
        return host.attach(plugin=plugin).mounts[1].removeprefix("libcuda.so.")

    host.install(host.static / "gpus.yaml", "550.54")
    assert version() == version(host.load(host.static)) == toolkit.VERSION
    assert version(host.load(nvidia_spec=host.static)) == "550.54"
    assert version(host.load(nvidia_spec=host.static / "gpus.yaml")) == "550.54"
    (own := host.root / "own").mkdir()
    assert version(host.load(own)) == toolkit.VERSION
    host.install(own / "nvidia.yaml", "560.1.2")
    assert version(host.load(own)) == "560.1.2"

    text = host.spec.read_text()
    (host.directory / "nvidia.json").write_text(json.dumps(yaml.safe_load(text), indent="\t"))
    assert version() == toolkit.VERSION
    host.install(host.spec, "560.1.2")
    with pytest.raises(HypervisorError, match=r"nvidia\.json and .*nvidia\.yaml both describe"):
        version()
    host.spec.unlink()
    assert version() == toolkit.VERSION


def test_other_kinds_and_broken_files_are_passed_over(host):
    text = host.spec.read_text()
    host.spec.rename(host.static / "nvidia.yaml")
    for name, kind in [("nvidia", "management.nvidia.com/gpu"), ("c", "nvidia.com/gpu.coherent")]:
        other = text.replace("nvidia.com/gpu", kind).replace("bin/nvidia-smi", "bin/other")
        (host.directory / f"{name}.yaml").write_text(other)
    (host.directory / "amd.json").write_bytes(b"{\xff")
    (host.directory / "folder.yaml").mkdir()
    (host.directory / "gone.yaml").symlink_to("nowhere")
    os.mkfifo(host.directory / "pipe.yaml")
    assert host.attach().mounts == FILES

    (host.static / "nvidia.yaml").unlink()
    with pytest.raises(
        HypervisorError, match=r"Install the NVIDIA Container Toolkit.*cdi generate"
    ):
        host.attach()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"# Ours.\n{text}  additionalGids: null\n".replace("'0'", "0").encode(),
    ],
)
def test_a_specification_reads_the_same_however_it_was_saved(host, saved):
    van = gpu_van(1)
    clean = host.attach(van)
    host.spec.write_bytes(saved(host.spec.read_text()))
    assert vars(host.attach(van)) == vars(clean)


def replacing(old, new):
    return lambda host: host.spec.write_text(host.spec.read_text().replace(old, new, 1))


def holding(text):
    return lambda host: host.spec.write_text(text)


def without(name):
    return lambda host: (host.root / name).unlink()


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (holding(""), "malformed: it is empty"),
        (holding("- a"), "malformed: it is not a mapping"),
        (holding("a: b\n\tc"), "malformed: line 2"),
        (holding("\0"), "malformed: unacceptable character"),
        (holding("x: !!bool foo"), "malformed: a value does not suit its YAML tag"),
        (holding("x: !!timestamp foo"), "malformed: a value does not suit its YAML tag"),
        (holding("x: !!int ''"), "malformed: a value does not suit its YAML tag"),
        (holding("[" * 5000), "malformed: maximum recursion"),
        (holding(" " * 2**21), "malformed: it has more than 1 MiB"),
        (replacing("  mounts:", "  mount:"), "malformed: containerEdits.mount: Extra"),
        (replacing("hookName: createC", "hookName: c"), "hooks.0.hookName: Input should be"),
        (replacing("hostPath: /opt", "hostPath: opt"), "containerEdits.mounts.0.hostPath"),
        (replacing("gnu/libcuda.so.5", "gnu/libother.so.5"), "do not mount libcuda.so"),
        (without(f"opt/nvidia/{LIBCUDA}"), f"stale: /opt/nvidia/{LIBCUDA} does not exist"),
        (without("opt/nvidia/nvidia-cdi-hook"), "stale: /opt/nvidia/nvidia-cdi-hook does not"),
        (without("dev/nvidia-modeset"), "stale: /dev/nvidia-modeset does not exist"),
        (
            lambda host: host.load_module("580.65.06"),
            f"stale: it is for driver {toolkit.VERSION}, and the loaded module is 580.65.06",
        ),
    ],
)
def test_a_malformed_or_stale_specification_is_refused_and_changes_nothing(host, damage, why):
    host.load_module(toolkit.VERSION)
    host.install(host.static / "nvidia.yaml")  # It does not stand in for the bad one.
    host.attach(gpu_van(0))
    before = host.written()
    damage(host)
    with pytest.raises(HypervisorError) as refusal:
        host.attach(gpu_van(1))
    assert str(refusal.value).startswith(f"{host.spec} is ")
    assert why in str(refusal.value)
    assert "nvidia-ctk cdi generate --output=/run/cdi/nvidia.yaml" in str(refusal.value)
    assert host.written() == before
