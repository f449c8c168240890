import pytest

from pipecfg.io import files
from pipecfg.io.formats.csv import sheet
from pipecfg.io.read import ReadOptions, open_files
from pipecfg.tables.source_sink import SchemaChanged


@pytest.fixture
def as_large(monkeypatch):
    """Makes a few rows take the path of a large file: read from disk, sampled, and cut into blocks."""

    def shrink(block=16):
        monkeypatch.setattr(files, "MAX_HELD_BYTES", 0)
        monkeypatch.setattr(sheet, "SAMPLE_BYTES", 4)
        monkeypatch.setattr(sheet, "BLOCK_BYTES", block)

    return shrink


@pytest.fixture(params=["small", "large"])
def any_size(request, as_large):
    if request.param == "large":
        as_large()


@pytest.fixture
def opened(tmp_path):
    """Saves the content of in.csv, or a mapping of names to contents, and opens it."""

    def save_and_open(content, location="in.csv", **options):
        for name, data in (content if isinstance(content, dict) else {location: content}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return open_files(location, tmp_path, ReadOptions(**options))

    return save_and_open


@pytest.fixture
def collect():
    """Runs a query as an engine does. One correction of the types must be enough."""

    def run(source, query=lambda rows: rows):
        def attempt():
            result = query(source.scan()).collect()
            source.finish()
            return result

        try:
            return attempt()
        except SchemaChanged:
            return attempt()

    return run
