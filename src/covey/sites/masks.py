"""Pairwise masks, as in Bonawitz et al., "Practical secure aggregation" (2017), without recovery
from dropouts: if a site of the cohort is lost, the stage starts again with new keys.

Each pair of sites agrees on a key by X25519 and HKDF, and expands it with AES-CTR. One of them adds
that stream to its upload and the other subtracts it.
"""

import json
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from covey.core.errors import Refusal
from covey.queries.policy import FEWEST_SITES
from covey.sites.fixed_point import Mask
from covey.sites.keys import Key, derive
from covey.sites.messages import checked, quoted
from covey.sites.studies.study import Study

Cohort = Mapping[str, Mapping[str, str]]  # each site's offer


class _Offer(TypedDict):
    key: str
    signature: str


class Masks:
    """A site's fresh key for one request, and its `offer` of the public half to the others. In a
    mailbox the key was made a visit earlier, and is given as `private`."""

    def __init__(
        self, study: Study, key: Key, request: str, private: X25519PrivateKey | None = None
    ) -> None:
        self._study, self._name, self._request = study, key.party.name, request
        self._private = private or X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw().hex()
        signature = key.sign(_statement(study, request, self._name, public))
        self.offer = {"key": public, "signature": signature.hex()}

    def among(self, cohort: Cohort, *context: object) -> Mask:
        """The masks for a checked cohort. They differ with anything in the `context`."""
        if cohort[self._name] != self.offer:
            raise Refusal("The cohort does not have the key that this site offered.")
        bound = ["covey mask", self._study.digest, self._request, cohort, context]
        purpose, streams = json.dumps(bound, sort_keys=True).encode(), []
        for name in cohort.keys() - {self._name}:
            theirs = X25519PublicKey.from_public_bytes(bytes.fromhex(cohort[name]["key"]))
            key = derive(self._private.exchange(theirs), purpose)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
            streams.append((stream, np.add if self._name < name else np.subtract))

        def mask(numbers: np.ndarray) -> None:
            flat, dtype = numbers.reshape(-1), np.dtype("u8" if numbers.ndim == 1 else "u4")
            zeros = bytes(flat.size * dtype.itemsize)
            drawn = np.empty(len(zeros) + 16, np.uint8)
            for stream, apply in streams:
                stream.update_into(zeros, drawn.data)
                apply(flat, drawn[:-16].view(dtype), out=flat)

        return mask


def check_cohort(study: Study, request: str, cohort: Cohort) -> None:
    """Refuses a cohort that is too small, or that its sites have not joined for this request."""
    if len(cohort) < (least := max(study.rules.quorum, FEWEST_SITES)):
        raise Refusal(f"A cohort of {len(cohort)} is too small: the study needs {least} sites.")
    for name, offer in cohort.items():
        check_offer(study, request, name, offer)


def check_offer(study: Study, request: str, name: str, offer: Mapping[str, str]) -> None:
    checked(offer, _Offer)
    try:
        statement = _statement(study, request, name, offer["key"])
        signed = study.sites[name].signed(statement, bytes.fromhex(offer["signature"]))
    except (KeyError, ValueError):
        signed = False
    if not signed or len(offer["key"]) != 64:
        raise Refusal(f"The key for {quoted(name)} is not one that it signed for this request.")


def _statement(study: Study, request: str, name: str, public: str) -> bytes:
    return json.dumps(["covey offer", study.digest, request, name, public]).encode()
