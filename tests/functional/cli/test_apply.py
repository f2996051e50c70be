"""`accel apply`, `accel device label` and `accel device pin`."""

import json
from contextlib import ExitStack

import pytest

from accel.ledger.admin import apply_labels
from tests.support import fleet
from tests.support.api import new_uuid
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.supply import LARGE, SMALL

GPU = "0000:10:00.0"
SITE = """\
profiles:
  - name: fast
    description: Für Tests
    groups:
      - resources:VGPU: 1
        trait:CUSTOM_FAST: required
labels:
  - host: gpu-*
    address: "10:00.0"
    traits: [CUSTOM_FAST]
quotas:
  007:
    cards: 1.5
    max_duration: 8h
    self_service: yes
"""
AS_JSON = {
    "profiles": [
        {
            "name": "fast",
            "description": "Für Tests",
            "groups": [{"trait:CUSTOM_FAST": "required", "resources:VGPU": 1}],
        }
    ],
    "labels": [{"hosts": ["gpu-1", "gpu-2"], "addresses": [GPU], "traits": "custom_fast"}],
    "quotas": {"007": {"cards": "3/2", "max_duration": 28800, "self_service": True}},
}
CREATED = f"""\
+ profile fast
    + description: Für Tests
    + groups[0]: resources:VGPU=1,trait:CUSTOM_FAST=required
~ labels of gpu-1 {GPU}
    + CUSTOM_FAST
~ labels of gpu-2 {GPU}
    + CUSTOM_FAST
+ quota 007
    + cards=1.5
    + max_duration=8h
    + self_service=true
"""
NOTHING = "profiles: []\nlabels: []\nquotas: {}\n"


@pytest.fixture(scope="module")
def served(open_rig):
    with open_rig(hosts=()) as rig, ExitStack() as stack:
        for host in ("gpu-1", "gpu-2"):
            rig.start_agent(host, fleet.machine("simgpu", 4))
        yield Served(rig, stack)


@pytest.fixture
def accel(served):
    def run(line, status=0, input=None):
        return invoke(line, status, env={"ACCEL_URL": served.url}, input=input)

    yield run
    for binding in served.api.all("bindings"):
        served.rig.release(binding)
    run("apply -f - --prune", input=NOTHING)


@pytest.fixture
def apply(accel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def from_file(content, flags="", status=0):
        (tmp_path / "site").write_bytes(content.encode() if isinstance(content, str) else content)
        return accel(f"apply -f site {flags}", status)

    return from_file


def labels(served):
    return {each.name: list(each.labels) for each in served.client.deployables() if each.labels}


def test_it_shows_the_difference_and_can_be_repeated(served, apply):
    before, counts = served.rig.dump(), "1 profile, 2 labels, 1 quota"
    assert (
        apply(SITE, "--dry-run") == f"{CREATED}This would change {counts}. Nothing was changed.\n"
    )
    assert served.rig.dump() == before

    assert apply(SITE) == f"{CREATED}Changed {counts}.\n"
    limits = {"cards": 1.5, "max_duration": 28800, "self_service": True}
    assert served.client.quota("007").limits == limits
    assert labels(served) == {f"gpu-{n}_{GPU}": ["CUSTOM_FAST"] for n in (1, 2)}
    history = served.client.history()
    assert apply(SITE, "--prune") == "Nothing to change.\n"
    assert served.client.history() == history

    changed = SITE.replace("VGPU: 1", "VGPU: 2").replace("    max_duration: 8h\n", "")
    assert apply(changed.replace("gpu-*", "gpu-1")).splitlines() == [
        "~ profile fast",
        "    - groups[0]: resources:VGPU=1,trait:CUSTOM_FAST=required",
        "    + groups[0]: resources:VGPU=2,trait:CUSTOM_FAST=required",
        "~ quota 007",
        "    - max_duration=8h",
        "Changed 1 profile, 1 quota.",
        "Not in the file, and kept without --prune: 1 label.",
    ]
    assert apply("quotas: {}", "--prune --format json")["quotas"] == [
        {"project_id": "007", "before": {"cards": 1.5, "self_service": True}, "after": None}
    ]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(AS_JSON, indent="\t"),
        SITE.replace("\n", "\r\n").encode("utf-8-sig"),
        SITE.encode("utf-16"),
        SITE.replace("labels:", "---\nLabels:").replace(
            "traits: [CUSTOM_FAST]", "trait: CUSTOM_FAST"
        ),
    ],
    ids=["json", "windows", "utf-16", "documents"],
)
def test_other_forms_of_a_file_mean_the_same(apply, content):
    assert apply(content).startswith(CREATED)
    assert apply(SITE) == "Nothing to change.\n"


