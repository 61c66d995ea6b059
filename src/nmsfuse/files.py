"""Writes a file whole or not at all, and never over one that the user would miss."""

import contextlib
import functools
import io
import mimetypes
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, Literal, ParamSpec, TypeVar

from nmsfuse.errors import InputError

PathLike = str | os.PathLike[str]
# What takes long to make again, and may be replaced only by another of its kind.
Kind = Literal["an image", "a model", "an engine", "a checkpoint"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SUFFIXES: dict[str, Kind] = {
    ".onnx": "a model",
    **dict.fromkeys((".engine", ".plan", ".trt"), "an engine"),
    **dict.fromkeys((".ckpt", ".pt", ".pth", ".safetensors"), "a checkpoint"),
    ".webp": "an image",
}
# The device and inode of each file that the running command reads.
_inputs: ContextVar[set[tuple[int, int]] | None] = ContextVar("inputs", default=None)


def protecting_inputs(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """While the command runs, nothing is written over a file that `note_inputs` has been given."""

    @functools.wraps(command)
    def run(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        outer = _inputs.get()
        token = _inputs.set(set() if outer is None else outer)
        try:
            return command(*arguments, **named)
        finally:
            _inputs.reset(token)

    return run


def note_inputs(paths: Iterable[Path]) -> None:
    if (inputs := _inputs.get()) is not None:
        inputs.update(filter(None, map(_identity, paths)))


def kind_of(path: Path) -> Kind | None:
    is_image = (mimetypes.guess_type(path.name)[0] or "").startswith("image/")
    return "an image" if is_image else _SUFFIXES.get(path.suffix.lower())


def check_output(path: Path, kind: Kind | None = None) -> Path:
    """Returns the file that writing to `path` replaces, which is the target of any link."""
    real = Path(os.path.realpath(path))
    if _identity(real) in (_inputs.get() or ()):
        raise InputError(f"{path} is an input, and would be overwritten: choose another output")
    if _identity(real) and not real.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file; choose another path")
    if other := {kind_of(path), kind_of(real)} - {None, kind}:
        raise InputError(
            f"{path} is the name of {other.pop()}, and this output is none: choose another name"
        )
    return real


@contextlib.contextmanager
def replacing(path: Path, kind: Kind | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    real = check_output(path, kind)
    draft = _draft_for(real)
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
        # The block may have read more files.
        draft.replace(check_output(path, kind))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path`, which must be absent or empty, only if the block ends well."""
    real = Path(os.path.realpath(path))
    if real.exists() and (not real.is_dir() or any(real.iterdir())):
        raise InputError(f"{path} exists already: remove it, or choose another place")
    draft = _draft_for(real)
    try:
        draft.mkdir(parents=True)
        yield draft
        if real.exists():
            for entry in draft.iterdir():
                entry.rename(real / entry.name)
        else:
            draft.rename(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_for(path: Path) -> Path:
    return path.parent / f".nmsfuse-{secrets.token_hex(4)}.part"


def write(path: Path, content: bytes | str, kind: Kind | None = None) -> None:
    with replacing(path, kind) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def read_bytes(path: Path) -> bytes:
    note_inputs([path])
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, with no space around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
