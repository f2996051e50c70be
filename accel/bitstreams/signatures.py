"""Detached signatures, as text: words of the form `HEX_DIGEST:BASE64_SIGNATURE`.

What is signed is the file's digest, so an image in Glance can be checked without a download.
There is a word for each SHA-2 hash, because each Glance chooses its own.
"""

import base64
import os
import re
from collections.abc import Iterable
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

from accel.errors import Invalid

SUFFIX = ".sig"
MAX_TEXT = 16384
MAX_PEM = 65536
WORD = re.compile(r"([0-9a-f]{64,128}):([A-Za-z0-9+/]+={0,2})")
HASHES = {32: hashes.SHA256(), 48: hashes.SHA384(), 64: hashes.SHA512()}
ACCEPTED_KEYS = (
    "an Ed25519 key, an ECDSA key of 256 bits or more, or an RSA key of 2048 bits or more"
)

PrivateKey = ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ed25519.Ed25519PublicKey | ec.EllipticCurvePublicKey | rsa.RSAPublicKey


class NeedsPassphrase(Invalid):
    """The private key is encrypted, and no passphrase was given."""


def sign(key: PrivateKey, digests: Iterable[str]) -> str:
    """Return the text of a signature file, with one line for each of a file's hex digests."""
    words = []
    for digest in digests:
        raw = bytes.fromhex(digest)
        hashed = utils.Prehashed(HASHES[len(raw)])
        if isinstance(key, rsa.RSAPrivateKey):
            signature = key.sign(raw, padding.PKCS1v15(), hashed)
        elif isinstance(key, ec.EllipticCurvePrivateKey):
            signature = key.sign(raw, ec.ECDSA(hashed))
        else:
            signature = key.sign(raw)
        words.append(f"{digest}:{base64.b64encode(signature).decode()}\n")
    return "".join(words)


def is_signed_by(key: PublicKey, digest: str, signature: str) -> bool:
    """Return whether `signature`, in base64, is this key's signature of the hex digest."""
    try:
        raw, signed = bytes.fromhex(digest), base64.b64decode(signature, validate=True)
        hashed = utils.Prehashed(HASHES[len(raw)])
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signed, raw, padding.PKCS1v15(), hashed)
        elif isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signed, raw, ec.ECDSA(hashed))
        else:
            key.verify(signed, raw)
    except (InvalidSignature, ValueError, KeyError):
        return False
    return True


def select_signature(text: str | None, image_id: str, digest: str) -> str:
    """Return the signature of this digest from a signature file's text, or "" if there is none.

    Raise Invalid if the text is malformed, or is for another file. Nothing is verified yet.
    """
    if text is None:
        return ""
    words = [WORD.fullmatch(word) for word in text.split()] if len(text) <= MAX_TEXT else []
    if not words or not all(words):
        raise Invalid(
            f"The signature of bitstream {image_id!r} is not in the form that "
            "`accel bitstream sign` writes."
        )
    signed = {word[1]: word[2] for word in words if word}
    if len(digest) not in map(len, signed):
        raise Invalid(f"The signature of bitstream {image_id!r} lacks its SHA-{4 * len(digest)}.")
    if digest not in signed:
        raise Invalid(
            f"Bitstream {image_id!r} does not match its signature: it is not the file that was "
            "signed."
        )
    return signed[digest]


def path_for(bitstream: Path) -> Path:
    """Return the path of a bitstream's signature file."""
    return bitstream.with_name(bitstream.name + SUFFIX)


def read_signature_file(bitstream: Path) -> str | None:
    """Return the text of a bitstream's signature file, or None if there is no such file.

    Raise Invalid if it cannot be read: that must not count as unsigned.
    """
    path = path_for(bitstream)
    if not os.path.lexists(path):
        return None
    return _read(path, MAX_TEXT + 1).decode("utf-8-sig", "replace")


def load_private_key(path: Path, passphrase: str | None = None) -> PrivateKey:
    """Read a private key in PEM. Raise Invalid if it is damaged, locked or too weak."""
    pem = _read(path, MAX_PEM)
    encrypted = b"ENCRYPTED" in pem
    if encrypted and not passphrase:
        raise NeedsPassphrase(f"{path.name} needs a passphrase.")
    secret = passphrase.encode() if passphrase and encrypted else None
    try:
        key = serialization.load_pem_private_key(pem, secret)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        doubt = ", or the passphrase is wrong" if encrypted else ""
        raise Invalid(f"{path.name} is not a private key in PEM{doubt}.") from None
    if not (isinstance(key, PrivateKey) and _is_strong_enough(key.public_key())):
        raise Invalid(f"{path.name} is not {ACCEPTED_KEYS}.")
    return key


def load_public_keys(path: Path) -> list[PublicKey]:
    """Read all the public keys in a PEM file. Raise Invalid if any is damaged or too weak."""
    blocks = re.findall(
        rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----", _read(path, MAX_PEM)
    )
    if not blocks:
        raise Invalid(f"{path.name} holds no public key in PEM.")
    keys = []
    for block in blocks:
        try:
            key = serialization.load_pem_public_key(block)
        except (ValueError, UnsupportedAlgorithm):
            raise Invalid(f"{path.name} holds a damaged public key.") from None
        if not (isinstance(key, PublicKey) and _is_strong_enough(key)):
            raise Invalid(f"{path.name} is not {ACCEPTED_KEYS}.")
        keys.append(key)
    return keys


def _is_strong_enough(key: PublicKey) -> bool:
    if isinstance(key, ed25519.Ed25519PublicKey):
        return True
    return key.key_size >= (2048 if isinstance(key, rsa.RSAPublicKey) else 256)


def _read(path: Path, max_bytes: int) -> bytes:
    """Return up to `max_bytes` of a regular file. Raise Invalid if it cannot be read."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe could block for good.
            raise Invalid(f"{path.name} is not a regular file.")
        with path.open("rb") as file:
            return file.read(max_bytes)
    except OSError as error:
        raise Invalid(f"{path.name} cannot be read: {error.strerror}.") from error