def test_it_takes_the_files_of_profile_create_and_the_list_of_profiles(accel, apply):
    single = "name: one\ngroups:\n  - resources:VGPU: 1\n"
    assert "Changed 1 profile." in apply(single)
    assert apply(json.dumps(accel("profile list --format json"))) == "Nothing to change.\n"
    assert "site, line 1: to delete every other profile" in apply(single, "--prune", 1)
    assert "fast" in accel("profile create -f -", input=SITE.partition("labels")[0])


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("labels:", "lables:", 7, "Did you mean 'labels'?"),
        ("profiles:", "```yaml\nprofiles:", 1, "remove the ``` lines"),
        ("quotas:", "labels:", 11, "'labels' is given twice"),
        ("name: fast", "name: so fast", 2, "name: String should match"),
        ("- name: fast\n   ", "-", 2, "the profile has no name"),
        ("VGPU: 1", "VGPU: 0", 5, "resources:VGPU"),
        ("VGPU: 1", "VGUP: 1", 5, "Did you mean"),
        ("labels:", "  - {name: fast, groups: [{resources:FPGA: 1}]}\nlabels:", 7, "given twice"),
        ("Für", '"\\ud800" #', 3, "not valid UTF-8"),
        ("gpu-*", "cpu-*", 8, "no host with a device matches 'cpu-*'"),
        ("gpu-*", "\n      - gpu-1\n      - gpu-3", 10, "'gpu-3'"),
        ("gpu-*", "*", 8, 'in quotes, as in "*"'),
        ("gpu-*", "[]", 8, "at least 1 item"),
        ("gpu-*", "", 8, "'host' needs a value"),
        ("host:", "hots:", 8, "Did you mean 'hosts'?"),
        ("10:00.0", "11:00.0", 9, "a device at '11:00.0'"),
        ('address: "10:00.0"', "model: H100", 9, "of the model 'H100'"),
        ('host: gpu-*\n    address: "10:00.0"\n   ', "", 8, "give a host, an address or a model"),
        ("[CUSTOM_FAST]", "[CUSTOM_A,\n       team-a]", 11, "Did you mean CUSTOM_TEAM_A?"),
        ("[CUSTOM_FAST]", "[CUSTOM_ACCEL_FOR_X]", 10, "accel sets the traits"),
        ("007:", '"..":', 12, "project_id"),
        ("  007:", "  a:\n  007:", 12, "project 'a' has no keys"),
        ("cards: 1.5", "crads: 1.5", 13, "Did you mean cards?"),
        ("cards: 1.5", "PGPU: 1.5", 13, "a whole number"),
        ("cards: 1.5", "cards: 1,5", 13, "'1,5' is not an amount"),
        ("cards: 1.5", "cards:", 13, "'' is not an amount"),
        ("max_duration: 8h", "Cards: 2", 14, "'cards' is given twice"),
    ],
)
def test_a_mistake_names_its_line_and_changes_nothing(served, apply, old, new, line, words):
    before = served.rig.dump()
    said = apply(SITE.replace(old, new), "--prune", status=1)
    assert said.startswith(f"Error: site, line {line}: ")
    assert words in said
    assert served.rig.dump() == before


def test_a_second_file_is_refused(accel, apply):
    assert "give one file" in apply(SITE, "-f - --prune", status=2)
    assert "give one file" in accel("profile create -f site -f -", 2)


def test_input_past_a_limit_is_refused(served, apply, monkeypatch):
    aliases = ", ".join(["*t"] * 100)
    bomb = f"labels:\n- {{host: a, traits: [&t {'A' * 50_000}, {aliases}]}}"
    assert "line 2: with its aliases written out, the file is over 1 MiB" in apply(bomb, status=1)
    monkeypatch.setattr(apply_labels, "MAX_CHANGED_DEVICES", 1)
    assert "line 7: this would change 2 devices" in apply(SITE, status=1)
    monkeypatch.setattr(apply_labels, "MAX_COMPARISONS", 5)
    assert "line 8: the entries up to here cover more than 5" in apply(SITE, status=1)
    assert labels(served) == {}


