"""Encrypts a letter to its readers, by X25519, HKDF and AES-GCM.

The content has a key of its own. Each reader's box holds that key, and what is for that reader
alone.
"""

from collections.abc import Mapping

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.core.errors import Refusal
from covey.sites.keys import derive

_NONCE = bytes(12)  # each key encrypts once
_KEY_BYTES = 32


class NotForUs(Refusal):
    """The letter is for a key that this party does not have."""


class _Envelope(msgspec.Struct, array_like=True):
    sender: bytes  # a public key for this letter alone
    boxes: dict[str, bytes]
    content: bytes


def seal(content: bytes, readers: Mapping[str, tuple[str, bytes]], context: bytes) -> bytes:
    """`readers` has each one's public key in hexadecimal, and its own part. The letter opens only
    in the same `context`."""
    private, key, boxes = X25519PrivateKey.generate(), AESGCM.generate_key(8 * _KEY_BYTES), {}
    for name, (public, own) in readers.items():
        shared = private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))
        boxes[name] = _cipher(shared, name, context).encrypt(_NONCE, key + own, None)
    sender = private.public_key().public_bytes_raw()
    return msgspec.msgpack.encode(
        _Envelope(sender, boxes, AESGCM(key).encrypt(_NONCE, content, context))
    )


def unseal(
    sealed: bytes, name: str, private: X25519PrivateKey, context: bytes
) -> tuple[bytes, bytes]:
    """The content, and this reader's own part."""
    try:
        envelope = msgspec.msgpack.decode(sealed, type=_Envelope)
        shared = private.exchange(X25519PublicKey.from_public_bytes(envelope.sender))
        box = _cipher(shared, name, context).decrypt(_NONCE, envelope.boxes[name], None)
        return AESGCM(box[:_KEY_BYTES]).decrypt(_NONCE, envelope.content, context), box[_KEY_BYTES:]
    except (InvalidTag, KeyError):
        raise NotForUs(f"It is not encrypted to the key of {name}.") from None
    except (ValueError, RecursionError):
        raise Refusal("It is no letter of covey's.") from None


def _cipher(shared: bytes, reader: str, context: bytes) -> AESGCM:
    return AESGCM(derive(shared, b"covey letter\n" + reader.encode() + b"\n" + context))
