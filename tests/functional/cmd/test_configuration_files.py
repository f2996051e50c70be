"""Files as people save them mean what clean ones do, and nothing in them is ignored in silence."""

import re
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
from oslo_config import cfg
from webob import Request

from accel.agent import driver_loader
from accel.api import auth, policy
from accel.cmd.service import config_check
from accel.cmd.service.known_options import KnownOptions
from accel.conf import ini, loading, options
from accel.drivers.linux import LinuxHost
from accel.errors import BadConfiguration
from tests.support.processes import ROOT, Serve, run

CLEAN = """\
[DEFAULT]
state_path = /srv/my accel
# The API.
[api]
port = 7000
auth_strategy = noauth
[agent]
enabled_drivers = mdev_driver, fake_driver
[mdev]
types = mtty-1, mtty-2
"""
CYBORG = """\
[DEFAULT]
transport_url = rabbit://openstack:pw@controller:5672/
use_syslog = False
debug = True
thread_pool_size = 10
rpc_response_timeout = 90
graceful_shutdown_timeout = 30
[api]
api_paste_config = /etc/cyborg/api-paste.ini
[agent]
enabled_drivers = nvidia_gpu_driver, intel_nic_driver
resource_provider_startup_retries = 3
[database]
connection = mysql+pymysql://cyborg:pw@controller/cyborg
mysql_engine = InnoDB
[gpu_devices]
enabled_vgpu_types = nvidia-35, A2-4Q
[vgpu_A2-4Q]
device_addresses = 0000:84:00.0
[nic_devices]
enabled_nic_types = x710_static
[x710_static]
physical_device_mappings = physnet1:eth2|eth3
[pci]
passthrough_whitelist = {"vendor_id": "10de"}
passthrough_whitelist = {"vendor_id": "8086"}
[keystone_authtoken]
memcached_servers = localhost:11211
auth_type = password
auth_url = https://controller/identity
user_name = cyborg
password = pw
project_domain_name = Default
[placement]
auth_section = ours
valid_interfaces = internal
[ours]
auth_type = v3applicationcredential
application_credential_secret = pw
[service_user]
send_service_user_token = true
[oslo_messaging_rabbit]
rabbit_quorum_queue = true
[oslo_messaging_notifications]
driver = messagingv2
[oslo_policy]
enforce_new_defaults = true
[oslo_middleware]
enable_proxy_headers_parsing = true
[accel_privileged]
helper_command = doas /opt/accel/bin/accel-privsep
"""


@pytest.fixture
def load(tmp_path):
    def loaded(*contents):
        files = [tmp_path / name for name in ("a.conf", "b.conf")[: len(contents)]]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        conf = loading.new()
        loading.parse(conf, [f"--config-file={file}" for file in files], search=False)
        return conf

    return loaded


@pytest.fixture
def remarks(load, tmp_path):
    def texts(*contents):
        found = config_check.check_files(load(*contents))
        return [each.text.replace(f"{tmp_path}/", "") for each in found if each.is_mistake]

    return texts


