"""How /ui is served. tests/browser has what it does."""

import html
import re
import shlex
from contextlib import closing

import webob

from tests.support.processes import free_port
from tests.support.rig import Rig


def test_the_page_holds_no_data_and_may_load_nothing(rig, api):
    reply = api.with_headers({}).expect(200, "GET", "/ui")
    policy = dict(
        each.split(" ", 1) for each in reply.headers["Content-Security-Policy"].split("; ")
    )
    page = reply.body.decode()

    assert reply.headers["Content-Type"] == "text/html; charset=UTF-8"
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert re.fullmatch(r"('sha256-\S+' ?)+", policy["script-src"] + policy["style-src"])
    assert re.findall(r'(?:src|href)="(?!data:)', page) == []
    with rig.statements() as seen:
        assert api.expect(200, "GET", "/ui/").body == reply.body
    assert seen == []


def test_under_keystone_the_page_needs_no_token_and_the_map_does(open_rig):
    keystone = f"http://127.0.0.1:{free_port()}"
    config = f"""
[api]
auth_strategy = keystone
[keystone_authtoken]
auth_type = password
auth_url = {keystone}
www_authenticate_uri = {keystone}
username = accel
password = unused
"""
    with open_rig(config, hosts=()) as rig:
        as_the_page_asks = rig.api.with_headers({"X-Roles": "admin"})
        assert b"openstack token issue" in as_the_page_asks.expect(200, "GET", "/ui").body
        as_the_page_asks.expect(401, "GET", "/v2/fleet")


def test_only_a_browser_on_the_same_machine_is_told_the_token_file(tmp_path):
    directory = tmp_path / "<b>&'state"
    directory.mkdir()
    (directory / "token").write_text("the-secret")

    with closing(Rig(directory, config="[api]\nauth_strategy = token\n")) as rig:

        def page(url="http://127.0.0.1:8666", peer="127.0.0.1", headers=None):
            request = webob.Request.blank("/ui", base_url=url, remote_addr=peer, headers=headers)
            return request.get_response(rig.api.target).text

        command = html.escape(f"cat {shlex.quote(str(directory / 'token'))}")
        for local in (page(), page("http://localhost:8666"), page("http://[::1]:8666", "::1")):
            assert command in local
            assert "the-secret" not in local
        for other in (
            page(peer="192.0.2.7"),
            page("http://rebound.example:8666"),
            page("http://127.0.0.1/accelerator"),
            page(headers={"X-Forwarded-For": "192.0.2.7"}),
        ):
            assert tmp_path.name not in other
            assert "[api] token_file" in other
