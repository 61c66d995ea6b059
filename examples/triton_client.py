"""Sends an image to a model that `nmsfuse triton` wrote: triton_client.py IMAGE [HOST:PORT]

It needs `pip install tritonclient[grpc] pillow`. It prepares the image as the YOLO families
expect; `nmsfuse inspect` shows what another model does.
"""

import sys

import numpy as np
from PIL import Image, ImageOps
from tritonclient import grpc

MODEL = "detector"


def main(path: str, address: str = "localhost:8001") -> None:
    client = grpc.InferenceServerClient(address)
    [image_input] = client.get_model_metadata(MODEL).inputs
    height, width = (side if side > 0 else 640 for side in image_input.shape[2:])

    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    fitted = ImageOps.pad(image, (width, height), color=(114, 114, 114))
    request = grpc.InferInput(image_input.name, [1, 3, height, width], "FP32")
    request.set_data_from_numpy(np.asarray(fitted, np.float32).transpose(2, 0, 1)[None] / 255)
    reply = client.infer(MODEL, [request])

    scale = min(width / image.width, height / image.height)
    margins = np.tile((np.array([width, height]) - np.array(image.size) * scale) / 2, 2)
    for row in range(reply.as_numpy("num_dets")[0, 0]):
        box, score, label = (
            reply.as_numpy(f"det_{name}")[0, row] for name in ("boxes", "scores", "classes")
        )
        print(label, f"{score:.3f}", *((box - margins) / scale).round(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
