"""Each command refuses what a later release has stored, and leaves it as it is."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.processes import BIN

SCHEMA_USERS = {
    "api": ["accel-api"],
    "conductor": ["accel-conductor"],
    "manage": ["accel-manage", "db", "upgrade"],
    "status": ["accel-status", "upgrade", "check"],
    "serve": ["accel", "serve"],
    "wsgi": [],
}


def refusal(rig, command):
    file = rig.directory / "later.conf"
    file.write_text(
        f"[DEFAULT]\nhost = one\nstate_path = {rig.directory}\ntransport_url = fake:/\n"
        f"[database]\nconnection = sqlite:///{rig.directory}/accel.db\n"
        "[api]\nauth_strategy = noauth\nport = 0\n[agent]\nsimulate = true\n"
    )
    if not command:
        line = [sys.executable, "-c", "import accel.wsgi"]
    elif command[0] == "accel":
        line = [BIN / "accel", "serve", "--config-file", file, "--state-dir", rig.directory]
    else:
        line = [BIN / command[0], "--config-file", file, *command[1:]]
    env = {"ACCEL_CONFIG_FILE": file, "COLUMNS": "500"}
    done = subprocess.run(line, capture_output=True, text=True, env=env, timeout=170)
    assert done.returncode
    assert "Traceback" not in done.stderr or not command
    return " ".join((done.stdout + done.stderr).replace("|", "").split())


@pytest.mark.parametrize("user", SCHEMA_USERS)
def test_a_later_schema_is_refused(rig, user):
    rig.stop_agent()
    with closing(sqlite3.connect(rig.directory / "accel.db", isolation_level=None)) as database:
        database.execute("UPDATE accel_version SET version_num = '999'")
        before = list(database.iterdump())

        assert "has schema 999, which is newer" in refusal(rig, SCHEMA_USERS[user])

        assert list(database.iterdump()) == before


def test_a_later_journal_is_refused(rig):
    rig.stop_agent()
    files = sorted(rig.directory.glob("agents/one/journal/*"))
    files[-1].write_text(json.dumps({"version": 2, "all": "different"}))
    before = [file.read_bytes() for file in files]

    assert "upgrade this agent" in refusal(rig, ["accel-agent"])

    assert [file.read_bytes() for file in files] == before
