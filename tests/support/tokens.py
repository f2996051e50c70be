"""An API with the token strategy, on a rig's ledger."""

from accel.cmd.api import application
from tests.support.api import Api

FILE_TOKEN = "secret"


def token_api(rig):
    """Start another API, as another process would be, and call it with the token file's secret."""
    path = rig.directory / "token"
    path.write_text(FILE_TOKEN)
    conf = rig.conf("controller")
    conf.set_override("auth_strategy", "token", "api")
    return Api(application(conf, rig.ledger), {"X-Auth-Token": FILE_TOKEN})


def new_token(admin, role, project="red", **fields):
    body = {"project_id": project, "role": role, **fields}
    return admin.expect(201, "POST", "/v2/tokens", body).json


def holder(api, token):
    return api.with_headers({"X-Auth-Token": token["token"]})
