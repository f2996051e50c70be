import io

import pytest
import requests

from accel.errors import Unavailable
from accel.openstack.service import check_status


def test_another_services_refusal_is_one_line_of_text():
    reply = requests.Response()
    reply.status_code, reply.raw = 409, io.BytesIO(b"No\r\nimage \x1b[2J")
    assert check_status(reply, "Glance", "GET /v2/images", [409]) is reply
    with pytest.raises(Unavailable) as caught:
        check_status(reply, "Glance", "GET /v2/images", [404])
    assert str(caught.value) == r"Glance answered 409 to GET /v2/images: No image \x1b[2J"
