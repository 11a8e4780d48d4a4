import errno
import os
import subprocess
import sys
import threading
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from covey.backends.jax import disk_cache, private
from covey.backends.jax.xla import tuned_jit

pytestmark = pytest.mark.filterwarnings("error")  # JAX warns of whatever fails in a cache

HIT = "/jax/compilation_cache/cache_hits"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    tuned_jit(abs)  # the first one compiles a trial
    monkeypatch.delenv(disk_cache.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "covey" / "compiled"


@pytest.fixture
def setting():
    """Changes a setting of JAX's for one test."""
    before = {}

    def change(name, value):
        before.setdefault(name, getattr(jax.config, name))
        jax.config.update(name, value)

    yield change
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def loads(factor=3, jit=tuned_jit):
    """Runs a new function, checks its result, and says whether its code came from a cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        assert np.asarray(jit(lambda x: x * factor)(np.int32(7))) == 7 * factor
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return HIT in events


def test_code_is_kept_for_the_user_alone(folder):
    assert [loads(3), loads(3), loads(4)] == [False, True, False]
    assert folder.stat().st_mode & 0o777 == 0o700
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600, 0o600]


def test_what_code_closes_over_cannot_be_read_from_its_entry(folder, monkeypatch):
    values, entries, put = np.arange(500, dtype=np.float32) * np.pi, [], disk_cache._Store.put
    monkeypatch.setattr(disk_cache._Store, "put", lambda *a: (entries.append(a[1:]), put(*a)))
    folder.mkdir(0o700, parents=True)
    (folder / "earlier.covey-code").write_bytes(zlib.compress(values.tobytes()))
    assert tuned_jit(lambda row: jnp.asarray(values)[row])(np.int32(3)) == values[3]
    [(key, code)], [path] = entries, folder.iterdir()
    stored = path.name.encode() + path.read_bytes()
    assert not any(code[at : at + 16] in stored for at in range(len(code) - 16))
    assert key[-32:].encode() not in stored


@pytest.mark.parametrize(
    "name", ["compilation_cache._cache", "config.persistent_cache_min_compile_time_secs", None]
)
def test_a_renamed_private_name_costs_only_the_cache(folder, monkeypatch, name):
    with monkeypatch.context() as renamed:
        if name:
            renamed.delattr(f"jax._src.{name}")
        else:
            renamed.setitem(sys.modules, "jax._src.compilation_cache_interface", None)
        hooks = private.cache_hooks.__wrapped__()
    monkeypatch.setattr(disk_cache, "cache_hooks", lambda: hooks)
    assert [loads(), loads(), folder.exists()] == [False, False, False]


def test_the_variable_moves_it_or_turns_it_off(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(disk_cache.VARIABLE, "off")
    assert [loads(), loads(), os.listdir()] == [False, False, []]
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "moved"))
    assert [loads(), loads(), os.listdir()] == [False, True, ["moved"]]


def test_other_code_and_settings_are_left_alone(folder, setting):
    setting("jax_persistent_cache_min_compile_time_secs", 0.0)
    before = dict(jax.config.values)
    loads(3)
    loads(4, jax.jit)
    with disk_cache.disk_cache():
        other = threading.Thread(target=loads, args=(5, jax.jit))
        other.start()
        other.join()
    assert len(list(folder.iterdir())) == 1
    assert jax.config.values == before


def test_the_settings_of_jax_win_even_if_made_later(folder, tmp_path, setting):
    loads(3)
    setting("jax_persistent_cache_min_compile_time_secs", 1000.0)
    loads(4)
    setting("jax_persistent_cache_min_compile_time_secs", 0.0)
    setting("jax_enable_compilation_cache", False)
    assert not loads(3)
    setting("jax_enable_compilation_cache", True)
    setting("jax_compilation_cache_dir", str(tmp_path / "own"))
    assert [loads(5), loads(5)] == [False, True]
    assert len(list(folder.iterdir())) == len(list((tmp_path / "own").iterdir())) == 1


@pytest.mark.parametrize("fault", ["group", "everyone", "entry", "owner", "processor"])
def test_code_that_may_come_from_elsewhere_is_not_loaded(folder, monkeypatch, fault):
    loads()
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    elif fault == "processor":
        monkeypatch.setattr(disk_cache, "_processor", lambda: "another model")
    else:
        path = next(folder.iterdir()) if fault == "entry" else folder
        path.chmod(0o770 if fault == "group" else 0o707)
    assert not loads()
    assert loads() == (fault in ("entry", "processor"))  # the folder itself can still be used


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    loads()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [loads(), loads()] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_is_still_read(folder, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    loads(3)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [loads(3), loads(4), len(list(folder.iterdir()))] == [True, False, 1]


def test_a_folder_that_cannot_be_made_is_harmless(folder):
    folder.parent.write_text("a file")
    assert [loads(), loads()] == [False, False]


def test_what_was_used_longest_ago_makes_room(folder, setting):
    setting("jax_compilation_cache_max_size", 3 * disk_cache._LEAST_BYTES)
    for factor in (2, 3, 4):
        loads(factor)
    (folder / "notes.txt").write_text("not an entry")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert [loads(2), loads(4), loads(5)] == [True, True, False]
    assert len(list(folder.iterdir())) == 3 + 1
    assert [loads(2), loads(4), loads(5), loads(3)] == [True, True, True, False]


def gradient():
    def loss(kernel, images):
        hidden = jnp.tanh(jax.lax.conv(images, kernel, (1, 1), "SAME")).reshape(len(images), -1)
        return jax.nn.logsumexp(hidden @ hidden.T / 100)

    random = np.random.default_rng(0)
    shapes = (8, 3, 3, 3), (32, 3, 12, 12)
    found = tuned_jit(jax.grad(loss))(*(random.normal(size=s).astype("f") for s in shapes))
    return np.asarray(found).tobytes().hex()


def test_processes_share_it_silently_and_get_the_same_bits(folder, monkeypatch):
    def together(count):
        words, pipe = [sys.executable, __file__], subprocess.PIPE
        started = [subprocess.Popen(words, stdout=pipe, stderr=pipe) for _ in range(count)]
        return [b"".join(process.communicate()).decode().split() for process in started]

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    first, later = together(2), together(1)
    monkeypatch.setenv(disk_cache.VARIABLE, "off")
    bits = gradient()
    assert [words[0] for words in first] == [bits, bits]
    [[same, hits]] = later
    assert same == bits and int(hits) >= 2  # the gradient, and the trials of XLA's options


if __name__ == "__main__":
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    print(gradient(), events.count(HIT))
