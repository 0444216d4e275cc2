"""COCO as the papers load it. `--data` replaces it with another dataset."""

from detectron2.config import LazyCall as L
from omegaconf import OmegaConf

from align_det.config import derivable
from align_det.data import RandomFlip, Resize, TrainLoader, ValidationLoader, load_split
from align_det.evaluation import build_evaluators

dataloader = OmegaConf.create(flags={"allow_objects": True})
dataloader.source = None  # $DETECTRON2_DATASETS/coco
dataloader.background = []  # the dataset's directories of background images, which have no objects and no labels
dataloader.white_level = "auto"  # the pixel value of white in high-bit-depth images
dataloader.image_size = 800
dataloader.masks = False
dataloader.unlabeled = None  # a directory of images, for semi-supervised training
dataloader.labeled_percent = 100  # the remaining training images are used as unlabeled data
dataloader.fold = 1  # the seed of that split

dataloader.train = L(TrainLoader)(
    dataset=L(load_split)(
        source="${dataloader.source}",
        name="train",
        masks="${dataloader.masks}",
        labeled_percent="${dataloader.labeled_percent}",
        fold="${dataloader.fold}",
        background="${dataloader.background}",
    ),
    augmentations=[L(Resize)(short_side="${dataloader.image_size}"), L(RandomFlip)()],
    image_format="${model.input_format}",
    total_batch_size=16,
    keep_background=derivable(False),
    num_workers=None,  # up to eight per GPU, and none on a CPU
    seed="${train.seed}",
)

dataloader.test = L(ValidationLoader)(
    dataset=L(load_split)(
        source="${dataloader.source}", name="val", masks="${dataloader.masks}", background="${dataloader.background}"
    ),
    augmentations=[L(Resize)(short_side="${dataloader.image_size}")],
    image_format="${model.input_format}",
    num_workers=None,
)

dataloader.evaluator = L(build_evaluators)(dataset="${dataloader.test.dataset}")
