"""The datasets that TensorFlow Federated hosts, each a compressed client database.

Every loader takes `source`, a local copy of the file (compressed or not), a folder that holds it,
or a mirror's address; `cache`, the folder for downloads; and `progress`, which shows a bar.
"""

from collections.abc import Callable
from typing import Any

from covey.data.client_data import ClientData
from covey.data.readers.download import Place, fetch
from covey.data.readers.tff_sqlite import read_tff_sqlite

_ADDRESS = "https://storage.googleapis.com/tff-datasets-public/"

# TFF states no hashes for these files. These two are the ones that FedJAX pins.
_SHA256 = {
    "shakespeare": "d3d11fceb9e105439ac6f4d52af6efafed5a2a1e1eb24c5bd2dd54ced242f5c4",
    "cifar100": "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939",
}

_CELEBA_ATTRIBUTES = """
    five_o_clock_shadow arched_eyebrows attractive bags_under_eyes bald bangs big_lips big_nose
    black_hair blond_hair blurry brown_hair bushy_eyebrows chubby double_chin eyeglasses goatee
    gray_hair heavy_makeup high_cheekbones male mouth_slightly_open mustache narrow_eyes no_beard
    oval_face pale_skin pointy_nose receding_hairline rosy_cheeks sideburns smiling straight_hair
    wavy_hair wearing_earrings wearing_hat wearing_lipstick wearing_necklace wearing_necktie young
"""

TrainAndTest = tuple[ClientData, ClientData]


def load_shakespeare(
    *, source: Place = None, cache: Place = None, progress: bool = True
) -> TrainAndTest:
    """Lines of the plays, with a client for each role."""
    read = _reader("shakespeare", "<snippets=str>", source, cache, progress)
    return read("train"), read("test")


def load_emnist(
    *, only_digits: bool = True, source: Place = None, cache: Place = None, progress: bool = True
) -> TrainAndTest:
    """Handwritten digits, or digits and letters, with a client for each writer."""
    read = _reader("emnist_all", "<label=int32,pixels=float32[28,28]>", source, cache, progress)
    part = "digits_only" if only_digits else "all"
    return read(f"{part}_train"), read(f"{part}_test")


def load_cifar100(
    *, source: Place = None, cache: Place = None, progress: bool = True
) -> TrainAndTest:
    """Small photographs in 100 classes, dealt out to 500 training and 100 test clients."""
    element = "<coarse_label=int64,image=uint8[32,32,3],label=int64>"
    read = _reader("cifar100", element, source, cache, progress)
    return read("train"), read("test")


def load_celeba(
    *,
    split_by_clients: bool = True,
    source: Place = None,
    cache: Place = None,
    progress: bool = True,
) -> TrainAndTest:
    """Faces with 40 attributes, and a client for each person."""
    features = dict.fromkeys(_CELEBA_ATTRIBUTES.split(), "bool") | {"image": "int64[84,84,3]"}
    read = _reader("celeba", dict(sorted(features.items())), source, cache, progress)
    part = "split_by_clients" if split_by_clients else "split_by_examples"
    return read(f"{part}_train"), read(f"{part}_test")


def load_stackoverflow(
    *, source: Place = None, cache: Place = None, progress: bool = True
) -> tuple[ClientData, ClientData, ClientData]:
    """Questions and answers with a client for each author, as (train, held out, test)."""
    element = "<creation_date=str,score=int64,tags=str,title=str,tokens=str,type=str>"
    read = _reader("stackoverflow", element, source, cache, progress)
    return read("train"), read("heldout"), read("test")


def _reader(
    name: str, element_type: Any, source: Place, cache: Place, progress: bool
) -> Callable[[str], ClientData]:
    origin = _ADDRESS if source is None else source
    path = fetch(f"{name}.sqlite", _SHA256.get(name), origin, cache, progress)
    return lambda split: read_tff_sqlite(path, split, element_type=element_type)
