"""`eval` and `tune`, on the sample detector and generated scenes."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import nmsfuse
from models.scenes import CLASSES, draw_scene
from nmsfuse import NMS
from nmsfuse.accuracy import tuning
from tests.support.paths import SAMPLE

CATEGORY_IDS = (2, 7, 90)
HOSTILE = "<img src=x onerror=alert(1)>"


def as_coco(objects, names=CLASSES):
    """`objects` has the corners and classes of each image."""
    labels = [
        {
            "image_id": 10 * number,
            "category_id": CATEGORY_IDS[label],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
        }
        for number, (boxes, classes) in enumerate(objects.values())
        for (x1, y1, x2, y2), label in zip(boxes.tolist(), classes, strict=True)
    ]
    return {
        "images": [
            {"id": 10 * number, "file_name": path.name} for number, path in enumerate(objects)
        ],
        "categories": [
            {"id": number, "name": name} for number, name in zip(CATEGORY_IDS, names, strict=True)
        ][::-1],
        "annotations": labels,
    }


def write_json(data, name="labels.json"):
    Path(name).write_text(json.dumps(data), encoding="utf-8-sig")
    return name


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder, rng, objects = tmp_path_factory.mktemp("images"), np.random.default_rng(1), {}
    for number in range(24):
        image, boxes, classes = draw_scene(rng, 320, 240)
        path = folder / f"{number:02}{HOSTILE}.{'PNG' if number % 2 else 'png'}"
        image.save(path)
        objects[path] = (boxes, classes) if number != 5 else (boxes[:0], classes[:0])
    return folder, objects


def test_coco_and_yolo_labels_as_people_save_them_give_one_result(cli, scenes):
    folder, objects = scenes
    Path("labels").mkdir()
    for path, (boxes, classes) in objects.items():
        rows = np.c_[boxes[:, :2] + boxes[:, 2:], 2 * (boxes[:, 2:] - boxes[:, :2])] / [
            640,
            480,
            640,
            480,
        ]
        lines = [
            f"{label} {' '.join(map(str, row))} " for label, row in zip(classes, rows, strict=True)
        ]
        if lines:
            Path("labels", f"{path.stem}.TXT").write_bytes(
                ("\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig")
            )
    coco, yolo = (
        cli("eval", SAMPLE, "--images", folder, "--annotations", labels, "--json").json
        for labels in (write_json(as_coco(objects)), "labels")
    )
    assert 40 < coco["AP"] < coco["AP50"] < 100
    assert yolo["AP"] == pytest.approx(coco["AP"], abs=1e-3)
    assert (coco["images"], coco["settings"]["score"]) == (24, 0.001)


def test_a_fused_model_is_measured_as_it_is(cli, scenes, fused_sample):
    folder, objects = scenes
    own = {
        path: (found.boxes, found.classes) for path, found in nmsfuse.detect(fused_sample, folder)
    }
    figures = cli(
        "eval",
        fused_sample,
        "--images",
        folder,
        "--annotations",
        write_json(as_coco(own)),
        "--json",
    ).json
    assert list(own) == list(objects)
    assert (figures["AP"], figures["settings"]["score"]) == (pytest.approx(100), 0.25)


def test_options_change_no_more_of_a_fused_model_than_they_name(cli, scenes):
    folder, objects = scenes
    nmsfuse.attach(SAMPLE, NMS("matrix", score=0.6, sigma=0.3), "fused.onnx", target="plugin")
    Path("names.txt").write_text("\n".join(CLASSES))
    command = (
        "eval",
        "fused.onnx",
        "--images",
        folder,
        "--annotations",
        write_json(as_coco(objects)),
    )
    plain = cli(*command, "--json").json
    assert plain["settings"] == cli("inspect", "fused.onnx", "--json").json["settings"]
    assert cli(*command, "--json", "--names", "names.txt", "--target", "plugin").json == plain
    assert cli(*command, "--json", "--fit", "stretch").json["settings"] == plain["settings"]
    changed = cli(*command, "--json", "--max-det", 3).json
    assert changed["settings"] == plain["settings"] | {"max_det": 3}
    assert changed["AP"] < plain["AP"]
    other = cli(*command, "--json", "--method", "cluster").json["settings"]
    assert other == {"method": "cluster", "score": 0.6, "iou": 0.7, "max_det": 300}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda data: data["categories"][0].update(name="wedge"),
            "has the class 'wedge', and the model does not",
        ),
        (lambda data: data["images"][0].update(file_name="gone.png"), "lists gone.png"),
        (lambda data: data["images"][0].update(width=640, height=480), "was labelled at 640x480"),
        (lambda data: data["annotations"][0].update(image_id=1), "unlisted image"),
        (lambda data: data["annotations"][0].update(bbox=[np.nan, 0, 1, 1]), "is not finite"),
        (lambda data: data.pop("images"), "is not COCO JSON (it lacks 'images')"),
        (lambda data: data["annotations"].clear(), "labels nothing"),
    ],
)
def test_coco_labels_that_do_not_fit_get_a_message_and_no_score(cli, scenes, change, message):
    data = as_coco(scenes[1])
    change(data)
    assert cli("eval", SAMPLE, "--images", scenes[0], "--annotations", write_json(data)).is_refusal(
        message
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "class 3 is not one of the 3 classes"),
        ("0 160 120 30 30", "not pixels"),
        ("0 0,5 0,5 0,1 0,1", "'0,5'"),
        ("0 0.5 0.5 0.1", "not 4 values"),
    ],
)
def test_a_bad_yolo_line_is_named(cli, scenes, line, message):
    Path("labels").mkdir()
    Path("labels", f"{next(iter(scenes[1])).stem}.txt").write_text(f"0 0.5 0.5 0.1 0.1\n{line}\n")
    assert cli("eval", SAMPLE, "--images", scenes[0], "--annotations", "labels").is_refusal(
        "line 2", message
    )


def labelled_by(nms, folder):
    """Labels that are exactly one setting's detections."""
    fused = nmsfuse.attach(SAMPLE, nms, target="plugin")
    return write_json(
        as_coco(
            {path: (found.boxes, found.classes) for path, found in nmsfuse.detect(fused, folder)}
        )
    )


