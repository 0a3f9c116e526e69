"""Flip a batch of images with an exported model, using onnxruntime and numpy alone.

    python export/batch_inference.py runs/joint/model.onnx images.npy counterfactuals.npz

`images.npy` holds uint8 [N, H, W, C] at the size that the model was trained on. This is the file's single pass: an
image that it does not flip is marked in `flipped`, and `cfx_dist.Explainer` would search on for it.
"""

import json
import os
import sys

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at the import
import onnxruntime

BATCH = 64


def flip(model: str, images: np.ndarray) -> dict[str, np.ndarray]:
    # For a GPU: call onnxruntime.preload_dlls(), and put "CUDAExecutionProvider" first.
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    card = json.loads(session.get_modelmeta().custom_metadata_map["cfx"])
    outputs = card["outputs"]
    if not card["classifier_inside"] or outputs["kind"] == "regression":
        sys.exit("This example needs a file that holds a classifier. Use cfx_dist.Explainer for this one.")
    if list(images.shape[1:]) != card["shape"] or not len(images):
        sys.exit(f"The model takes a batch of {card['shape']}, and the images are {list(images.shape)}.")

    moved, names, parts = outputs["explained"][0], ["counterfactual", "before", "after"], []
    for start in range(0, len(images), BATCH):
        batch = images[start : start + BATCH]
        target = np.full(len(batch), -1, np.float32)  # -1 asks for a flip, and 0 to 1 for that probability
        parts.append(session.run(names, {"image": batch, "target": target, "output": np.full(len(batch), moved)}))
    counterfactuals, before, after = map(np.concatenate, zip(*parts, strict=True))

    def answer(probabilities: np.ndarray) -> np.ndarray:
        if outputs["kind"] == "softmax":
            return probabilities.argmax(1)
        return probabilities[:, moved] > outputs["thresholds"][moved]

    flipped = answer(before) != answer(after)
    return {"counterfactuals": counterfactuals, "before": before, "after": after, "flipped": flipped}


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    result = flip(sys.argv[1], np.load(sys.argv[2]))
    np.savez(sys.argv[3], **result)
    print(f"{result['flipped'].sum()} of {len(result['flipped'])} images flipped: {sys.argv[3]}")
