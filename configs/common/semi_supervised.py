"""Consistent-Teacher's views, schedules and datasets."""

from detectron2.config import LazyCall as L

from align_det.config import derivable
from align_det.data import RandomColorOp, RandomErase, RandomFlip, RandomGeometricOp, RandomOrder, Resize
from align_det.modeling import FixedThreshold

from .models.fam3d import use_retinanet
from .sgd import build_step_schedule

DATASETS = "${oc.env:DETECTRON2_DATASETS,datasets}"


def use_published_views(dataloader, **resize):
    labeled = [L(Resize)(short_side="${dataloader.image_size}", antialias=False, **resize), L(RandomFlip)()]
    # Interpolations, so that an override of the resize or the horizontal flip applies to every view.
    weak = [f"${{dataloader.train.augmentations.{index}}}" for index in range(len(labeled))]
    distortions = L(RandomOrder)(augmentations=[L(RandomColorOp)(), L(RandomGeometricOp)()])
    dataloader.train.update(
        augmentations=[*labeled, L(RandomColorOp)()],
        weak_augmentations=weak,
        strong_augmentations=[*weak, distortions, L(RandomErase)()],
    )


def set_batch_sizes(dataloader, train, *, labeled, unlabeled):
    dataloader.train.total_batch_size = train.recipe.batch_size = labeled
    dataloader.train.unlabeled_batch_size = derivable(unlabeled)


def build_teacher_schedule(model, train, *, max_iter, burn_in, momentum, milestones=()):
    """Store the published `burn_in` and EMA `momentum` as fractions of `max_iter`, and return the schedule."""
    model.update(burn_in=burn_in / max_iter, ema_span=round(1 / (1 - momentum)) / max_iter)
    train.recipe.epochs = None
    return build_step_schedule(train, max_iter=max_iter, milestones=milestones, warmup_iter=500)


def use_paper_pseudo_labels(model):
    """Use only hard pseudo-labels above the thresholds, starting exactly at the end of the burn-in."""
    model.update(soft_labels=False, ready_at=0.0)


def use_fixed_threshold(model):
    model.pseudo_filter = L(FixedThreshold)(num_classes="${..num_classes}", threshold=0.5)
    model.update(clip_teacher_boxes=True, ignore_doubtful=False)


def use_mean_teacher(model):
    use_paper_pseudo_labels(model)
    use_fixed_threshold(model)
    use_retinanet(model.detector)
