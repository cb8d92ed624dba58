"""The cache of decoded images."""

import os
import stat

import pytest
from data.data_helpers import load_dataset
from helpers import load_digit_images, save_image, write_digit_directories

import tailwise


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    return write_digit_directories(tmp_path / "data", {"a": (0, 30), "b": (1, 30)})


def test_changes_and_damage_are_detected_and_the_size_limit_holds(cache_path, data, monkeypatch, run_cli):
    expected = load_dataset(data).pixels.copy()
    (entry,) = cache_path.iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:300] + bytes(len(content) - 300))
    assert (load_dataset(data).pixels == expected).all() and entry.read_bytes() == content
    save_image(data / "b" / "1-0.png", changed := load_digit_images(0, 1)[0] // 2)
    monkeypatch.setenv("TAILWISE_CACHE_GB", str(1.5 * len(content) / 1e9))
    assert (load_dataset(data).pixels[30, ..., 0] == changed).all()
    assert "1 entries" in run_cli("cache").out
    (cache_path / "unrelated.txt").touch()
    assert "0 entries" in run_cli("cache", "--clear").out
    assert [path.name for path in cache_path.iterdir()] == ["unrelated.txt"]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_only_the_owner_can_read_a_new_or_existing_cache(cache_path, data):
    for _ in ("new", "existing"):
        load_dataset(data)
        (entry,) = cache_path.iterdir()
        assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_path, entry)] == [0o700, 0o600]
        cache_path.chmod(0o755)
        entry.chmod(0o644)


def test_an_unwritable_directory_is_named_with_its_variable(data, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TAILWISE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(tailwise.InputError, match=r"file.cache.*TAILWISE_CACHE_DIR"):
        tailwise.inspect(data)
