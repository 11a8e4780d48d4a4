"""A party's keys. NAME.key is private, and NAME.pub is sent round.

The private file has a line with its version and name, and two keys in PEM: one on P-256, for TLS,
which only a coordinator uses, and one on Ed25519, which signs messages.
"""

import base64
import datetime
import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, x25519
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.core.errors import ExistingFileError, InputError, warn
from covey.formats import Format, PathLike

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_FORMAT = Format("covey key", 1, str)
_PRIVATE, _PUBLIC = (f"covey-{kind}-key-{_FORMAT.version}" for kind in ("private", "public"))
_LARGEST_FILE = 4096
_PEM = serialization.Encoding.PEM


def sha256(*parts: bytes | memoryview) -> str:
    hasher = hashes.Hash(hashes.SHA256())
    for part in parts:
        hasher.update(part)
    return hasher.finalize().hex()


def derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, purpose).derive(secret)


class Party(NamedTuple):
    """A name, and a public key in base64."""

    name: str
    key: str

    @classmethod
    def read(cls, path: PathLike) -> Self:
        words = _text_of(path).split()
        if words[:1] == [_PRIVATE]:
            raise InputError(f"{path} is a private key, which stays with its owner. Give the .pub.")
        if len(words) != 3 or words[0] != _PUBLIC or not cls(words[2], words[1]).is_valid:
            raise InputError(f"{path} is no public key of this covey. `covey keygen` makes one.")
        return cls(words[2], words[1])

    @property
    def is_valid(self) -> bool:
        return bool(NAME.fullmatch(self.name) and re.fullmatch(r"[A-Za-z0-9+/]{43}=", self.key))

    def signed(self, message: bytes, signature: bytes) -> bool:
        key = ed25519.Ed25519PublicKey.from_public_bytes(base64.b64decode(self.key))
        try:
            key.verify(signature, message)
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True, repr=False)
class Key:
    path: Path
    party: Party
    _tls: ec.EllipticCurvePrivateKey
    _signing: ed25519.Ed25519PrivateKey

    @classmethod
    def read(cls, path: PathLike) -> Self:
        first, *blocks = re.split("(?=-----BEGIN)", _text_of(path))
        words = first.split()
        try:
            tls, signing = (serialization.load_pem_private_key(b.encode(), None) for b in blocks)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            tls = signing = None  # type: ignore[assignment]
        if not (
            len(words) == 2
            and words[0] == _PRIVATE
            and isinstance(tls, ec.EllipticCurvePrivateKey)
            and isinstance(signing, ed25519.Ed25519PrivateKey)
        ):
            raise InputError(
                f"{path} is no private key of this covey. Give the .key that `covey keygen` made."
            )
        if os.name == "posix" and os.stat(path).st_mode & 0o006:
            warn(f"Every user of this machine can read {path}. Protect it: chmod 600.")
        return cls(Path(path), _party(words[1], signing), tls, signing)

    def sign(self, message: bytes) -> bytes:
        return self._signing.sign(message)

    def secret(self, purpose: bytes) -> bytes:
        return derive(self._signing.private_bytes_raw(), purpose)

    def mailbox_key(self) -> x25519.X25519PrivateKey:
        """That to which a coordinator's letters in a mailbox are encrypted."""
        return x25519.X25519PrivateKey.from_private_bytes(self.secret(b"covey mailbox"))

    def certificate(self, host: str) -> bytes:
        """For TLS at this host, for ten years. It is signed by itself, and can sign no other."""
        try:
            address: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            address = x509.DNSName(host)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, self.party.name)])
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        public, serial = self._tls.public_key(), x509.random_serial_number()
        return (
            x509.CertificateBuilder(name, name, public, serial, now - day, now + 3650 * day)
            .add_extension(x509.SubjectAlternativeName([address]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .sign(self._tls, hashes.SHA256())
            .public_bytes(_PEM)
        )


def keygen(name: PathLike) -> tuple[Path, Path]:
    """Writes NAME.key, which only its owner can read, and NAME.pub. Returns their paths."""
    base = Path(name)
    if not NAME.fullmatch(base.name):
        raise InputError(
            f"A name is up to 63 letters, digits and marks of _.- in ASCII, not {base.name!r}."
        )
    private, public = (base.with_name(base.name + suffix) for suffix in (".key", ".pub"))
    for path in filter(os.path.lexists, (private, public)):
        raise ExistingFileError(f"{path} exists, and keys are never overwritten. Use another name.")
    signing = ed25519.Ed25519PrivateKey.generate()
    form = _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    blocks = [
        key.private_bytes(*form) for key in (ec.generate_private_key(ec.SECP256R1()), signing)
    ]
    with open(private, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.writelines([f"{_PRIVATE} {base.name}\n".encode(), *blocks])
    with public.open("x", encoding="ascii") as text:
        text.write(f"{_PUBLIC} {_party(base.name, signing).key} {base.name}\n")
    return private, public


def _party(name: str, key: ed25519.Ed25519PrivateKey) -> Party:
    return Party(name, base64.b64encode(key.public_key().public_bytes_raw()).decode())


def _text_of(path: PathLike) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_LARGEST_FILE)
    if stated := re.match(r"\s*covey-\w+-key-([0-9]{1,9})\s", text):
        _FORMAT.check_version(int(stated[1]), path)
    return text
