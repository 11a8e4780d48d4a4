"""A site's uploads for the requests of one round."""

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from covey.core import entropy
from covey.core.errors import Refusal
from covey.core.representation import codec
from covey.formats import files
from covey.queries.rounds import watching
from covey.sites import messages, protocol
from covey.sites.failures import declined
from covey.sites.fixed_point import Layout
from covey.sites.keys import Key, sha256
from covey.sites.masks import Masks
from covey.sites.review.own_part import OwnPart
from covey.sites.state import Lost
from covey.sites.transport.mailbox.letters import LARGEST, Order, Request, Upload
from covey.sites.work import Uploads, Work


class _Stage(msgspec.Struct):
    """One that has been answered. The call's next stage comes at another visit, and runs it
    again."""

    order: dict[str, Any]
    own: dict[str, Any]
    broadcast: bytes


class Answers:
    """For the order whose hash is `letter`. `records` has the audit log's entries for the uploads,
    and `shown` the site's own part of them."""

    def __init__(
        self, work: Work, key: Key, masks: Masks, letter: str, order: Order, folder: Path
    ) -> None:
        self._work = work
        self._key = key
        self._masks = masks
        self._letter = letter
        self._order = order
        self._calls = folder / "calls"
        self._room = LARGEST - (1 << 20)
        self._tokens: set[str] = set()
        self.records: list[dict[str, Any]] = []
        self.shown = OwnPart(work.catalog)

    def uploads(self, own: bytes) -> list[Upload]:
        """A request that is refused costs only its own analysis. Any other failure may be
        temporary, and is raised."""
        values, uploads = messages.parse(own, list[protocol.Own | None]), []
        if len(values) != len(self._order.requests):
            raise Refusal("The order does not have the site's values for each request.")
        self._work.begin_round(self._letter)
        for position, (request, given) in enumerate(zip(self._order.requests, values, strict=True)):
            name = sha256(f"{self._letter} {position}".encode())
            try:
                uploads.append(self._upload(name, request, given))
            except Refusal as error:
                uploads.append(Upload(refusal=declined(self._work.state, name, error)))
        return uploads

    def forget_other_calls(self) -> None:
        for folder in self._calls.glob("*"):
            if folder.name not in self._tokens:
                shutil.rmtree(folder)

    def _upload(self, name: str, request: Request, own: dict[str, Any] | None) -> Upload:
        order = protocol.parse_order(request.order)
        self._work.note_request(name, order)
        if "describe" in order:
            description = self._work.describe(order["describe"])
            self.describe(name, description)
            return Upload(description=description)
        if (
            order["broadcast"]
            != {"size": len(request.broadcast), "hash": sha256(request.broadcast)}
            or own is None
        ):
            raise Refusal("The broadcast is not the one that the order gives.")
        with watching(self.shown.add_result):
            uploads = self._computed(_Stage(order, own, request.broadcast))
        title, sends, site_stage, terms, clear, _, fault = uploads
        layout, upload = Layout(site_stage.layout.types, np.inf), Upload()
        if site_stage.has_clear:
            upload.clear = b"".join(codec.encode(clear, site_stage.clear))
        self._room -= layout.nbytes + len(upload.clear)
        if self._room < 0 or len(upload.clear) > protocol.limit_of(site_stage.clear):
            raise Refusal(
                f"The uploads of {title} do not fit in a mailbox's file. Use HTTPS, or a smaller "
                "model."
            )
        if site_stage.sums:
            mask = self._masks.among(self._order.offers, name)
            upload.types = list(map(str, layout.types))
            upload.masked = b"".join(map(bytes, layout.encode(terms, [], mask, fault)))
        self.shown.add_uploads(uploads)
        about = {"request": name, "name": title, "sends": sends, "cohort": list(self._order.offers)}
        self._record(
            about | {"kind": "masked", "type": f"<{','.join(upload.types)}>"}, upload.masked
        )
        self._record(about | {"kind": "clear", "type": str(site_stage.clear)}, upload.clear)
        return upload

    def describe(self, name: str, description: dict[str, Any]) -> None:
        self.shown.add_description(description)
        self._record(
            {"request": name, "kind": "description", "type": description["type"]},
            json.dumps(description).encode(),
        )

    def _record(self, facts: dict[str, Any], sent: bytes) -> None:
        if sent:
            self.records.append(facts | {"size": len(sent), "hash": sha256(sent)})

    def _computed(self, stage: _Stage) -> Uploads:
        token, number = sha256(stage.order["call"].encode())[:32], stage.order["stage"]
        self._tokens.add(token)
        earlier = [self._calls / token / str(each) for each in range(min(number, 1000))]
        if not all(path.exists() for path in earlier):
            raise Refusal("The site no longer has the call's earlier stages. Begin a new run.")
        stages = [
            *(msgspec.msgpack.decode(path.read_bytes(), type=_Stage) for path in earlier),
            stage,
        ]
        stream = entropy.Stream(self._key.secret(b"covey noise"))
        try:
            for count, each in enumerate(stages, 1):
                stream.restart(self._purpose(stages[:count]))
                with entropy.replaying(stream):
                    uploads = self._work.compute(
                        each.order, each.own, each.broadcast.__bytes__, again=each is not stage
                    )
        except Lost:
            raise Refusal(
                "The site has answered this call before, with other data. Begin a new run."
            ) from None
        if number + 1 < len(self._work.protocol(stage.order["name"]).stages):
            (self._calls / token).mkdir(0o700, parents=True, exist_ok=True)
            files.write(
                self._calls / token / str(number), msgspec.msgpack.encode(stage), private=True
            )
        return uploads

    def _purpose(self, stages: list[_Stage]) -> bytes:
        """The noise follows from the question and from the rows. So the same value is never sent
        with two noises, or two values with one."""
        asked = [
            [stage.order, {k: v for k, v in stage.own.items() if k != "forget"}] for stage in stages
        ]
        marks = [self._work.mark_of(rows) for rows in stages[0].order["rows"]]
        return json.dumps([self._work.catalog.study.origin, asked, marks], sort_keys=True).encode()
