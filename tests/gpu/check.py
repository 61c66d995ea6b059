"""`make gpu-check`: builds the kernels for this machine's GPU, checks, sanitises and times them."""

import importlib.util
import os
import shutil
import subprocess
import sys
import traceback

from tests.support.paths import BUILD, ROOT, SAMPLE, SAMPLE_IMAGE

FOLDER = BUILD / "gpu-check"


def sanitised(tool):
    program = shutil.which("compute-sanitizer")
    assert program, "compute-sanitizer is not on PATH"
    command = [program, "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=nmsfuse"]
    # PyTorch's pool would hide a write past the end of a tensor.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run(
        [*command, sys.executable, "-m", "tests.gpu.kernels", FOLDER.name],
        env=environment,
        check=True,
        timeout=150,
    )
    return "clean"


def real_engine(engine):
    import nmsfuse

    needs = {"tensorrt": "tensorrt", "cuda": "onnxruntime"}[engine]
    if not all(map(importlib.util.find_spec, (needs, "nmsfuse._native"))):
        return f"NOT RUN: it needs nmsfuse and {needs} installed"
    try:
        for target in ("plugin", "onnx"):
            report = nmsfuse.verify(
                nmsfuse.attach(SAMPLE, target=target), SAMPLE_IMAGE, engine=engine
            )
            assert report.ok, report.problem
    except nmsfuse.MissingPartError as error:
        return f"NOT RUN: {error}"
    return "both targets equal the reference"


def main():
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if not (torch and torch.cuda.is_available()):
        sys.exit("gpu-check: PyTorch sees no CUDA GPU here, so nothing was checked")
    from tests.gpu import kernels, timing
    from tests.support.on_cuda import CudaBuild

    subprocess.run(["cmake", "--preset", "gpu-check"], cwd=ROOT, check=True)
    subprocess.run(["cmake", "--build", FOLDER, "--parallel"], check=True)
    build, sizes = CudaBuild(FOLDER, "cuda"), (65, 513, 2600)
    no_headers = "NOT RUN: set TENSORRT_ROOT to TensorRT's headers"
    checks = {
        "kernels": lambda: kernels.every_method(build.library, sizes),
        "plugin enqueue": lambda: (
            kernels.every_method(build.tensorrt, sizes[:2]) if build.plugin.exists() else no_headers
        ),
        "no limit": lambda: kernels.dense_lists(build, 20_000),
        "CUDA graph": lambda: kernels.graph_replay(build),
        "memcheck": lambda: sanitised("memcheck"),
        "racecheck": lambda: sanitised("racecheck"),
        "TensorRT engine": lambda: real_engine("tensorrt"),
        "ONNX Runtime, CUDA": lambda: real_engine("cuda"),
    }
    rows = {"GPU": f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"}
    for name, check in checks.items():
        try:
            rows[name] = check()
        except Exception as error:
            traceback.print_exc()
            rows[name] = f"FAILED: {error}"
    failed = any(result.startswith("FAILED") for result in rows.values())
    try:
        rows.update(() if failed else timing.rows(str(FOLDER / "plugins/libnmsfuse_cuda.so")))
    finally:
        print("\n".join(f"{name:<36}{result}" for name, result in rows.items()))
    sys.exit(failed)


if __name__ == "__main__":
    main()