@pytest.mark.parametrize(
    "planted", [{"method": "cluster", "iou": 0.35}, {"method": "soft", "sigma": 1.0}]
)
def test_tune_recovers_a_planted_setting(cli, scenes, planted):
    labels = labelled_by(NMS(**planted), scenes[0])
    result = cli(
        "tune",
        SAMPLE,
        "--images",
        scenes[0],
        "--annotations",
        labels,
        "--objective",
        "f1",
        "--json",
    ).json
    assert len(result["trials"]) >= 200
    assert (result["recommended"], result["held_out"][1]) == (planted, 100)
    attached = cli(
        *shlex.split(result["command"])[1:3],
        "-o",
        "out.onnx",
        *shlex.split(result["command"])[5:],
        "--target",
        "plugin",
        "--json",
    )
    assert planted.items() <= attached.json["settings"].items()


def test_tune_recommends_no_change_where_nothing_is_better(cli, scenes):
    result = cli(
        "tune", SAMPLE, "--images", scenes[0], "--annotations", labelled_by(NMS(), scenes[0])
    )
    assert "Keep cluster (iou 0.7)" in result.out


def test_tunes_own_ap_is_the_evaluators_and_its_report_keeps_names_as_text(cli, scenes):
    names = [HOSTILE, "</figcaption><script>alert(2)</script>", "$x_{$ & {{ 7*7 }}"]
    data = as_coco(scenes[1], names)
    for label in data["annotations"][::9]:
        label["iscrowd"] = 1
    given = (
        SAMPLE,
        "--images",
        scenes[0],
        "--annotations",
        write_json(data),
        "--names",
        ",".join(names),
        "--json",
    )
    result = cli("tune", *given).json
    assert result["overall"][0] == pytest.approx(cli("eval", *given).json["AP"], abs=1e-6)
    assert (
        result["interval"][0]
        <= result["held_out"][1] - result["held_out"][0]
        <= result["interval"][1]
    )
    page = Path("sample-tune.html").read_text()
    assert not any(text in page for text in (HOSTILE, "<script", "://"))
    assert all(text in page for text in ("&lt;img src=x", "&lt;script&gt;", "{{ 7*7 }}"))


def test_interrupting_tune_leaves_the_old_report_and_nothing_else(cli, scenes, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuning, "match", interrupt)
    Path("sample-tune.html").write_text("old")
    assert (
        cli(
            "tune", SAMPLE, "--images", scenes[0], "--annotations", write_json(as_coco(scenes[1]))
        ).status
        == 130
    )
    assert sorted(path.name for path in Path().iterdir()) == ["labels.json", "sample-tune.html"]
    assert Path("sample-tune.html").read_text() == "old"
