"""Keys, the `accel bitstream` command, and a stand-in for Glance."""

import hashlib
import json
import threading

import webob.dec
import webob.static
from cheroot import wsgi
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ed25519
from keystoneauth1 import adapter, session, token_endpoint

from accel.cli.main import main


def command(*words, status=0, **options):
    words = ["bitstream", *map(str, words)]
    done = CliRunner().invoke(main, words, catch_exceptions=False, **options)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout) if "json" in words and not status else done.output


def new_key(path, trust_store=None, key=None, passphrase=None):
    key = key or ed25519.Ed25519PrivateKey.generate()
    cipher = pem.BestAvailableEncryption(passphrase) if passphrase else pem.NoEncryption()
    path.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, cipher))
    if trust_store:
        trust_store.mkdir(exist_ok=True)
        form = pem.PublicFormat.SubjectPublicKeyInfo
        public = key.public_key().public_bytes(pem.Encoding.PEM, form)
        (trust_store / f"{path.stem}.pem").write_bytes(public)
    return path


def stored(path, data, key=None):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    if key:
        command("sign", path, "--key", key)
    return path


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


class GlanceStandIn:
    """It has one user. `ranges` is "honoured", "ignored" or "refused", as stores differ."""

    def __init__(self, directory):
        self.directory = directory
        self.records = {}
        self.ranges = "honoured"
        self.full = False
        self.downloads = []
        self._server = wsgi.Server(("127.0.0.1", 0), webob.dec.wsgify(self._serve), numthreads=4)
        self._server.prepare()
        self.url = f"http://127.0.0.1:{self._server.bind_addr[1]}"
        self.config = f"[glance]\nauth_type = none\nendpoint_override = {self.url}\n"
        self._thread = threading.Thread(target=self._server.serve)
        self._thread.start()

    def adapter(self):
        return adapter.Adapter(
            session.Session(token_endpoint.Token(self.url, "token")), endpoint_override=self.url
        )

    def close(self):
        self._server.stop()
        self._thread.join()

    def _serve(self, request):
        match request.method, request.path_info.split("/")[3:]:
            case "POST", []:
                fields = request.json
                self.records[fields["id"]] = {"status": "queued", "visibility": "shared"} | fields
            case "GET", []:
                wanted = {(k, v) for k, v in request.GET.items() if k.endswith("name")}
                found = [each for each in self.records.values() if wanted <= each.items()]
                return webob.Response(json_body={"images": found})
            case "GET", [image]:
                return webob.Response(json_body=self.records[image])
            case "DELETE", [image]:
                del self.records[image]
            case "PUT", [image, "file"]:
                return self._upload(request, image)
            case "GET", [image, "file"]:
                self.downloads.append(request.headers.get("Range"))
                if self.ranges == "refused" and request.range:
                    return webob.Response(status=400)
                if self.ranges == "ignored":
                    request.range = None
                return webob.static.FileApp(str(self.directory / image))
        return webob.Response(status=204)

    def _upload(self, request, image):
        digest = hashlib.sha512()
        with (self.directory / image).open("wb") as file:
            for piece in iter(lambda: request.body_file_raw.read(1 << 16), b""):
                digest.update(piece)
                file.write(piece)
            facts = {"size": file.tell(), "os_hash_value": digest.hexdigest()}
        if self.full or facts["size"] != request.content_length:
            return webob.Response("Image storage media is full", status=413)
        self.records[image] |= {"status": "active", "os_hash_algo": "sha512", **facts}
        return webob.Response(status=204)
