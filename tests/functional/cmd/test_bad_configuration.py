"""A bad configuration stops a service at start, naming the file and the option."""

import re
import socket
import subprocess
import sys

import pytest
from oslo_config import cfg

from accel.agent import driver_loader
from accel.api import auth, policy
from accel.cmd import all_in_one
from accel.cmd.service import config_check
from accel.conf import loading, options
from accel.drivers.linux import LinuxHost
from accel.errors import BadConfiguration
from accel.openstack import cloud
from tests.support.processes import ROOT, run

# No broker is needed: nothing is sent before the configuration has been accepted.
BASE = "[DEFAULT]\ntransport_url = fake:/\nstate_path = {0}\n[database]\nconnection = sqlite:///{0}/db\n"


def start_embedded(tmp_path, content):
    file = tmp_path / "mine.conf"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    conf = cfg.ConfigOpts()
    all_in_one.configure(conf, tmp_path / "state $here", [file], simulate=True)
    with all_in_one.serve(conf):
        return conf


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("[api]\nport = many", "[api] port"),
        ("[api]\nport = 70000", "[api] port"),
        ("[api]\nauth_strategy = none", "[api] auth_strategy"),
        ("[api]\nauth_strategy = keystone", "[keystone_authtoken] auth_type"),
        ("[api]\nenable_ssl_api = true", "[ssl] cert_file"),
        ("[DEFAULT]\nbind_timeout = 0", "[DEFAULT] bind_timeout"),
        ("[DEFAULT]\nhost = ../up", "[DEFAULT] host"),
        ("[DEFAULT]\nheartbeat_interval = 90", "[DEFAULT] host_timeout"),
        ("[agent]\nenabled_drivers = mdev_drivr", "is mdev_driver meant?"),
        ("[agent]\nenabled_drivers =", "names no driver"),
        ("[bitstreams]\ndirectory = $nowhere", "[bitstreams] directory"),
        ("[bitstreams]\nrequire_signature = true", "[bitstreams] require_signature"),
        ("[bitstreams]\ntrust_store = absent", "[bitstreams] trust_store"),
        ("[database]\nmax_pool_size = some", "[database] max_pool_size"),
        ("[oslo_policy]\npolicy_file = absent.yaml", "[oslo_policy] policy_file"),
        ("[oslo_policy]\npolicy_file = mine.conf", "[oslo_policy] policy_file"),
        ("[api\nport = 1", "mine.conf:1"),
        ("[api]\nport = 1".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_option_is_named_with_its_file(tmp_path, content, says):
    with pytest.raises(BadConfiguration) as raised:
        start_embedded(tmp_path, content)
    assert says in str(raised.value)
    assert "mine.conf" in str(raised.value)


def test_a_port_that_is_taken_is_named(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(BadConfiguration, match="port"),
    ):
        start_embedded(tmp_path, f"[api]\nport = {taken.getsockname()[1]}")


@pytest.mark.parametrize(
    ("program", "content", "says"),
    [
        ("accel-api", "[api]\nauth_strategy = noauth\nhost_ip = 0.0.0.0", "[api] host_ip ({}:3)"),
        ("accel-api", "[api]\nauth_strategy = token", "[api] token_file"),
        ("accel-conductor", "[database]\nconnection = nonsense", "[database] connection ({}:2)"),
        ("accel-conductor", "[database]\nconnection = mysql://u:a@b:secret@127.0.0.1/d", "as %40"),
        ("accel-conductor", "[database]\nconnection = sqlite:///{}.db", "accel-manage db upgrade"),
        (
            "accel-agent",
            "[DEFAULT]\ntransport_url = x://u:secret@h/",
            "[DEFAULT] transport_url ({}:2)",
        ),
    ],
    ids=["noauth", "token", "connection", "password", "schema", "transport"],
)
def test_each_service_stops_with_one_plain_message(tmp_path, program, content, says):
    base, own = tmp_path / "base.conf", tmp_path / "own.conf"
    base.write_text(BASE.format(tmp_path))
    own.write_text(content.format(own))
    if program == "accel-api":
        assert run("accel-manage", "--config-file", base, "db", "upgrade").returncode == 0

    done = run(program, "--config-file", base, "--config-file", own)

    assert done.returncode == 1
    assert says.format(own) in done.stderr
    assert "Traceback" not in done.stderr
    assert "secret" not in done.stderr


def test_another_wsgi_server_can_load_the_application(tmp_path):
    file = tmp_path / "accel.conf"
    file.write_text(BASE.format(tmp_path) + "[api]\nauth_strategy = noauth\n")
    run("accel-manage", "--config-file", file, "db", "upgrade")
    code = (
        "from accel.wsgi import application; from webob import Request;"
        "print(Request.blank('/healthcheck').send(application))"
    )

    output = subprocess.check_output([sys.executable, "-c", code], env={"ACCEL_CONFIG_FILE": file})

    assert b'{"status": "ok"}' in output


def test_the_generated_samples_are_up_to_date():
    """If this fails, run `make samples`."""
    sample = (ROOT / "etc/accel.conf.sample").read_text()
    words = " ".join(sample.replace("\n#", " ").split())
    for _, section in (*options.list_opts(), *driver_loader.list_opts()):
        for option in section:
            assert f"\n#{option.name} =" in sample
            assert option.help in words
    rules = (ROOT / "etc/policy.yaml.sample").read_text()
    for rule in policy.list_rules():
        assert f'"{rule.name}": "{rule.check_str}"' in rules


@pytest.mark.parametrize("example", sorted(ROOT.glob("etc/examples/*.conf")), ids=lambda p: p.name)
def test_the_examples_are_read_in_full_even_with_their_suggestions(example, tmp_path):
    file = tmp_path / example.name
    file.write_text(re.sub(r"(?m)^#(?=\S)", "", example.read_text()))
    for each in (example, file):
        conf = loading.new()
        loading.parse(conf, [f"--config-file={each}"], search=False)
        if example.name not in ("cluster.conf", "openstack.conf"):  # A controller has no agent.
            assert driver_loader.load_enabled(LinuxHost(tmp_path), conf)
        assert config_check.check_files(conf) == []


def test_the_example_policy_names_only_rules_that_exist():
    conf = loading.new()
    loading.parse(conf, [f"--config-file={ROOT}/etc/examples/cluster.conf"])

    made = policy.load_enforcer(conf)

    assert (len(made.file_rules), policy.unused_rule_warnings(made)) == (2, [])


def test_the_openstack_agents_example_fetches_from_glance_alone():
    conf = loading.new()
    loading.parse(conf, [f"--config-file={ROOT}/etc/examples/openstack-agent.conf"])

    others = cloud.connect(conf)

    assert (others.placement, others.nova, cloud.uses_bitstream_directory(conf)) == (
        None,
        None,
        False,
    )


def test_the_openstack_example_shares_one_set_of_credentials():
    conf = loading.new()
    loading.parse(conf, [f"--config-file={ROOT}/etc/examples/openstack.conf"])

    others = cloud.connect(conf)
    auth.KeystoneAuth(conf).protect(None, [])

    assert None not in (others.placement, others.nova)
