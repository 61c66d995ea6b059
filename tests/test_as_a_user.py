"""The installed wheel, the examples, and every command and snippet of the manual."""

import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import nmsfuse
from examples import triton_client
from models.scenes import draw_scene
from nmsfuse.backends.engines import open_engine
from nmsfuse.cli import app
from nmsfuse.exporters.fused import load_fused
from nmsfuse.heads.catalog import families
from nmsfuse.spec import METHODS
from tests.accuracy.test_accuracy import as_coco, write_json
from tests.support.paths import ROOT, SAMPLE, SAMPLE_IMAGE, built
from tests.support.tensorrt_rtx import python_with_rtx

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_wheel_in_a_clean_environment(tmp_path):
    for arguments in (
        ["attach", SAMPLE, "-o", "onnx.onnx"],
        ["attach", "onnx.onnx", "-o", "plugin.onnx", "--target", "plugin"],
        ["verify", "plugin.onnx", SAMPLE_IMAGE],
        ["detect", "onnx.onnx", SAMPLE_IMAGE, "-o", "."],
    ):
        subprocess.run([built("user/bin/nmsfuse"), *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "sample.detections.png").exists()
    lacking = [built("user/bin/nmsfuse"), "eval", SAMPLE, "--images", ".", "--annotations", "."]
    assert (
        'pip install ".[eval]"'
        in subprocess.run(lacking, capture_output=True, text=True, check=False).stderr
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs(page, cli, tmp_path):
    """Blocks marked `sh` and `python` run. `console` marks what needs other equipment."""
    (tmp_path / "models").symlink_to(ROOT / "models")
    shutil.copy(SAMPLE, "detector.onnx")
    Path("images").mkdir()
    objects = {}
    for number in range(10):
        image, *objects[Path(f"images/{number}.png")] = draw_scene(
            np.random.default_rng(number), 320, 320, 9
        )
        image.save(f"images/{number}.png")
    write_json(as_coco(objects))

    variables = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        assert language in ("sh", "python", "toml", "console", "text", "cpp")
        if language == "python":
            exec(code, variables)
        elif language == "toml":
            Path("head.toml").write_text(code)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "make":
                assert re.search(
                    rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE
                )
            elif arguments[0] == "build":
                assert python_with_rtx("-m", "nmsfuse", *arguments).returncode == 0, line
            else:
                assert (program, cli(*arguments).status) == ("nmsfuse", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _ in re.findall(r"\]\((?!https:)([^)#]+)(#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_manual_names_every_method_head_and_option():
    import typer

    manual = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands
    flags = {
        flag
        for command in commands.values()
        for parameter in command.params
        for flag in parameter.opts
    }
    wanted = [f"`{name}`" for name in (*METHODS, *families())] + [
        f"nmsfuse {name}" for name in commands
    ]
    wanted += [flag.removeprefix("-") for flag in flags if flag.startswith("--")]
    assert [name for name in wanted if name not in manual] == []


def test_the_triton_client_against_a_stand_in_server(fused_sample, capsys):
    run = open_engine(load_fused(fused_sample).model)

    class Server(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelMetadata(self, *_):  # noqa: N802
            return service_pb2.ModelMetadataResponse(
                inputs=[{"name": "images", "shape": [-1, 3, 320, 320]}]
            )

        def ModelInfer(self, request, _):  # noqa: N802
            pixels = np.frombuffer(request.raw_input_contents[0], np.float32).reshape(
                request.inputs[0].shape
            )
            outputs, types = run({"images": pixels}), {"int32": "INT32", "float32": "FP32"}
            return service_pb2.ModelInferResponse(
                outputs=[
                    {"name": n, "datatype": types[a.dtype.name], "shape": a.shape}
                    for n, a in outputs.items()
                ],
                raw_output_contents=[array.tobytes() for array in outputs.values()],
            )

    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Server(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        triton_client.main(str(SAMPLE_IMAGE), f"127.0.0.1:{port}")
    finally:
        server.stop(0)
    [(_, expected)], rows = (
        nmsfuse.detect(fused_sample, SAMPLE_IMAGE),
        np.loadtxt(capsys.readouterr().out.splitlines()),
    )
    assert np.abs(rows[:, 2:] - expected.boxes[0]).max(axis=1).min() < 2


def test_imports_run_one_way():
    layers = [
        "cli",
        "accuracy deploy",
        "runtime",
        "parity ops",
        "exporters",
        "heads",
        "backends images reference",
        "graph",
        "spec",
    ]
    depth = {name: position for position, names in enumerate(layers) for name in names.split()}
    for package in depth:
        for path in (ROOT / "src" / "nmsfuse" / package).rglob("*.py"):
            imported = set(re.findall(r"from nmsfuse\.(\w+)", path.read_text())) & set(depth) - {
                package
            }
            assert all(depth[name] > depth[package] for name in imported), path
