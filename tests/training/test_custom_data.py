"""Dataset properties that a run stores apply to evaluation, resuming, prediction and export."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from align_det import Detector
from align_det.cli import main
from align_det.data import load_split
from tests.data.writers import make_random_image
from tests.training.runs import load_run_checkpoint, run_training

ONE_ITER = "train.max_iter=1"


def add_images(directory, indices, labeled=True):
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        make_random_image(index, (64, 64)).save(directory / f"{index}.jpg")
        if labeled:
            (directory / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    if labeled:
        (directory / "classes.txt").write_text("cat")
    return directory


def test_holdout_dataset_grows_keeps_same_images(tmp_path, capsys):
    data = add_images(tmp_path / "data", range(10))
    run = run_training(data, tmp_path / "run", ONE_ITER)
    held_out = (run / "held_out.txt").read_text()
    add_images(data, range(10, 40))
    assert len(load_split(str(data), "val").records) == 8
    capsys.readouterr()
    main(["evaluate", str(run)])
    assert "Evaluating: 2 images" in capsys.readouterr().out
    run_training(data, run, "--eval-only")
    assert "Evaluating on 2 images" in capsys.readouterr().out
    run_training(data, run, "train.max_iter=2", "--resume")
    assert "Training: 38 images" in capsys.readouterr().out
    assert (run / "held_out.txt").read_text() == held_out


def test_evaluate_split_with_training_images_excludes_them(tmp_path, capsys):
    for name, indices in {"train": range(4), "val": [4], "test": [0, 1, 5]}.items():
        add_images(tmp_path / "data" / name, indices)
    add_images(tmp_path / "data/train/empty", [6], labeled=False)
    Image.open(tmp_path / "data/test/0.jpg").save(tmp_path / "data/test/0.jpg", quality=50)
    run = run_training(tmp_path / "data", tmp_path / "run", ONE_ITER, "--background", "train/empty")
    assert "Training: 5 images" in capsys.readouterr().out

    main(["evaluate", str(run), "--split", "test"])
    log = capsys.readouterr().out
    assert "Evaluating: 1 images" in log
    assert "Images that the model was trained on, excluded from the metrics: 2" in log
    (tmp_path / "data/test/5.jpg").unlink()
    with pytest.raises(SystemExit, match="trained on 2 of its 2 images, so none can be evaluated"):
        main(["evaluate", str(run), "--split", "test"])
    main(["evaluate", str(run), "--split", "train"])
    assert "trained on 5 of its 5 images" in "".join(capsys.readouterr())


def test_white_level_12_bit_dataset_applies_to_prediction_and_export(tmp_path):
    data = add_images(tmp_path / "data", range(5))
    for file in list(data.glob("*.jpg")):
        Image.fromarray(np.asarray(Image.open(file).convert("L")).astype(np.uint16) * 16).save(file.with_suffix(".png"))
        file.unlink()
    run = run_training(data, tmp_path / "run", ONE_ITER, "model.postprocessor.score_threshold=0")
    assert load_run_checkpoint(run)["config"]["dataloader"]["white_level"] == 4095

    dark = np.asarray(make_random_image(9, (64, 64)).convert("L")).astype(np.uint16) * 3  # on its own, it has 10 bits
    Image.fromarray(dark).save(tmp_path / "dark.png")
    as_bytes = (dark * (255 / 4095)).round().astype(np.uint8)
    detector = Detector.load(run, score_threshold=0.0, precision="fp32")
    expected = detector(as_bytes)
    assert len(expected)
    for image in (tmp_path / "dark.png", dark, dark.astype(np.float32)):
        assert torch.equal(detector(image).scores, expected.scores)

    main(["export", str(run), "--output", str(tmp_path / "model.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    _, scores, _ = session.run(None, {"image": np.dstack([dark] * 3).astype(np.float32)})
    assert session.get_modelmeta().custom_metadata_map["white_level"] == "4095"
    assert scores[:10] == pytest.approx(expected.scores[:10].numpy(), abs=1e-5)

    # Format 1 checkpoints were trained with the full 16-bit range.
    content = load_run_checkpoint(run) | {"format_version": 1}
    del content["config"]["dataloader"]["white_level"]
    torch.save(content, tmp_path / "old.pth")
    assert Detector.load(tmp_path / "old.pth").read_pixels(dark).max() == round(dark.max() / 257)
