"""Guards accel's override of a private method of oslo.messaging, without a broker."""

import inspect
from contextlib import closing
from unittest.mock import Mock

from oslo_messaging._drivers.impl_fake import FakeDriver

from accel.conf import loading
from accel.model.messages import Resync
from accel.rpc import amqp


def test_a_cast_reaches_the_driver_with_the_host_timeout_as_its_expiry(tmp_path, monkeypatch):
    file, conf = tmp_path / "accel.conf", loading.new()
    file.write_text("[DEFAULT]\ntransport_url = fake:/\nhost_timeout = 77\n")
    loading.parse(conf, [f"--config-file={file}"], search=False)
    signature, send = inspect.signature(FakeDriver.send), Mock()
    monkeypatch.setattr(FakeDriver, "send", send)

    with closing(amqp.AmqpTransport(conf)) as transport:
        transport.to_agent("one", Resync(1))

    given = signature.bind(None, *send.call_args.args, **send.call_args.kwargs).arguments
    assert (given["timeout"], given["wait_for_reply"]) == (77, None)
