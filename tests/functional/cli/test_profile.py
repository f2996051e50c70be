"""`accel profile create`: flags, files as people save them, and typos."""

import json
from contextlib import ExitStack

import pytest

from tests.support.api import new_uuid
from tests.support.commands import invoke
from tests.support.guests import Served

SMALL = "CUSTOM_MDEV_SIMGPU_SMALL"
GROUPS = [
    {"resources:VGPU": "2", f"trait:{SMALL}": "required"},
    {"resources:FPGA": "1", "accel:function_name": "gzip"},
]
PROFILE = {"name": "both", "description": "Für Tests", "groups": GROUPS}
YAML = f"""\
name: both
description: Für Tests
groups:
  - resources:VGPU: 2
    trait:{SMALL}: required
  - resources:FPGA: "1"
    accel:function_name: gzip
"""
JSON = json.dumps(PROFILE, indent=2, ensure_ascii=False)


@pytest.fixture(scope="module")
def served(open_rig):
    with open_rig() as rig, ExitStack() as stack:
        yield Served(rig, stack)


@pytest.fixture
def accel(served):
    yield lambda line, status=0, input=None: invoke(
        line, status, env={"ACCEL_URL": served.url}, input=input
    )
    served.intercept = lambda request: None
    for each in served.client.profiles():
        served.client.delete_profile(each.name)


@pytest.fixture
def create(accel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def from_file(content, status=0, name=""):
        (tmp_path / "p").write_bytes(content.encode() if isinstance(content, str) else content)
        return accel(f"profile create {name} --file p --format json", status)

    return from_file


def fields(profile):
    return {key: profile[key] for key in PROFILE}


@pytest.mark.parametrize(
    ("words", "groups"),
    [
        (f"--resource VGPU=2 --trait {SMALL}", GROUPS[:1]),
        (f"--resource vgpu:2 --trait trait:{SMALL.lower()}=Required", GROUPS[:1]),
        ("--function gzip", GROUPS[1:]),
        ("--resource FPGA --bitstream b", [{"resources:FPGA": "1", "accel:bitstream_id": "b"}]),
        (
            f"--resource VGPU --trait {SMALL}=forbidden",
            [{"resources:VGPU": "1", f"trait:{SMALL}": "forbidden"}],
        ),
        (
            f"resources:vgpu=2,trait:{SMALL}=required resources:FPGA=1,accel:function_name=gzip",
            GROUPS,
        ),
        (json.dumps(GROUPS, separators=",:"), GROUPS),
    ],
)
def test_flags_and_groups(accel, words, groups):
    assert accel(f"profile create p {words} --format json")["groups"] == groups


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        ("p", 2, "Give one of"),
        (f"p resources:VGPU=1 --trait {SMALL}", 2, "Give one of"),
        ("--resource VGPU", 2, "needs a NAME"),
        ("p p.yaml", 2, "For a file, use --file"),
        ("-f absent.yaml", 2, "No such file"),
        ("p --resource VGPU --resource vgpu=2", 1, "'resources:VGPU' is given twice"),
        (f"p --trait {SMALL}", 1, "a group needs an amount"),
        ("p --function a --bitstream b", 1, "both name a bitstream"),
    ],
)
def test_mistakes_on_the_command_line(accel, words, status, says):
    assert says in accel(f"profile create {words}", status)


SAME = {
    "yaml": YAML,
    "crlf": YAML.replace("\n", "\r\n"),
    "cr": YAML.replace("\n", "\r"),
    "utf-8 with a mark": YAML.encode("utf-8-sig"),
    "powershell": JSON.replace("\n", "\r\n").encode("utf-16"),
    "utf-16be": f"\ufeff{YAML}".encode("utf-16-be"),
    "json with tabs": json.dumps(PROFILE, indent="\t"),
    "json with numbers": JSON.replace('"2"', "2"),
    "json with a last comma": JSON.replace('"gzip"', '"gzip",'),
    "tabs after colons": YAML.replace(": ", ":\t"),
    "tabs to indent": YAML.replace("\n  ", "\n\t"),
    "no-break spaces": YAML.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
    "odd spacing": YAML.replace(": ", "  :   ").replace("\n", "  \n\n"),
    "padded json": JSON.replace("resources:", " resources : ").replace('"both"', '" both "'),
    "letter case": YAML.replace("name", "Name")
    .replace("groups", "GROUPS")
    .replace("resources:VGPU", "Resources:vGPU")
    .replace(f"{SMALL}: required", f"{SMALL.lower()}: Required"),
    "comments and markers": f"# Ours\n---\n{YAML}...\n---\n",
    "the body of a POST": json.dumps([PROFILE]),
    "the reply to a GET": json.dumps({"device_profile": {**PROFILE, "links": [{"rel": "self"}]}}),
    "a listing": json.dumps({"device_profiles": [{**PROFILE, "updated_at": None}]}),
}


@pytest.mark.parametrize("saved", SAME)
def test_a_file_gives_the_same_profile_however_it_was_saved(create, saved):
    assert fields(create(SAME[saved])) == PROFILE


