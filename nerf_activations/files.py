"""Files that are whole or absent, whenever the process dies."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nerf_activations.errors import UserError


def write_whole(path: Path, content: bytes | str, via: Path | None = None) -> None:
    """Write to a temporary file in the folder `via` (by default the file's own), then rename it."""
    temporary = (via or path.parent) / f".{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if temporary.exists():
            temporary.unlink()
        raise UserError(f"cannot write {path}: {error.strerror}; what was saved before is unchanged") from error


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as JSON: {error}") from error
