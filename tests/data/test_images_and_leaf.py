import json
import pickle

import numpy as np
import pytest

import covey
from covey.data import read_images, read_leaf, read_table


@pytest.fixture
def save(tmp_path, need):
    def save(name, pixels=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.full((2, 3), 7, np.uint8) if pixels is None else pixels
        need("PIL.Image").fromarray(pixels).save(tmp_path / name, **options)

    return save


def test_labels_have_one_numbering_for_all_clients(save, tmp_path):
    colour = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    save("007/10/a.PNG", colour)
    save("b/2/a.bmp")
    save("b/10/a.png")
    (tmp_path / "b/2/.DS_Store").touch()
    clients = pickle.loads(pickle.dumps(read_images(tmp_path)))
    assert (clients.client_ids, clients.labels) == (["007", "b"], ["2", "10"])
    assert str(clients.element_type) == "<x=uint8[2,3,3],y=int32>"
    assert clients.pooled().columns()["y"].tolist() == [1, 1, 0]
    assert clients.dataset("007").columns()["x"].tolist() == [colour.tolist()]
    given = read_images(tmp_path, labels=["10", "5", "2"], mode="L", size=(4, 5))
    assert given.dataset("b").columns()["y"].tolist() == [0, 2]
    np.testing.assert_array_equal(given.dataset("b").columns()["x"], np.full((2, 4, 5, 1), 7))
    with pytest.raises(ValueError, match=r"labels \['2'\]"):
        read_images(tmp_path, labels=["10"])


def test_photographs_are_turned_upright(save, tmp_path, need):
    exif = need("PIL.Image").Exif()
    exif[0x0112] = 6  # stored lying on its left side
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    save("a/cat/a.png", pixels, exif=exif)
    (row,) = read_images(tmp_path, mode="L").dataset("a")
    np.testing.assert_array_equal(row["x"][..., 0], np.rot90(pixels, -1))


def test_a_bad_image_is_named(save, tmp_path):
    save("a/cat/a.png")
    save("large/cat/a.png", np.zeros((4, 4), np.uint8))
    save("deep/cat/a.png", np.full((2, 3), 4000, np.uint16))
    save("cut/cat/a.png")
    before = read_images(tmp_path)._fingerprint()
    (tmp_path / "cut/cat/a.png").write_bytes((tmp_path / "a/cat/a.png").read_bytes()[:45])
    clients = read_images(tmp_path)
    assert clients._fingerprint() != before
    for client_id, message in [("large", "size="), ("deep", "8 bits"), ("cut", "cannot be read")]:
        with pytest.raises(ValueError, match=f"{client_id}/cat/a.png.*{message}"):
            clients.dataset(client_id)
    save("a/stray.png")
    with pytest.warns(UserWarning, match=r"stray\.png"):
        read_images(tmp_path)
    with pytest.raises(ValueError, match="client/label/file"):
        read_images(tmp_path / "a")


def leaf(path, **users):
    counts = [len(user["y"]) for user in users.values()]
    path.write_text(json.dumps({"users": list(users), "num_samples": counts, "user_data": users}))
    return path


def test_leaf_files_share_one_type(tmp_path):
    leaf(tmp_path / "0.json", z={"x": [[1, 0]], "y": [3]}, e={"x": [], "y": []})
    leaf(tmp_path / "1.json", a={"x": [[0.5, 1], [0, 0.25]], "y": [1, 2]})
    clients = read_leaf(tmp_path)
    assert clients.client_ids == ["z", "e", "a"]
    assert str(clients.element_type) == "<x=float32[2],y=int32>"
    assert clients.pooled().columns()["x"].tolist() == [[1, 0], [0.5, 1], [0, 0.25]]


def test_leaf_text_of_varying_length(tmp_path):
    a = {"x": [["a", "b"], ["c"]], "y": [{"next": "d", "n": [1]}, {"next": "e", "n": [2]}]}
    b = {"x": [["f", "g", "h"]], "y": [{"n": [3, 4], "next": "i"}]}
    clients = read_leaf(leaf(tmp_path / "0.json", b=b, a=a))
    assert str(clients.element_type) == "<x=str[?],y=<n=int32[?],next=str>>"
    assert [row["x"].tolist() for row in clients.pooled()] == [["f", "g", "h"], ["a", "b"], ["c"]]


def test_leaf_fields_that_all_vary_in_length(tmp_path):
    rows = {"x": [[1], [2, 3]], "y": [[4], [5, 6]]}
    clients = read_leaf(leaf(tmp_path / "0.json", a=rows, e={"x": [], "y": []}, b=rows))
    assert [row["y"].tolist() for row in clients.dataset("b")] == rows["y"]


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ({"x": [1, 2], "y": [1]}, "(?s)x has 2 values, y 1.*user 'b'"),
        ({"x": ["a"], "y": [1]}, "(?s)holds text.*user 'b'"),
        ({"x": [None], "y": [1]}, "user 'b'"),
        ({"y": [1]}, "(?s)lists 'x' and 'y'.*user 'b'"),
    ],
)
def test_a_bad_leaf_user_is_named(tmp_path, user, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_leaf(leaf(tmp_path / "0.json", a={"x": [1], "y": [1]}, b=user))


def test_a_bad_leaf_file_is_named(tmp_path):
    leaf(tmp_path / "0.json", a={"x": [1], "y": [1]})
    again = (tmp_path / "0.json").read_text()
    for text, message in [
        ("{", "not valid JSON"),
        ("[]", "not a LEAF"),
        ("[" * 10**6, "nested"),
        (again, "second time"),
    ]:
        (tmp_path / "1.json").write_text(text)
        with pytest.raises(ValueError, match=f"1.json.*{message}"):
            read_leaf(tmp_path)


@pytest.mark.parametrize("last", [2.0, 2.5, 2.0**30])
def test_leaf_class_numbers_may_be_written_as_floats(tmp_path, last):
    path = leaf(tmp_path / "0.json", a={"x": [1.0, 0.0], "y": [1.0, last]})
    labels = covey.python_computation("<x=float32,y=int32>*", returns="int32[?]")(
        lambda rows: rows.columns()["y"]
    )
    assert str(read_leaf(path).element_type) == "<x=float32,y=float32>"
    if last == 2:
        assert labels(read_leaf(path).dataset("a")).tolist() == [1, 2]
    else:
        with pytest.raises(TypeError, match="float32"):
            labels(read_leaf(path).dataset("a"))


def test_a_json_document_does_not_pass_for_one_row(tmp_path):
    with pytest.raises(ValueError, match=r"is a LEAF file.*read_leaf"):
        read_table(leaf(tmp_path / "0.json", a={"x": [1], "y": [1]}))
    (tmp_path / "0.json").write_text('{"age": {"0": 61, "1": 45}}')
    with pytest.raises(ValueError, match="one JSON document"):
        read_table(tmp_path / "0.json")