def test_groups_alone_take_their_name_from_the_command_line(create):
    assert create(json.dumps(GROUPS), name="a")["groups"] == GROUPS
    assert create("resources:FPGA: 1\naccel:function_name: gzip", name="b")["groups"] == GROUPS[1:]
    assert "p, line 1: The profile needs a NAME" in create(json.dumps(GROUPS), 2)


def test_what_is_printed_can_be_given_back(accel, create):
    made = create(json.dumps({**PROFILE, "description": 'a\t"b" \U0001f600\n\\'}))
    plain = create(json.dumps(GROUPS), name="plain")
    copy = accel("profile create copy -f - --format json", input=json.dumps(made))
    listed = accel("profile list --format json")
    accel("profile delete both plain copy")

    again = accel("profile create -f - --format json", input=json.dumps(listed))

    assert (made["description"], plain["description"]) == ('a\t"b" \U0001f600\n\\', None)
    assert fields(copy) == {**fields(made), "name": "copy"}
    assert [fields(each) for each in again] == [fields(each) for each in listed]


@pytest.mark.parametrize("word", ["no", "1e3", "010", "0x1F", "1_000", "2030-01-01"])
def test_a_value_is_the_text_that_was_written(create, word):
    made = create(YAML.replace("both", word).replace("gzip", word).replace("Für Tests", word))
    assert {made["name"], made["description"], made["groups"][1]["accel:function_name"]} == {word}