def each_line(pattern, replacement):
    return re.sub(pattern, replacement, CLEAN, flags=re.M)


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": f"\ufeff{CLEAN}",
    "no final newline": CLEAN.rstrip(),
    "all indented": each_line("^", "  "),
    "options indented": each_line(r"^(?=[a-z#])", "\t"),
    "some indented": each_line(r"^(?=auth|#|\[agent)", "    "),
    "no spaces, one indented": each_line("^auth", " auth").replace(" = ", "="),
    "wide": each_line(r"\[(.*)\]", r"[ \1 ] ").replace(" = ", "\t=\u00a0 "),
    "colons": CLEAN.replace(" = ", ": "),
    "capitals": each_line(r"^[^=\n]*|noauth|\w+_driver\b", lambda found: found[0].upper()),
    "small letters": CLEAN.lower(),
    "hyphens": CLEAN.replace("state_path", "state-path"),
    "quotes": each_line("= (.*)", r'= "\1"'),
    "curly quotes": each_line("= (.*)", "= \u201c\\1\u201d"),
    "quoted items": CLEAN.replace("mtty-1, mtty-2", "'mtty-1', 'mtty-2'"),
    "comments": each_line("(?<=.)$", "  # it's so"),
    "quotes and comments": each_line("= (.*)", r'= "\1" ; so'),
    "continued": CLEAN.replace("types = mtty-1, ", "types =\n  mtty-1,  # small\n  # and\n  "),
    "repeated": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_means_the_same_however_it_was_saved(load, tmp_path, form):
    conf = load(SAVED[form])

    drivers = driver_loader.load_enabled(LinuxHost(tmp_path), conf)

    assert list(drivers) == ["mdev_driver", "fake_driver"]
    assert (conf.state_path, conf.mdev.types) == ("/srv/my accel", ["mtty-1", "mtty-2"])
    assert (conf.api.port, conf.api.auth_strategy) == (7000, "noauth")
    assert config_check.check_files(conf) == []


@pytest.mark.parametrize(
    "text",
    [
        CYBORG.replace("A2-4Q]", "a2-4q]"),
        re.sub(r"(?m)^#(?=\w+ =)", "", (ROOT / "etc/accel.conf.sample").read_text()),
        "[DEFAULT]\ndefault_log_levels = a=WARN,\n  b=INFO,\n  c=INFO\n",
        '[pci]\ndevice_spec = {"address": "a #b",\n  "vendor_id": "10de"}\n',
        "[nova]\npassword = #a;b#c\n[glance]\npassword = 'a # b'\n[placement]\npassword = 'a'b'\n",
        "[nova]\ntoken = #a\npassword = 'a','b'\n[glance]\naccess_token = ;a\n",
        '[DEFAULT]\ninstance_format = "%(uuid)s # "\nlog_date_format = "%F","%T"\n',
        "[x710]\nphysical_device_mappings = physnet1: eth2,\n  physnet2: eth3\n",
    ],
    ids=["cyborg", "sample", "levels", "json", "passwords", "tokens", "formats", "mappings"],
)
def test_what_oslo_config_reads_well_is_read_the_same(tmp_path, text):
    file, theirs, ours = tmp_path / "a.conf", {}, {}
    file.write_text(text)

    ini.Parser.__base__(str(file), theirs).parse()
    ini.Parser(str(file), ours).parse()

    assert ours == {section: values for section, values in theirs.items() if values}


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (CLEAN.encode("utf-16"), "a.conf:1: it is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "a.conf:1: it is not UTF-8"),
        (CLEAN.replace("The", "Th\xe9").encode("latin-1"), "a.conf:3: it is not UTF-8"),
        ("port = 1", "a.conf:1: an option needs a section"),
        ("[api]\n\n[nova]\npassword hunter2", "a.conf:4: a line must be"),
        ("[nova]\npassword = hunter2 #1", "a.conf:2: a comment may or may not follow password"),
        ("[api]\nport\u200b = 1", r"a.conf:2: the name holds the invisible character '\u200b'"),
        ("[api]\nport = 1\n\nport = x", "a.conf:4): invalid literal"),
        ("[nova]\npassword hunter2==", "a.conf:2: a line must be"),
        (
            "[keystone_authtoken]\npassword = a$hunter2",
            "a.conf:2): a $ in it names no option; write $$",
        ),
        (
            "[DEFAULT]\ntransport_url = rabbit://u:a$hunter2.b@h/",
            "a.conf:2): a $ in it names no option",
        ),
        ("[DEFAULT]\ntransport_url = rabbit://u:a #hunter2@h/", "may or may not follow"),
        ("[DEFAULT]\nstate_path = /srv/disk #1", "may or may not follow state_path"),
        ("[DEFAULT]\nlogging_default_format_string = %(name)s ; %(message)s", "may or may not"),
        ("[accel_privileged]\nhelper_command = a ; b", "may or may not follow helper_command"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_cannot_be_read_is_refused_by_line(load, content, says):
    with pytest.raises(BadConfiguration, match=re.escape(says)) as raised:
        load(content)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("[agent]\nenabled_driver = x", "is enabled_drivers meant?"),
        ("[agent]\nenabled_drivers = mdev_drivr", "is mdev_driver meant?"),
        ("[agnet]\nsimulate = true", "no such section; is [agent] meant?"),
        ("[DEFUALT]\ndebug = true", "is [DEFAULT] meant?"),
        ("[other]\na = b", "there is no such section."),
        ("[api]\ncolour = blue", "there is no such option."),
        ("[DEFAULT]\nenabled_drivers = fake_driver", "it belongs in [agent]."),
        ("[api]\ntransport_url = x", "it belongs in [DEFAULT] or"),
        ("[agent]\nparents = x", "it belongs in [mdev]."),
        ("[mdev]\ntype = x", "is types meant?"),
        ("[mdevs]\ntypes = x", "is [mdev] meant?"),
        ("[vgpu_nvidia-35]\ndevice_addresses = x", "enabled_vgpu_types does not name"),
        ("[x710]\nphysical_device_mappings = x", "enabled_nic_types does not name"),
        ("[database]\nconection = x", "is connection meant?"),
        ("[oslo_messaging_rabbit]\nssl_ca = x", "is ssl_ca_file meant?"),
        ("[nova]\npasword = x\nauth_type = password", "is password meant?"),
        ("[nova]\nproject_name = x", "no auth_type that reads it"),
        ("[api]\nport = 1\nPort = 2", "line 3 sets it again"),
        ("[mdev]\ntypes = a\n  b", "no comma between them"),
    ],
    ids=lambda value: value.replace("\n", " ") if "\n" in value else "",
)
def test_a_mistake_is_reported_with_its_line(remarks, content, says):
    (text,) = remarks(content)
    assert "(a.conf:2)" in text
    assert says in text


