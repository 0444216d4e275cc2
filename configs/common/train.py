"""Every setting under `train`, with its default."""

import align_det.compat.lazyconfig_script  # so that Detectron2's own script can read timm://
from align_det.compat.lazyconfig_script import make_placeholder
from align_det.config import derivable

train = {
    "output_dir": make_placeholder("train.output_dir", ""),  # empty: output/ and the config's name
    "init_checkpoint": "",  # a file, a run directory, a URL, detectron2://PATH or timm://MODEL
    "init_detail": "",  # likewise, for a ViTBackbone's `detail`, where init_checkpoint has no weights for it
    "trust_checkpoint": False,  # lets init_checkpoint unpickle arbitrary Python objects, and so run code
    "max_iter": derivable(90_000),
    "epochs": None,  # if set, max_iter is derived from it
    "minutes": None,  # if set, max_iter is the number of iterations that fit into that time
    "teacher": "",  # a trained run that provides the pseudo-labels
    "device": make_placeholder("train.device", "auto"),  # cuda if there is a GPU, else cpu
    "seed": 0,  # negative: a random one
    "amp": {"enabled": make_placeholder("train.amp.enabled", True), "precision": "auto"},
    "replay": True,  # on a GPU, capture and replay the iterations as CUDA graphs
    "compile": "auto",  # on a GPU, if the run is long enough to amortize it; or None, "default" or "max-autotune"
    "ema": {"enabled": derivable(False), "decay": 0.9998},
    "max_gradient_norm": None,
    "micro_batch_size": None,  # the maximum images per forward pass and rank; gradients accumulate over the batch
    "ddp": {"broadcast_buffers": False},  # read by Detectron2's own script only
    "log_period": 20,
    # None: four times per run, and at least every 5,000 iterations. 0: only at the end
    "eval_period": make_placeholder("train.eval_period", None),
    "checkpointer": {
        "period": make_placeholder("train.checkpointer.period", None),  # as for eval_period
        "max_to_keep": 2,
    },
    "best_metric": "bbox/AP",
    "best_mode": None,  # "max" or "min". None: the metric's own direction
    "hooks": [],  # Detectron2 HookBases, such as L(EarlyStopping)(patience=3)
    "writers": [],  # Detectron2 EventWriters, besides those of metrics.json and TensorBoard
    # The reference conditions of the derivable values.
    "recipe": {
        "batch_size": 16,
        "epochs": None,  # if set, other datasets train for as many epochs
        "dataset_size": None,  # if set, max_iter scales with the square root of the image count
        "device": None,  # if set, as "cpu" or "cuda", max_iter scales with the device type
        "small_object": 14,  # pixels. A derivable image size increases until 90% of the objects are larger
        "max_image_size": 512,  # the upper bound of that increase
    },
}
