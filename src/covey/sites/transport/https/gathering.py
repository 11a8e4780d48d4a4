"""One request, as the coordinator makes it: the order, the cohort, and the uploads."""

import base64
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.errors import Refusal, SiteError
from covey.core.representation import codec
from covey.core.representation.values import RuntimeValue
from covey.sites import messages
from covey.sites.fixed_point import Layout, Total
from covey.sites.keys import sha256
from covey.sites.masks import check_offer
from covey.sites.messages import CHUNK, Body
from covey.sites.protocol import SiteStage, check_finite, limit_of
from covey.sites.transport import Description, Interrupted, Reasons
from covey.sites.transport.https.exchange import Exchange, Step

_INLINE = 1 << 16  # bytes of a broadcast that goes with the order


class Gathering:
    """Gives `sites` an order. Once they have answered, `cohort` has those that are ready, and
    `absent` why the others are not."""

    def __init__(self, exchange: Exchange, order: dict[str, Any], sites: Sequence[str]) -> None:
        self._exchange, self.cohort = exchange, list(sites)
        self._order = order | {"nonce": secrets.token_hex(16)}
        self.absent: Reasons = {}

    def describe(self, least: int) -> dict[str, dict[str, Any]]:
        return self._answers(least, {}, [], lambda _, body: messages.parse(body, Description))

    def begin(self, least: int, own: Mapping[str, Any], broadcast: list[memoryview]) -> None:
        """Waits until the sites have computed a stage, and fixes the cohort."""
        chunks = list(messages.chunks(broadcast))
        size, digest = sum(each.size for each in chunks), messages.hash_of(c.hash for c in chunks)
        self._order["broadcast"] = {"size": size, "hash": digest}

        def offer(site: str, body: codec.Buffer) -> dict[str, str]:
            found = messages.parse(body, dict)
            check_offer(self._exchange.study, self._request, site, found)
            return found

        self._offers = self._answers(least, own, chunks, offer)

    def sums(self, layout: Layout) -> list[np.ndarray]:
        magnitudes = []
        if layout.scaled:
            magnitudes = self._masked("magnitudes", layout.of_magnitudes(), [])[0].tolist()
        return self._masked("sums", layout, magnitudes)

    def clear(self, site: str, site_stage: SiteStage) -> RuntimeValue:
        """Sites send in turn, so that only one such upload is in memory."""
        received, found = bytearray(), []

        def take(_: str, index: int, chunk: codec.Buffer, last: bool) -> None:
            if len(received) + len(chunk) > limit_of(site_stage.clear) or not (
                last or len(chunk) == CHUNK
            ):
                raise Refusal("The upload is larger than its type, or the limit, allows.")
            received.extend(memoryview(chunk))  # type: ignore[arg-type]
            if last:
                found.append(codec.decode(memoryview(received), site_stage.clear))
                check_finite("The upload", found[0])

        self._upload("clear", [site], [], take)
        return found[0]

    def _answers(
        self,
        least: int,
        own: Mapping[str, Any],
        broadcast: list[Body],
        read: Callable[[str, codec.Buffer], Any],
    ) -> dict[str, Any]:
        order, inline, found = json.dumps(self._order), None, {}
        if broadcast and broadcast[0].size <= _INLINE:
            inline = base64.b64encode(b"".join(broadcast[0].pieces)).decode()
        self._request = sha256(order.encode())
        if len(order) + max(map(len, map(json.dumps, own.values())), default=0) > CHUNK // 3:
            raise Refusal(
                "The question, with the values for one site, is over 1 MiB, which is the limit. "
                "Broadcast what is large."
            )

        def take(site: str, _: int, body: codec.Buffer, last: bool) -> None:
            found[site] = read(site, body if last else b"")

        def instruction(site: str) -> Body:
            return Body.json({"order": order, "own": own.get(site), "broadcast": inline})

        step = Step(self._request, "order", self.cohort, instruction, take, broadcast)
        self.absent = self._exchange.collect(step, least)
        if len(found) < least or None in self.absent.values():
            raise Interrupted(self.absent, self.cohort)
        self.cohort = [site for site in self.cohort if site in found]
        return {site: found[site] for site in self.cohort}

    def _masked(self, name: str, layout: Layout, magnitudes: list[float]) -> list[np.ndarray]:
        total = Total(layout)

        def take(_: str, index: int, chunk: codec.Buffer, last: bool) -> None:
            left = layout.nbytes - index * CHUNK
            if len(chunk) != min(left, CHUNK) or last != (left <= CHUNK):
                raise Refusal("The upload does not have the size of its type.")
            total.add(index * CHUNK, np.frombuffer(chunk, np.uint8))

        self._upload(name, self.cohort, magnitudes, take)
        if not total.is_unmasked:
            raise SiteError(
                f"The masks of {', '.join(self.cohort)} did not cancel, so there is no total. "
                "One of these sites does not follow the protocol."
            )
        return total.decode(magnitudes)

    def _upload(self, name: str, sites: list[str], magnitudes: list[float], take: Any) -> None:
        body = Body.json({"cohort": self._offers, "magnitudes": magnitudes})
        step = Step(self._request, name, sites, lambda _: body, take)
        if reasons := self._exchange.collect(step, len(sites)):
            raise Interrupted(reasons, self.cohort)
