import contextlib
import functools
import hashlib
import http.server
import json
import lzma
import pickle
import random
import sqlite3
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from covey import data
from covey.data import read_tff_sqlite
from covey.data.readers import example_proto, hosted


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def sized(field, payload):
    return varint(field << 3 | 2) + varint(len(payload)) + payload


def encode(example):
    entries = b""
    for name, values in example.items():
        if all(isinstance(value, bytes) for value in values):
            feature = sized(1, b"".join(sized(1, value) for value in values))
        elif isinstance(values[0], float):
            feature = sized(2, sized(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = sized(3, sized(1, b"".join(map(varint, values))))
        entries += sized(1, sized(1, name.encode()) + sized(2, feature))
    return sized(1, entries)


def database(path, rows, index=None):
    """`rows` are (split, client, example or blob)."""
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        db.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        for split, client, example in rows:
            blob = example if isinstance(example, bytes) else encode(example)
            db.execute("INSERT INTO examples VALUES (?, ?, ?)", (split, client, blob))
            db.execute("INSERT INTO client_metadata VALUES (?, ?, 1)", (client, split))
        if index:
            db.execute(f"CREATE INDEX i ON examples ({index})")
    return path


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_file_that_tff_wrote(shared, split):
    want = json.loads((shared / "reference/clients.expected.json").read_text())["splits"][split]
    path = shared / "reference/clients.sqlite"
    inferred = "<ids=int64[3],label=int64,pixels=float32[6],raw=str,snippets=str>"
    assert str(read_tff_sqlite(path, split).element_type) == inferred
    clients = read_tff_sqlite(path, split=split, element_type=inferred.replace("[6]", "[2,3]"))
    assert clients.client_ids == want["client_ids"]
    for client_id, examples in want["examples"].items():
        for got, example in zip(clients.dataset(client_id), examples, strict=True):
            raw = got.pop("raw")
            got["raw"] = (raw if isinstance(raw, bytes) else raw.encode()).hex()
            assert {name: np.asarray(value).tolist() for name, value in got.items()} == example


@pytest.mark.parametrize("index", [None, "client_id", "split_name", "split_name, client_id"])
def test_interleaved_clients_keep_their_order(tmp_path, index):
    ids = ["o'neil", "007", "7"]
    rows = [(("train", "test")[n % 2], ids[n % 3], {"n": [n] * (n % 5 + 1)}) for n in range(30)]
    clients = read_tff_sqlite(database(tmp_path / "a ?#%.sqlite", rows, index), "train")
    clients = pickle.loads(pickle.dumps(clients))
    assert (clients.client_ids, str(clients.element_type)) == (sorted(ids), "<n=int64[?]>")
    with ThreadPoolExecutor(3) as pool:
        for client_id, dataset in zip(ids, pool.map(clients.dataset, ids), strict=True):
            want = [example["n"] for *key, example in rows if key == ["train", client_id]]
            assert [row["n"].tolist() for row in dataset] == want


def test_faults_are_named(tmp_path):
    rows = [("a", "ok", {"x": [300]}), ("b", "cut", encode({"x": [1]})[:-1])]
    path = database(tmp_path / "db", rows)
    (tmp_path / "text").write_text("no database" * 20)
    for arguments, element, message in [
        ((path,), None, r"splits \['a', 'b'\]"),
        ((path, "c"), None, "not split='c'"),
        ((path, "b"), None, "damaged: it is cut short"),
        ((path, "b"), "<x=int32>", "client 'cut'"),
        ((path, "a"), "<x=uint8>", r"(?s)out of that type's range.*feature 'x'.*client 'ok'"),
        ((path, "a"), "<x=int32[2]>", "'x' has 1 values"),
        ((path, "a"), "<y=int32>", r"'y' has 0 values.*has \['x'\]"),
        ((path, "a"), "int32", "element_type= names features"),
        ((tmp_path / "text",), None, "not a TFF client database"),
        ((tmp_path / "absent",), None, "no file"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            read_tff_sqlite(*arguments, element_type=element).pooled()
    assert not (tmp_path / "absent").exists()


def test_random_examples_are_decoded_and_damage_is_a_value_error():
    rng = random.Random(0)
    for _ in range(200):
        example = {
            "i": [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(4)],
            "é": [rng.randrange(-999, 999) / 8 for _ in range(rng.randint(1, 50))],
            "b": [rng.randbytes(rng.randrange(200)) for _ in range(rng.randrange(3))],
        }
        blob = bytearray(encode(example))
        assert {k: list(v) for k, v in example_proto.decode(bytes(blob)).items()} == example
        with pytest.raises(ValueError, match="cut short"):
            example_proto.decode(bytes(blob[: rng.randrange(1, len(blob))]))
        blob[rng.randrange(len(blob))] = rng.randrange(256)
        with contextlib.suppress(ValueError):
            example_proto.decode(bytes(blob))


def test_numbers_that_are_not_packed():
    feature = sized(3, b"\x08" + varint(-1) + b"\x08" + varint(300))
    blob = sized(1, sized(1, sized(2, feature) + sized(1, b"x")))
    assert example_proto.decode(blob)["x"].tolist() == [-1, 300]


@pytest.fixture
def mirror(tmp_path, need, monkeypatch):
    """A loopback server. `publish` puts a compressed database on it."""
    need("pooch")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "mirror"
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requests.append(self.path)

    def publish(name, splits, example):
        rows = [(split, f"in {split}", example) for split in splits]
        packed = lzma.compress(
            database(tmp_path / name, rows).read_bytes(), lzma.FORMAT_ALONE, preset=0
        )
        (folder / f"{name}.sqlite.lzma").write_bytes(packed)
        if name in hosted._SHA256:
            monkeypatch.setitem(hosted._SHA256, name, hashlib.sha256(packed).hexdigest())
        return folder / f"{name}.sqlite.lzma"

    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as server:
        server.requests, server.publish, server.cache = [], publish, tmp_path / "cache"
        monkeypatch.setattr(hosted, "_ADDRESS", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("XDG_CACHE_HOME", str(server.cache))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


EMNIST = {"label": [3], "pixels": [0.5] * 784}
CELEBA = {name: [1] for name in hosted._CELEBA_ATTRIBUTES.split()} | {"image": [200] * 84 * 84 * 3}
CIFAR = {"coarse_label": [1], "label": [2], "image": [255] * 3072}
POST = {name: [b"a"] for name in ("creation_date", "tags", "title", "tokens", "type")} | {
    "score": [-2]
}


@pytest.mark.parametrize(
    ("name", "options", "prefix", "example", "field"),
    [
        ("shakespeare", {}, "", {"snippets": [b"Speak"]}, "snippets=str"),
        ("emnist_all", {}, "digits_only_", EMNIST, "label=int32,pixels=float32[28,28]"),
        ("emnist_all", {"only_digits": False}, "all_", EMNIST, "pixels=float32[28,28]"),
        ("cifar100", {}, "", CIFAR, "image=uint8[32,32,3]"),
        ("celeba", {}, "split_by_clients_", CELEBA, "high_cheekbones=bool,image=int64[84,84,3]"),
        ("celeba", {"split_by_clients": False}, "split_by_examples_", CELEBA, "young=bool"),
        ("stackoverflow", {}, "", POST, "score=int64"),
    ],
)
def test_a_hosted_dataset_is_fetched_once(mirror, name, options, prefix, example, field):
    splits = ["train", "heldout", "test"] if name == "stackoverflow" else ["train", "test"]
    mirror.publish(name, [prefix + split for split in splits], example)
    load = getattr(data, "load_" + name.removesuffix("_all"))
    load(**options, progress=False)
    parts = load(**options, progress=False)
    assert mirror.requests == [f"/{name}.sqlite.lzma"]
    assert [part.client_ids for part in parts] == [[f"in {prefix}{split}"] for split in splits]
    assert field in str(parts[0].element_type)
    (row,) = parts[-1].pooled()
    got = {k: [v.encode()] if isinstance(v, str) else v.ravel().tolist() for k, v in row.items()}
    assert got == example


def test_progress_is_shown_unless_turned_off(mirror, capsys, tmp_path):
    mirror.publish("shakespeare", ["train", "test"], {"snippets": [b"a"]})
    data.load_shakespeare(cache=tmp_path / "other", progress=False)
    assert capsys.readouterr() == ("", "")
    data.load_shakespeare()
    out, err = capsys.readouterr()
    assert not out
    assert "Downloading" in err
    assert "100%" in err


def test_a_bad_download_leaves_nothing_in_the_cache(mirror):
    with pytest.raises(OSError, match=r"404.*source="):
        data.load_emnist(progress=False)
    packed = mirror.publish("emnist_all", ["digits_only_train", "digits_only_test"], EMNIST)
    whole = packed.read_bytes()
    packed.write_bytes(whole[:-20])
    with pytest.raises(ValueError, match="cut short"):
        data.load_emnist(progress=False)
    mirror.publish("shakespeare", ["train", "test"], {"snippets": [b"a"]}).write_bytes(whole)
    with pytest.raises(ValueError, match="SHA-256"):
        data.load_shakespeare(progress=False)
    assert not [path for path in mirror.cache.rglob("*") if path.is_file()]
    packed.write_bytes(whole)
    assert len(data.load_emnist(progress=False)[0]) == 1


def test_a_local_copy_needs_no_download(mirror, tmp_path):
    packed = mirror.publish("shakespeare", ["train", "test"], {"snippets": [b"a"]})
    for source in (packed, str(packed.parent), tmp_path / "shakespeare"):
        train, _ = data.load_shakespeare(source=source, progress=False)
        assert list(train.pooled()) == [{"snippets": "a"}]
    assert not mirror.requests
    with pytest.raises(FileNotFoundError, match=r"cifar100\.sqlite\.lzma"):
        data.load_cifar100(source=packed.parent)
