import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "models" / "sample.onnx"
SAMPLE_IMAGE = ROOT / "models" / "sample.png"
BUILD = ROOT / "build"


def missing(reason):
    """A skip on a developer's machine, and a failure in CI, where everything has to run."""
    import pytest

    (pytest.fail if os.environ.get("NMSFUSE_REQUIRE_ALL") else pytest.skip)(reason)


def not_when_quick(reason):
    """`make check` leaves out whatever takes long to make."""
    import pytest

    if os.environ.get("NMSFUSE_QUICK"):
        pytest.skip(reason)


def built(relative):
    if not relative.startswith("dev/"):
        not_when_quick("it needs a further build")
    path = BUILD / relative
    if not path.exists():
        missing(f"build/{relative} is not there: `make test` builds it where its tools are found")
    return path
