"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nmsfuse.errors import InputError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    draft = _draft_for(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path`, which must be absent or empty, only if the block ends well."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already: remove it, or choose another place")
    draft = _draft_for(path.resolve())
    try:
        draft.mkdir(parents=True)
        yield draft
        if path.exists():
            for entry in draft.iterdir():
                entry.rename(path / entry.name)
        else:
            draft.rename(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_for(path: Path) -> Path:
    return path.parent / f".nmsfuse-{secrets.token_hex(4)}.part"


def write(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, with no space around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def refuse_overwrite(output: Path, *inputs: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is an input, and would be overwritten: choose another output")
