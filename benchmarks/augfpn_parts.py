"""What each of AugFPN's parts adds to a training step and to inference, on the CPU.

Run from the repository's root: python -m benchmarks.augfpn_parts
"""

from functools import partial

import torch

from align_det.checkpoint import load_weights, read_checkpoint
from align_det.config import apply_overrides, build_from_config, get_config
from align_det.engine.precision import Precision
from align_det.engine.trainer import Trainer
from align_det.training.build import build_model
from align_det.utils.memory import keep_freed_memory
from benchmarks.timing import measure_median_seconds
from tests.helpers import CPU, make_random_batch, make_random_boxes

SIZE = (512, 672)
NO_CONTEXT = {"residual feature augmentation": "model.backbone.residual_augmentation=False"}
SWITCHES_OFF = {
    "augfpn_retinanet_R50_1x": NO_CONTEXT | {"consistent supervision": "model.auxiliary=None"},
    "augfpn_faster_rcnn_R50_1x": NO_CONTEXT
    | {
        "consistent supervision": "model.roi_heads.auxiliary=None",
        "soft RoI selection": "model.roi_heads.soft_selection=False",
    },
}


def build_timed_calls(name: str, overrides: list[str], batch: list) -> tuple[partial, partial]:
    cfg = get_config(name)
    apply_overrides(cfg, overrides)
    torch.manual_seed(0)
    model, precision = build_model(cfg, CPU), Precision.resolve(CPU, "auto")
    load_weights(model, read_checkpoint(cfg.train.init_checkpoint), strict=False)
    optimizer = build_from_config(cfg.optimizer, params=build_from_config(cfg.optimizer.params, model=model))
    trainer = Trainer(model=model, loader=[batch], optimizer=optimizer, lr_multiplier=lambda _: 0, precision=precision)

    def run(training: bool) -> None:
        model.train(training)
        if training:
            trainer.train(0, 1)
        else:
            with precision.autocast():
                model.predict(batch)

    return partial(run, True), partial(run, False)


def main() -> None:
    torch.manual_seed(0)
    batch = make_random_batch([make_random_boxes(8, SIZE, (16, 400))], SIZE)
    for name, switches in SWITCHES_OFF.items():
        calls = {}
        for kept in ["plain FPN", *switches]:
            others_off = [override for part, override in switches.items() if part != kept]
            calls[f"{kept} step"], calls[f"{kept} inference"] = build_timed_calls(name, others_off, batch)
        seconds = measure_median_seconds(calls, rounds=3)
        print(f"{name}, one image of {SIZE[0]}x{SIZE[1]}")
        for kept in ["plain FPN", *switches]:
            print(
                f"  {kept:30} step {seconds[f'{kept} step']:5.2f} s   inference {seconds[f'{kept} inference']:5.2f} s"
            )


if __name__ == "__main__":
    keep_freed_memory()  # as the commands do
    main()
