"""What a cluster's workers are sent."""

import importlib
import pickle

import pytest

import covey
from covey.core.user_code.freezing import frozen


def test_a_slice_of_strings_is_pickled_without_the_rest():
    whole = covey.Dataset.from_tensor_slices([f"line {number}" for number in range(10_000)])
    sent = pickle.dumps(covey.Dataset.from_tensor_slices(whole.skip(7).take(2).columns()))
    assert list(pickle.loads(sent)) == ["line 7", "line 8"]
    assert len(sent) < 2000


@pytest.mark.slow  # it needs Ray
def test_a_module_is_imported_only_if_its_values_cannot_be_sent(tmp_path, monkeypatch):
    from covey.runtime.ray.serialization import pack

    (tmp_path / "settings_of_a_user.py").write_text(
        "import threading\n"
        "LOCK, RATE = threading.Lock(), 1\n"
        "def rate(): return RATE\n"
        "def locked(): return LOCK.locked()\n"
        "class Site:\n"
        "    def busy(self): return LOCK.locked()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("settings_of_a_user")
    rate, site = module.rate, module.Site()
    copy = frozen(lambda: (rate(), module.locked(), site.busy()))
    module.RATE = 2
    assert pack(copy).open()() == (1, False, False)
