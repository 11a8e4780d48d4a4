"""The decoder of messages, on seeded damage."""

import json
import random

import pytest
from sites.helpers import make_study

from covey.sites import Refusal, messages, protocol
from covey.sites.keys import Key
from covey.sites.messages import Body, Header

ODD = [None, True, -1, 2**70, 1.5, "x", "\x1b[2J", [], {}, [[]], {"a": 1}]


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    study = make_study(folder := tmp_path_factory.mktemp("messages"), "abc")
    return Key.read(folder / "a.key"), study.sites


def read(message, sites):
    size = messages.header_size(message)
    header = messages.opened(message[:size], sites)
    return header, messages.verified(header, message[size:])


def test_any_change_to_a_message_is_refused(parties):
    key, sites = parties
    whole = (
        messages.sealed(key, Header("answer", "s", "a", count=7), Body.of(b"bo", b"dy")) + b"body"
    )
    header, body = read(whole, sites)
    assert (header.kind, header.count, body) == ("answer", 7, b"body")
    for seed in range(1500):
        rng = random.Random(seed)
        at, cut = rng.randrange(len(whole) + 1), rng.choice([0, 1, 1, 5, 999])
        changed = (
            whole[:at] + rng.choice([b"", b"[" * 900, rng.randbytes(cut % 9)]) + whole[at + cut :]
        )
        if changed != whole:
            with pytest.raises(Refusal):
                read(changed, sites)


def test_a_signed_header_with_a_wrong_field_is_refused(parties):
    key, sites = parties
    good = Header("wait", "s", "a", hash=Body.of().hash)._asdict()
    for name in good:
        for odd in (x for x in ODD if type(x) is not type(good[name]) or x in (-1, 2**70)):
            text = json.dumps(good | {name: odd}).encode()
            with pytest.raises(Refusal) as refused:
                read(key.sign(messages._DOMAIN + text) + len(text).to_bytes(2) + text, sites)
            assert str(refused.value).isprintable()


def test_another_version_is_named(parties):
    message = messages.sealed(parties[0], Header("wait", "s", "a", version=7), Body.of())
    with pytest.raises(Refusal, match=r"a runs covey \d.*version 7 of covey's messages"):
        read(message, parties[1])


@pytest.mark.parametrize("text", ["", "[" * 10**5, "1" * 10**5, '{"nonce": "n"}', "\udc80"])
def test_an_order_that_is_none_is_refused(text):
    with pytest.raises(Refusal):
        protocol.parse_order(text)


@pytest.mark.parametrize("extra", ["more", "\udc80"])
def test_an_order_has_exactly_its_keys(extra):
    rows = {"part": None, "steps": ["\udc80"]}
    order = {"nonce": "n", "describe": rows}
    assert protocol.parse_order(json.dumps(order)) == order
    for wrong in (order | {extra: 1}, order | {"describe": rows | {extra: 1}}, {"describe": rows}):
        with pytest.raises(Refusal, match="does not have the form"):
            protocol.parse_order(json.dumps(wrong))


def test_chunks_are_full_and_lose_nothing(monkeypatch):
    monkeypatch.setattr(messages, "CHUNK", 8)
    for seed in range(200):
        rng = random.Random(seed)
        pieces = [rng.randbytes(rng.choice([0, 1, 8, 16, 19])) for _ in range(rng.randrange(5))]
        whole, found = b"".join(pieces), list(messages.chunks(pieces))
        expected = [whole[at : at + 8] for at in range(0, len(whole) or 1, 8)]
        assert [b"".join(body.pieces) for body in found] == expected
        assert [body.hash for body in found] == [Body.of(chunk).hash for chunk in expected]