def test_pruning_keeps_to_the_sections_of_the_file_and_to_what_operators_made(served, accel, apply):
    apply(SITE)
    card = served.api.deployable(f"gpu-1_{GPU}")["uuid"]
    served.client.release(
        served.client.bind(new_uuid(), deployable_uuid=card, offer=SMALL, wait=0).uuid
    )
    accel(f"device pin gpu-1 {GPU} {SMALL}")
    for key, value in (("rack", "7"), ("trait7", "CUSTOM_OLD")):
        body = {"deployable_id": card, "key": key, "value": value}
        served.api.expect(201, "POST", "/v2/attributes", body)
    attributes = {(each["key"], each["value"]) for each in served.api.all("attributes")}

    before = served.rig.dump()
    for cut_short in ("", "# nothing\n", "{}", "[]", "profiles:\n", "labels: ~", "quotas: none"):
        apply(cut_short, "--prune", status=1)
    assert served.rig.dump() == before

    assert apply("labels: []", "--prune").endswith("Changed 3 labels.\n")
    left = {(each["key"], each["value"]) for each in served.api.all("attributes")}
    assert attributes - left == {("trait", "CUSTOM_FAST"), ("trait7", "CUSTOM_OLD")}
    assert apply("profiles: []", "--prune").endswith("Changed 1 profile.\n")
    assert [each.name for each in served.client.profiles()] == ["accel-offer-VGPU"]
    assert len(served.client.quotas()) == 1
    own = "{name: accel-offer-VGPU, groups: [{resources:VGPU: 2}]}"
    assert "accel keeps accel-offer-VGPU for itself" in apply(own, status=1)
    accel(f"device pin gpu-1 {GPU} --undo")


def test_a_profile_in_use_stops_a_prune(served, apply):
    apply(SITE)
    served.rig.bind(device_profile_name="fast")
    before = served.rig.dump()
    said = apply(NOTHING, "--prune --force", status=1)
    assert "line 1: pruning would delete a profile that is in use. Device profile fast" in said
    assert served.rig.dump() == before


def test_a_move_takes_what_the_instance_had_before_its_profile_changed(served, accel, apply):
    apply(SITE)
    old = served.rig.bind(device_profile_name="fast", hostname="gpu-1")
    apply(SITE.replace("VGPU: 1", "VGPU: 2"))
    accel(f"move {old['instance_uuid']} --to gpu-2")
    accel(f"move {old['instance_uuid']} --confirm")
    served.rig.settle()
    (new,) = served.api.all("bindings")
    assert (new["hostname"], new["device_profile_name"], len(new["vans"])) == ("gpu-2", "fast", 1)


def test_a_label_outlives_reports_and_reaches_binds(served, accel):
    rig, group = served.rig, {"resources:VGPU": "1", "trait:CUSTOM_A": "required"}
    assert served.api.try_bind(group).status == 409
    for _ in range(2):
        said = accel("device label gpu-2 10:00.0 custom_a CUSTOM_B")
        assert said == "Device 10:00.0 of gpu-2 has the labels CUSTOM_A, CUSTOM_B.\n"
    rig.stop_agent("gpu-2")
    rig.start_agent("gpu-2")
    binding = rig.bind(group)
    assert binding["hostname"] == "gpu-2"
    assert "Labels" in accel("device show gpu-2 10:00.0")

    assert "has the labels CUSTOM_B." in accel("device label gpu-2 10:00.0 --remove CUSTOM_A")
    assert served.api.try_bind(group).status == 409
    assert served.api.binding(binding)["state"] == "Bound"
    for words, cause in {
        "--remove CUSTOM_MDEV_SIMGPU_SMALL": "the device's driver reports it",
        "CUSTOM_C fast": "Error: 'FAST' is neither a standard trait",
        "CUSTOM_C --remove CUSTOM_C": "also to be added",
    }.items():
        assert cause in accel(f"device label gpu-2 10:00.0 {words}", 1)
    assert labels(served) == {f"gpu-2_{GPU}": ["CUSTOM_B"]}
    accel("device label gpu-2 10:00.0", 2)


def test_a_pin_fixes_the_type_until_it_is_undone(served, accel):
    def offers():
        return list(served.api.free(f"gpu-2_{GPU}"))

    every = offers()
    shown = {o["name"]: o["display_name"] for o in served.api.deployable(GPU)["offers"]}
    assert accel(f"device pin gpu-2 {GPU} {SMALL}").endswith(f"is pinned to {SMALL}.\n")
    assert offers() == [SMALL]
    assert "Pinned to" in accel(f"device show gpu-2 {GPU}")
    assert shown[LARGE] in accel(f"device pin gpu-2 {GPU} huge", 1)
    accel(["device", "pin", "gpu-2", GPU, shown[LARGE].upper()])
    assert offers() == [LARGE]
    assert accel(f"device pin gpu-2 {GPU} --undo").endswith("is not pinned.\n")
    assert offers() == every
    accel(f"device pin gpu-2 {GPU}", 2)
