"""Times the mixture fit against scikit-learn's, and a burn-in step against one that runs the student on everything.

python -m benchmarks.semi_supervised_parts
"""

from functools import partial

import torch

from align_det.engine.ema import TeacherHook
from align_det.modeling import MixtureThresholds
from benchmarks.timing import measure_median_seconds
from tests.helpers import build_model, load_golden, make_random_batch
from tests.reference.gmm import reference_threshold


def time_gmm() -> None:
    values = load_golden("consistent_teacher/gmm")
    part = MixtureThresholds(num_classes=80)
    part.queues.copy_(values["scores"][values["length"] == 100][-80:])
    calls = {
        "theirs": lambda: [reference_threshold(x) for x in part.queues],
        "ours": lambda: part.compute_thresholds().tolist(),
    }
    assert calls["theirs"]() == calls["ours"]()
    seconds = measure_median_seconds(calls, 9)
    print(f"80 queues: scikit-learn {1e3 * seconds['theirs']:.0f} ms, ours {1e3 * seconds['ours']:.1f} ms")


def time_burn_in() -> None:
    model = build_model("consistent_teacher_R50_10pct", "model.detector.backbone.bottom_up.norm=FrozenBN")
    TeacherHook(model.to(memory_format=torch.channels_last))
    model.student.backbone.bottom_up.stem.conv1.weight.data /= 1e4  # random weights have no statistics to hold them
    labeled, *others = make_random_batch([[[20, 30, 120, 140]]] * 5, size=(256, 352))
    views = [{"image": x["image"], "strong_image": x["image"], "weak_to_strong": torch.eye(2, 3)} for x in others]

    def step(iteration: int) -> None:
        model.burn_in.update_phase(iteration, 180_000)
        sum(model([labeled, *views]).values()).backward()

    seconds = measure_median_seconds({"burn-in": partial(step, 0), "full": partial(step, 10_000)}, 3)
    print(f"R50, 1 + 4 images of 256x352: burn-in {seconds['burn-in']:.2f} s, full step {seconds['full']:.2f} s")


if __name__ == "__main__":
    time_gmm()
    time_burn_in()
