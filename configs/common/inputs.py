"""The channel order and normalization that each family of ImageNet weights expects."""

from align_det.config import derivable

caffe = {"input_format": "BGR", "pixel_mean": [103.530, 116.280, 123.675], "pixel_std": [1.0, 1.0, 1.0]}
torchvision = {
    "input_format": "RGB",
    "pixel_mean": derivable([123.675, 116.28, 103.53]),  # some of timm's weights expect others
    "pixel_std": derivable([58.395, 57.12, 57.375]),
}
