"""How /ui is served. tests/browser has what it does."""

import re

from tests.support.processes import free_port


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
        assert b"<title>accel fleet" in as_the_page_asks.expect(200, "GET", "/ui").body
        as_the_page_asks.expect(401, "GET", "/v2/fleet")
