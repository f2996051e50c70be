"""What the operator demands of a bitstream. The API and each agent apply their own."""

from dataclasses import dataclass
from pathlib import Path

from oslo_config import cfg

from accel.bitstreams import signatures
from accel.conf import loading
from accel.errors import Invalid
from accel.model.hardware import Image


@dataclass(frozen=True)
class Rules:
    """The limit on a bitstream's size, and the policy on its signature."""

    max_bytes: int | None = None
    trust_store: Path | None = None
    require_signature: bool = False

    def check_size(self, image_id: str, size: int) -> None:
        """Raise Invalid if a bitstream is larger than the limit."""
        if self.max_bytes is not None and size > self.max_bytes:
            raise Invalid(
                f"Bitstream {image_id!r} has {size} bytes, and [bitstreams] max_size_mb "
                f"allows {self.max_bytes}."
            )

    def check_signature(self, image: Image) -> None:
        """Raise Invalid if a required signature is missing, or no trusted key made the given one.

        The signature covers `image.digest`, which the caller must still compare with the file.
        """
        if not image.signature:
            if self.require_signature:
                raise Invalid(
                    f"Bitstream {image.id!r} is unsigned, and a signature is required; "
                    "see `accel bitstream sign`."
                )
            return
        keys, faults = self._load_trusted_keys()
        if not any(signatures.is_signed_by(key, image.digest, image.signature) for key in keys):
            refusal = f"The signature of bitstream {image.id!r} is not from a trusted key."
            raise Invalid(" ".join([refusal, *faults[:5]]))

    def _load_trusted_keys(self) -> tuple[list[signatures.PublicKey], list[str]]:
        """Return the trust store's keys, and what is wrong with the store.

        It is read each time, so that removing a key takes effect at once.
        """
        if self.trust_store is None:
            return [], ["[bitstreams] trust_store is not set."]
        try:
            paths = sorted(p for p in self.trust_store.iterdir() if p.suffix in (".pem", ".pub"))
        except OSError as error:
            return [], [f"The trust store cannot be read: {error.strerror}."]
        if not paths:
            return [], ["The trust store has no *.pem or *.pub file."]
        keys, faults = [], []
        for path in paths:
            try:
                keys += signatures.load_public_keys(path)
            except Invalid as error:
                faults.append(f"In the trust store, {error}")
        return keys, faults


def from_config(conf: cfg.ConfigOpts) -> Rules:
    """Return the rules that the `[bitstreams]` options set, after checking those options."""
    options = conf.bitstreams
    store = Path(options.trust_store) if options.trust_store else None
    if options.require_signature and not store:
        raise loading.bad_option(conf, "bitstreams", "require_signature", "it needs trust_store")
    if store and not store.is_dir():
        raise loading.bad_option(conf, "bitstreams", "trust_store", f"{store} is not a directory")
    return Rules(options.max_size_mb << 20, store, options.require_signature)
