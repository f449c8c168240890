"""Compressed outputs."""

import gzip
import shutil
import zipfile
from pathlib import Path


def pack(plain: Path, packed: Path, suffix: str) -> None:
    if suffix == ".zip":
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(plain, plain.name)
        return
    with plain.open("rb") as source, packed.open("wb") as target:
        if suffix == ".gz":  # without a time, so that the same rows give the same bytes
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=target, mtime=0) as packing:
                shutil.copyfileobj(source, packing)
        else:
            import zstandard

            zstandard.ZstdCompressor(write_checksum=True).copy_stream(source, target, size=plain.stat().st_size)
