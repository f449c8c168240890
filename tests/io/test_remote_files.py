"""A file that stays in its store gives the bytes that it has, however it is cut."""

import random

import fsspec
import pytest

from pipecfg.errors import DataError
from pipecfg.io import urls
from pipecfg.io.files import MemoryFile
from pipecfg.io.urls import RemoteFile, RemotePath


@pytest.fixture
def stored(tmp_path, monkeypatch):
    for name, size in {"MIN_REQUEST_BYTES": 4, "MAX_REQUEST_BYTES": 32, "TAIL_BYTES": 3}.items():
        monkeypatch.setattr(urls, name, size)
    url = f"memory://{tmp_path.name}/a.csv"

    def store(content):
        fsspec.filesystem("memory").pipe(url, content)
        remote = RemotePath(url)
        return RemoteFile(remote, url, remote.path, remote.version_of(remote.path))

    yield store
    fsspec.filesystem("memory").rm(url)


def test_ranges_have_each_line_once(stored):
    rng = random.Random(1)
    for _ in range(200):
        content = bytes(rng.choices(b"abc\r\n", [9, 9, 9, 1, rng.choice([0, 0.3, 9])], k=rng.randrange(1, 300)))
        file, size = stored(content), rng.randrange(1, 50)
        parts = [b"".join(span.chunks(size)) for span in file.spans(rng.randrange(1, 150))]
        assert b"".join(parts) == content
        assert all(part.endswith(b"\n") for part in [*filter(None, parts)][:-1])
        assert list(file.chunks(size)) == list(MemoryFile("a.csv", content).chunks(size))
        with file.open() as stream:
            for start in rng.choices(range(len(content)), k=3):
                stream.seek(start)
                assert stream.read(size) == content[start : start + size]


def test_a_change_midway_is_an_error(stored):
    chunks = stored(b"old\n" * 99).chunks(8)
    next(chunks)
    stored(b"newer\n" * 99)
    with pytest.raises(DataError, match="has changed while it was being read"):
        list(chunks)
