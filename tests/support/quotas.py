"""Sets quotas, and binds against them."""

from tests.support.api import ADMIN

PROJECT = ADMIN["X-Project-Id"]


def set_quota(api, limits, project=PROJECT):
    return api.expect(200, "PUT", f"/v2/quotas/{project}", {"limits": limits}).json


def held(api, project=PROJECT):
    return api.get(f"/v2/quotas/{project}")["held"]


def over_quota(reply):
    """Return the reasons of a reply that must be a quota's refusal."""
    assert (reply.status, reply.json.get("code")) == (409, "over_quota"), reply.body
    return reply.json["reasons"]
