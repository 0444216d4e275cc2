"""OTA's assignment against its dense form, and as a share of a training step, on the CPU.

Run from the repository's root: python -m benchmarks.ota_assignment
"""

from functools import partial

from align_det.assignment import OTAAssigner
from align_det.config import build_from_config, get_config
from align_det.engine.precision import Precision
from align_det.engine.trainer import Trainer
from align_det.training.build import build_model
from align_det.utils.memory import keep_freed_memory
from benchmarks.timing import measure_median_seconds
from tests.helpers import CPU, make_random_batch, make_random_boxes, make_random_problem
from tests.reference.ota import dense_ota

SIZE = (800, 1344)


def compare_with_dense_reference() -> None:
    print(f"One image of {SIZE[0]}x{SIZE[1]}, 80 classes\nboxes  no candidate  dense ms  ours ms  ratio  differing")
    for count in (1, 8, 30, 100):
        predictions, targets = make_random_problem(0, [count], SIZE, num_classes=80, sides=(6, 600))
        ours = partial(OTAAssigner(), predictions, targets)
        inputs = predictions.logits[0], predictions.boxes[0], targets.boxes[0], targets.classes[0]
        dense = partial(dense_ota, predictions.grid, *inputs)
        seconds = measure_median_seconds({"dense": dense, "ours": ours}, rounds=5)
        stranded = (~OTAAssigner().select_candidates(predictions, targets).active.any(-1)).sum()
        differing = (ours().matched[0] != dense().matched).sum()
        print(
            f"{count:5}  {stranded:12}  {1e3 * seconds['dense']:8.0f}  {1e3 * seconds['ours']:7.1f}  "
            f"{seconds['dense'] / seconds['ours']:5.0f}  {differing:9}"
        )


def measure_iteration_fraction() -> None:
    cfg = get_config("ota_fcos_R50_1x")
    model, precision = build_model(cfg, CPU), Precision.resolve(CPU, "auto")
    optimizer = build_from_config(cfg.optimizer, params=build_from_config(cfg.optimizer.params, model=model))
    print(f"\nR50, two such images, {precision.name}\nboxes each  step ms  assignment ms  share")
    for count in (8, 100):
        batch = make_random_batch([make_random_boxes(count, SIZE, (6, 600)) for _ in range(2)], SIZE)
        trainer = Trainer(
            model=model, loader=[batch], optimizer=optimizer, lr_multiplier=lambda _: 1e-3, precision=precision
        )
        problem = make_random_problem(0, [count, count], SIZE, num_classes=80, sides=(6, 600))
        calls = {"step": partial(trainer.train, 0, 1), "assignment": partial(model.assigner, *problem)}
        step, assignment = measure_median_seconds(calls, rounds=2).values()
        print(f"{count:10}  {1e3 * step:7.0f}  {1e3 * assignment:13.1f}  {assignment / step:5.2%}")


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do
    compare_with_dense_reference()
    measure_iteration_fraction()
