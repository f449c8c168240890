"""What shows whether an append took place, to a run that finishes one which was killed around that moment."""

import json
from pathlib import Path

from xxhash import xxh3_128


def file_proof(old: Path | None, new: Path) -> str:
    """Return the proof that a file's text has gone from `old` to `new`."""
    return json.dumps({"old": old and _head(old), "new": _head(new)})


def file_shows(proof: str, now: Path | None) -> bool | None:
    """Return whether the file has had the append, whatever was appended after it; None if it has been replaced."""
    old, new = json.loads(proof)["old"], json.loads(proof)["new"]
    if now and _head(now, new[0]) == new:
        return True
    return False if old is None or (now and _head(now, old[0]) == old) else None


def folder_proof(name: str, part: Path) -> str:
    """Return the proof that a folder has gained this part, which comes together with any others."""
    return json.dumps({"part": name, "new": _head(part)})


def part_named(proof: str) -> str:
    return str(json.loads(proof)["part"])


def folder_shows(proof: str, part: Path | None, receipt_id: str) -> bool | None:
    """Return whether the folder, which has this under the part's name, has had the append; None if it is another."""
    if part is None:
        return False
    return True if receipt_id in part_named(proof) or _head(part) == json.loads(proof)["new"] else None


def _head(path: Path, size: int | None = None) -> list[object]:
    """Return the number and the digest of a file's first bytes, or of all."""
    digest, count = xxh3_128(), 0
    with path.open("rb") as stream:
        while chunk := stream.read(8 << 20 if size is None else min(8 << 20, size - count)):
            digest.update(chunk)
            count += len(chunk)
    return [count, digest.hexdigest()]