def test_a_secret_on_a_line_of_its_own_is_not_taken_for_an_option(remarks):
    assert remarks("[nova]\nauth_type = password\npassword =\n  hunter2==") == []


@pytest.mark.parametrize(
    "value", ["a$$b", r"a\$b", "a$1$", "$host", "${api.port}", "${nova.password}", "$username"]
)
def test_a_secret_may_hold_the_sign_or_refer_to_an_option(load, value):
    conf = load(f"[nova]\npassword = a\n[glance]\nusername = a\nsecret = {value}")
    assert loading.settings(conf)[-1].value == value


def test_a_third_partys_option_may_have_capitals(load):
    conf = load("[theirs]\nmaxVFs = 2\nmaxVFs = 3\nNAME = a")
    option = cfg.MultiStrOpt("maxVFs")
    conf.register_opts([option, cfg.StrOpt("name")], "theirs")

    assert (conf.theirs.maxVFs, conf.theirs.name) == (["2", "3"], "a")
    with patch.object(options, "list_opts", lambda: [("theirs", [option, cfg.StrOpt("name")])]):
        assert config_check.check_files(conf) == []


def test_a_misspelt_driver_stops_an_agent(load, tmp_path):
    with pytest.raises(BadConfiguration, match=r"a.conf:2\).*is mdev_driver meant\?$"):
        driver_loader.load_enabled(
            LinuxHost(tmp_path), load("[agent]\nenabled_drivers = mdev_drivr")
        )


def test_a_later_file_may_override_an_earlier_one(remarks):
    assert remarks("[api]\nport = 1", "[api]\nport = 2") == []


def test_cyborgs_file_gets_one_notice_and_no_warning(load):
    (notice,) = config_check.check_files(load(CYBORG))

    assert not notice.is_mistake
    assert re.findall(r"\] (\w+)", notice.text) == [
        "thread_pool_size",
        "api_paste_config",
        "resource_provider_startup_retries",
        "mysql_engine",
        "send_service_user_token",
    ]