LAUGHS = "links:\n  - &a0 [x]\n" + "".join(f"  - &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
REFUSED = {
    "empty": ("", "p has no profile in it"),
    "comments alone": ("# Later\n", "p has no profile in it"),
    "an empty list": ("[]", "p has no profile in it"),
    "huge": (YAML + "#" * 300_000, "p is larger than 256 KiB"),
    "deep": ("[" * 5000, "line 1: it is nested too deeply"),
    "deep, in blocks": ("- " * 5000, "line 1: it is nested too deeply"),
    "an escape past Unicode": ('name: "\\UFFFFFFFF"', "p has an escape"),
    "many profiles": (f"[&p {JSON}{', *p' * 200}]", "more than 200 profiles"),
    "many groups": (f"[&g {{resources:VGPU: 1}}{', *g' * 64}]", "may have 64 groups, not 65"),
    "aliases that multiply": (f"{LAUGHS}name: a\ngroups: *a30", "this is not a group"),
    "an alias of itself": ("&a [*a]", "line 1: this is not a group"),
    "a merge": (YAML + "    <<: {a: b}", "line 8: merge keys"),
    "a tag": (YAML.replace("gzip", "!env F"), "line 7: the tag !env has no meaning"),
    "latin-1": (YAML.encode("cp1252"), "line 2: it is not UTF-8 text"),
    "utf-16 with no mark": ("name: a".encode("utf-16-le"), "line 1: it has the control character"),
    "an escape": (YAML.replace("gzip", "\x1b[0m"), "line 7: it has the control character '\\x1b'"),
    "prose": ("Two GPUs, please", "line 1: a profile has a name and groups"),
    "cut short": (JSON[:-12], "line 11: "),
    "a missing comma": (JSON.replace('"2",', '"2"'), "line 7: expected ',' or '}'"),
    "no space, alone": ("name: a\ngroups:\n- resources:VGPU:1", "line 3: this is not a group"),
    "no space, first": (YAML.replace("VGPU: 2", "VGPU:2"), "a space after the last colon"),
    "no space, last": (YAML.replace(": gzip", ":gzip"), "that starts on line 7"),
    "no space, in braces": ("[{resources:VGPU:1}]", "'resources:VGPU:1' needs one value"),
    "two spaces": (YAML.replace("resources:V", "resources: V"), "line 4: mapping values are not"),
    "nested": ("name: a\ngroups:\n- resources: {VGPU: 1}", "line 3: 'resources' needs one value"),
    "a tab among spaces": (YAML.replace("    trait", "\ttrait"), "indented with a tab"),
    "unindented": (YAML + "trait:CUSTOM_A: required", "line 8: 'trait:custom_a' is not a field"),
    "a curly value": (YAML.replace("gzip", "\u201cgzip\u201d"), "line 7: it has a curly quote"),
    "curly json": (JSON.replace('"name"', "\u201cname\u201d"), "line 2: it has a curly quote"),
    "a comment in json": (JSON.replace("[", "[ // Two"), "a comment must start with #"),
    "a comment above json": (f"// Ours\n\n{JSON}", "a comment must start with #"),
    "a key twice": (YAML + "    Resources:fpga: 2", "line 8: 'resources:FPGA' is given twice"),
    "a field twice": (YAML + "Name: other", "line 8: 'name' is given twice"),
    "a misspelt field": (YAML.replace("groups", "gruops"), "line 3: unknown field 'gruops'. Did"),
    "an unknown field": (YAML + "owner: me", "line 8: unknown field 'owner'; use name,"),
    "no groups": ("name: a\ngroups:\n", "line 1: the profile has no groups"),
    "octal": (YAML.replace("2", "010"), "line 4: groups[0]['resources:VGPU']: an amount is"),
    "a float": (YAML.replace("2", "1e1"), "from 1 to 256, not '1e1'"),
    "a boolean": (YAML.replace("required", "yes"), "'required' or 'forbidden', not 'yes'"),
    "a bad name": ("\n" + YAML.replace("both", "a b"), "line 2: name: "),
    "a bad group": (YAML + "  - trait:CUSTOM_A: required", "line 8: groups[2]: a group needs"),
}


@pytest.mark.parametrize("saved", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_line_and_the_cause(create, served, saved):
    content, says = REFUSED[saved]
    assert says in create(content, 1)
    assert served.client.profiles() == []


def test_the_profiles_of_a_file_are_created_all_or_none(create, served):
    second = "---\nname: second\ngroups: [{resources:VGPU: 0}]\n"
    assert "p, line 10: groups[0]" in create(YAML + second, 1)
    assert served.client.profiles() == []
    assert "several profiles" in create(YAML + second, 2, name="a")

    assert [each["name"] for each in create(YAML + second.replace("0", "1"))] == ["both", "second"]
    assert "p, line 1: name: device profile both already exists" in create(YAML, 1)
    assert len(served.client.profiles()) == 2


@pytest.mark.parametrize(
    ("pair", "meant"),
    [
        ("trait:MDEV_SIMGPU_SMALL=required", f"trait:{SMALL}"),
        ("trait:CUSTM_MDEV_SIMGPU_SMALL=required", f"trait:{SMALL}"),
        ("trait:CUSTOM_MDEV_SIMGPU-SMALL=required", f"trait:{SMALL}"),
        ("trait:COSTUM_OURS=required", None),
        ("trait:CUSTON_OURS=required", "trait:CUSTOM_OURS"),
        ("trait:HW_CPU_X86_AVX=required", None),
        (f"traits:{SMALL}=required", f"trait:{SMALL}"),
        (f"trait:{SMALL}=requierd", "required"),
        ("resources:FGPA=1", "resources:FPGA"),
        ("resource:FPGA=1", "resources:FPGA"),
        ("accel:fuction_name=gzip", "accel:function_name"),
        ("function_name=gzip", "accel:function_name"),
        ("resources:FPGA=0", None),
        ("colour=red", None),
    ],
)
def test_a_refused_typo_gets_the_nearest_name(accel, pair, meant):
    _, _, hint = accel(f"profile create p resources:VGPU=1,{pair}", 1).partition(" Did you mean ")
    assert hint == (f"{meant}?\n" if meant else "")


def test_a_custom_name_that_is_nearly_one_of_the_fleets_gets_a_warning(accel, served):
    del served.requests[:]
    said = accel("profile create p --resource VGPU --trait CUSTOM_MDEV_SIMGPU_SMAL")

    assert f"Warning: no device offers CUSTOM_MDEV_SIMGPU_SMAL. Did you mean {SMALL}?" in said
    assert [each.path for each in served.requests] == ["/v2/device_profiles", "/v2/traits"]
    assert served.client.profile("p").groups[0]["trait:CUSTOM_MDEV_SIMGPU_SMAL"] == "required"
    assert "Warning" not in accel(f"profile create q --resource VGPU --trait {SMALL}")
    assert "Warning" not in accel("profile create r --resource CUSTOM_TPU --trait CUSTOM_NEXT_YEAR")


def test_the_name_of_another_model_or_class_is_no_typo(accel):
    other_size = "CUSTOM_MDEV_NAME_SIM_2Q"
    assert "Warning" not in accel(f"profile create p --resource VGPU --trait {other_size}")
    assert "Warning" not in accel("profile create q --resource PGPU")


def test_a_role_that_may_not_see_the_inventory_loses_only_the_suggestions(open_rig, tmp_path):
    (tmp_path / "policy.yaml").write_text('"cyborg:deployable:get_all": "!"')
    config = f"[oslo_policy]\npolicy_file = {tmp_path}/policy.yaml\n"
    with open_rig(config) as rig, ExitStack() as stack:
        env = {"ACCEL_URL": Served(rig, stack).url}
        made = invoke(f"profile create p --resource VGPU --trait {SMALL[:-1]}", env=env)
        refused = invoke("profile create q --resource FGPA", 1, env=env)

    assert "Warning" not in made
    assert "Did you mean resources:FPGA?" in refused


@pytest.mark.parametrize(
    "line",
    ["profile show", "profile delete", "explain", f"bind --instance {new_uuid()}"],
    ids=["show", "delete", "explain", "bind"],
)
def test_a_misspelt_profile_gets_the_nearest_one(accel, line):
    accel("profile create small-vgpu --resource VGPU")
    assert "Did you mean small-vgpu?" in accel(f"{line} Smal_vgpu", 7)
    assert "Did you mean" not in accel(f"{line} gzip", 7)
