"""The base of MMDetection's 1x recipes: its ResNet-50 and FPN, its resizing, and weight decay on every parameter."""

from detectron2.config import LazyCall as L

from align_det.modeling import FeaturePyramid, build_resnet

from .data import dataloader
from .sgd import build_epoch_schedule, optimizer
from .train import train

backbone = L(FeaturePyramid)(
    bottom_up=L(build_resnet)(depth=50, norm="FixedStatsBN"), out_channels=256, relu_before_p7=False, init="glorot"
)
train.init_checkpoint = "timm://resnet50.tv_in1k"

dataloader.train.augmentations[0].antialias = dataloader.test.augmentations[0].antialias = False
optimizer.params.decay_norms = True
lr_multiplier = build_epoch_schedule(train, epochs=12, milestones=(8, 11))