def test_every_option_of_the_sample_is_known():
    words, section = KnownOptions([]), None
    sample = (ROOT / "etc/accel.conf.sample").read_text()
    for heading, name in re.findall(r"(?m)^\[(.*)\]|^#(\w+) =", sample):
        section = heading or section
        assert heading or words.find(section, name), f"[{section}] {name}"


def test_a_directory_that_was_found_by_itself_is_proofread_and_read_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / ".accel/accel.conf.d").mkdir(parents=True)
    (folder / "more.conf").write_text("[api]\nport = 1\nthreads = 5\nprot = 3")
    (tmp_path / "named.conf").write_text("[api]\nport = 2")
    conf = loading.new()
    loading.parse(conf, [f"--config-file={tmp_path}/named.conf"])

    for each in (conf, loading.read_again(conf)):
        assert (each.api.port, each.api.threads) == (2, 5)
        assert "more.conf:4" in config_check.check_files(each)[0].text


def test_an_agents_own_file_imports_no_other_services_libraries():
    code = (
        "import sys; from accel.cmd.service import config_check; from accel.conf import loading;"
        "conf = loading.new(); loading.parse(conf, sys.argv[1:]); config_check.check_files(conf);"
        "print(*sys.modules)"
    )
    file = f"--config-file={ROOT}/etc/examples/openstack-agent.conf"

    modules = subprocess.check_output([sys.executable, "-c", code, file], text=True).split()

    assert not {"keystonemiddleware", "oslo_db", "oslo_policy", "accel.drivers.nvidia"} & {*modules}


@pytest.mark.parametrize(
    "command",
    ["accel-api", "accel-conductor", "accel-agent", "accel-manage db version", "accel discover"],
)
def test_each_command_reports_a_mistake_even_if_it_then_fails(tmp_path, command):
    file = tmp_path / "a.conf"
    file.write_text("[database]\nconection = x\n[DEFAULT]\ntransport_url = none")
    program, *rest = command.split()
    option = f"--config-file={file}"
    if program == "accel":
        done = run(program, *rest, option, "--sysfs-root", tmp_path)
    else:
        done = run(program, option, *rest)

    assert done.returncode
    said = done.stderr if rest else done.stdout
    assert f"[database] conection ({file}:2) is ignored" in said


def test_serve_reports_a_mistake_at_start_and_on_reload(tmp_path):
    serve = Serve(tmp_path, "--simulate", config="\ufeff[Mdev]\r\n  type = x\r\n")
    try:
        serve.wait_for("is types meant?")
        (tmp_path / "accel.conf").write_text("[mdev]\nparent = x")
        serve.child.send_signal(signal.SIGHUP)
        serve.wait_for("is parents meant?")
    finally:
        serve.kill()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_and_a_policy_are_read_as_saved_or_refused(load, tmp_path, encoding):
    (tmp_path / "token").write_text(" s3cret \r\n", encoding)
    (tmp_path / "policy.yaml").write_text('"cyborg:arq:create": "!"\r\n# So.\r\n', encoding)
    conf = load(f"[api]\ntoken_file = {tmp_path}/token")

    if encoding == "utf-16":
        for reader, name in {
            auth.TokenAuth: "token_file",
            policy.load_enforcer: "policy.yaml",
        }.items():
            with pytest.raises(BadConfiguration, match=f"{name}.*(utf|UTF)-8"):
                reader(conf)
    else:
        assert auth.TokenAuth(conf).identify(Request.blank("/", headers={"X-Auth-Token": "s3cret"}))
        assert str(policy.load_enforcer(conf).rules["cyborg:arq:create"]) == "!"


@pytest.mark.parametrize("value", ["!!bool foo", "!!timestamp foo", "!!int ''"])
def test_a_policy_whose_yaml_tag_does_not_suit_its_value_is_refused(load, tmp_path, value):
    (tmp_path / "policy.yaml").write_text(f"x: {value}")
    with pytest.raises(BadConfiguration, match=r"policy\.yaml is not a mapping of rule names"):
        policy.load_enforcer(load(""))
