"""timm's hierarchical classifiers as backbones, and a cache for timm's rotary position embeddings (RoPE)."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn

from align_det.errors import UserError, check_choice, get_first_line
from align_det.modeling.layers import replace_convolutions
from align_det.ops.conv import BatchNorm
from align_det.ops.host import constant_of_shapes

TOKENS = "tokens"  # key of an extra backbone output: the last layer's standardized features
_STRIDES = (4, 8, 16, 32)
_PROBE_SIZE = (96, 160)  # differs from every model's native input size


class TimmBackbone(Backbone):
    """Output a timm model's stages as res2 to res5. train.init_checkpoint=timm://NAME loads its pretrained weights.

    A model with a fixed input size, such as MaxViT or EfficientFormer, processes an image in tiles of that size.

    Args:
        name: timm model name, such as "convnext_atto", with or without a pretrained tag.
        freeze_at: freeze the weights and statistics up to this stage, where 2 is res2. 0 freezes nothing.
        tokens: also output res5 under the `TOKENS` key, for a dense detector's `ClassShortcut`.
        options: extra arguments of `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self, *, name: str, freeze_at: int = 0, tokens: bool = False, options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        options = dict(options or {})
        if name.startswith("swin"):
            options.setdefault("strict_img_size", False)
        network = create_network(name, **options)
        native_size = tuple(network.pretrained_cfg["input_size"][1:])
        self.indices: list[int] | None = None  # of the stages, if the model supports `forward_intermediates`
        stages = _select_stages(getattr(network, "feature_info", []))
        if stages and _try_prune(network, [stage["index"] for stage in stages]):
            self.indices = [stage["index"] for stage in stages]
        else:
            network, stages = _create_feature_extractor(name, options)
        self.timm = network.apply(replace_convolutions)

        self._out_feature_strides = {f"res{stride.bit_length() - 1}": stride for stride in _STRIDES}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = {x: stage["num_chs"] for x, stage in zip(self._out_features, stages, strict=True)}
        self.token_channels = self._out_feature_channels["res5"] if tokens else None
        self.standardise = nn.BatchNorm2d(self.token_channels, affine=False) if self.token_channels else None
        self.tile = None if self._find_forward_error(_PROBE_SIZE) is None else native_size
        if self.tile and (error := self._find_forward_error(self.tile)):
            raise UserError(f"timm's {name} cannot be used as a backbone: {error}. Choose another model.")
        check_choice("The backbone's freeze_at", freeze_at, [0, 2, 3, 4, 5])
        if freeze_at:
            self._freeze(f"res{freeze_at}")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, BatchNorm) and module.affine and not module.weight.requires_grad:
                module.eval()
        return self

    def get_pretrained_network(self) -> nn.Module:
        return self.timm

    def _freeze(self, stage: str) -> None:
        """Freeze the parameters that `stage` depends on. A backward pass finds them regardless of layer names."""
        with torch.enable_grad():
            self.eval()(torch.zeros(1, 3, *_PROBE_SIZE))[stage].sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad, parameter.grad = parameter.grad is None, None
        self.train()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self._forward_stages(images) if self.tile is None else self._forward_tiled(images, self.tile)
        tokens = {} if self.standardise is None else {TOKENS: self.standardise(stages[-1])}
        return dict(zip(self._out_features, stages, strict=True)) | tokens

    def _forward_stages(self, images: Tensor) -> list[Tensor]:
        if self.indices is None:
            return self.timm(images)
        return self.timm.forward_intermediates(images, indices=self.indices, intermediates_only=True)

    def _forward_tiled(self, images: Tensor, tile: tuple[int, int]) -> list[Tensor]:
        (batch_size, _, height, width), (tile_height, tile_width) = images.shape, tile
        rows, columns = (height + tile_height - 1) // tile_height, (width + tile_width - 1) // tile_width
        padded = F.pad(images, (0, columns * tile_width - width, 0, rows * tile_height - height))
        tiles = padded.reshape(batch_size, 3, rows, tile_height, columns, tile_width).permute(0, 2, 4, 1, 3, 5)
        stages = []
        for stride, stage in zip(_STRIDES, self._forward_stages(tiles.reshape(-1, 3, *tile)), strict=True):
            by_tile = stage.reshape(batch_size, rows, columns, *stage.shape[1:]).permute(0, 3, 1, 4, 2, 5)
            stitched = by_tile.reshape(batch_size, stage.shape[1], rows * stage.shape[2], columns * stage.shape[3])
            stages.append(stitched[..., : (height + stride - 1) // stride, : (width + stride - 1) // stride])
        return stages

    @torch.no_grad()
    def _find_forward_error(self, size: tuple[int, int]) -> str | None:
        self.timm.eval()
        try:
            shapes = [stage.shape[1:] for stage in self._forward_stages(torch.zeros(1, 3, *size))]
        except (AssertionError, RuntimeError) as error:
            return get_first_line(error)
        finally:
            self.timm.train()
        expected = [(x.channels, size[0] // x.stride, size[1] // x.stride) for x in self.output_shape().values()]
        return None if shapes == expected else "its feature map sizes do not match their strides"


def create_network(name: str, **options: Any) -> Any:
    """Create a randomly initialized timm model."""
    import timm  # slow to import

    if ":" in name or not timm.is_model(name):  # with a colon, timm would download a config from any source
        raise UserError(f"timm has no model {name!r}. Use a timm model name, such as convnext_atto.")
    # A stored config is untrusted, and these options would make timm read arbitrary files or hosts.
    if unsafe := [key for key in options if key.startswith(("pretrained", "checkpoint", "cache"))]:
        raise UserError(f"{unsafe[0]} is not allowed as a backbone option. Load weights with train.init_checkpoint.")
    try:
        return timm.create_model(name, **options)
    except (TypeError, RuntimeError) as error:
        raise UserError(f"timm cannot build {name} with {options}: {get_first_line(error)}.") from None


def _select_stages(feature_info: Any) -> list[dict[str, Any]]:
    """Return the last stage at each stride, or [] if one is missing. Indices are negative, which suits all models."""
    infos = list(feature_info)
    by_stride = {info["reduction"]: info | {"index": index - len(infos)} for index, info in enumerate(infos)}
    return [by_stride[stride] for stride in _STRIDES] if by_stride.keys() >= set(_STRIDES) else []


def _try_prune(classifier: Any, indices: list[int]) -> bool:
    """Remove the layers after the stages at `indices`, and return whether the model supports that."""
    with suppress(AssertionError, AttributeError):
        classifier.prune_intermediate_layers(indices, prune_norm=True, prune_head=True)
        classifier.head = None  # pruning leaves a norm in some heads, which would never receive a gradient
        return True
    return False


def _create_feature_extractor(name: str, options: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
    """Rebuild the model with timm's older `features_only` API, and return it with its stages."""
    network = create_network(name, features_only=True, **options)
    stages = _select_stages(network.feature_info.info)
    if not stages:
        raise UserError(
            f"timm's {name} has no stages at strides 4 to 32, which a feature pyramid requires. For a "
            "non-hierarchical vision transformer, use ViTBackbone."
        )
    indices = [len(network.feature_info.info) + stage["index"] for stage in stages]
    return create_network(name, features_only=True, out_indices=indices, **options), stages


def cache_rotary_embedding(network: Any) -> None:
    """Replace the `rope` module of a timm transformer, if its table depends on the token grid's shape alone.

    Learned frequencies and randomly augmented coordinates change between forward passes, so they are not cached.
    """
    from timm.layers import RotaryEmbeddingCat, RotaryEmbeddingDinoV3

    rope = getattr(network, "rope", None)
    if isinstance(rope, RotaryEmbeddingCat):
        network.rope = _CachedRotaryEmbedding(rope)
    elif isinstance(rope, RotaryEmbeddingDinoV3) and not rope.aug_active:
        network.rope = _CachedDinoV3Embedding(rope)


class _CachedRotaryEmbedding(nn.Module):
    """Cache the table of `rope` by shape, device and dtype. `rope` has no entry in the state dict."""

    def __init__(self, rope: Any) -> None:
        super().__init__()
        self.rope = rope

    def get_embed(self, shape: Sequence[int] | None = None) -> Tensor:
        """Return the (rows * columns, 2 * head channels) sines and cosines for a token grid of `shape`."""
        if shape is None:  # with dynamic_img_size=False, timm keeps the table in a buffer
            return self.rope.get_embed()
        if torch.compiler.is_compiling():  # the sizes may be symbolic, so the graph computes the table
            return self.compute_on_device(shape)
        frequencies = next(self.rope.buffers())
        return _get_cached_table(self.rope, tuple(shape), frequencies.device, frequencies.dtype)

    def compute_on_device(self, shape: Sequence[int]) -> Tensor:
        return self.rope.get_embed(shape)


class _CachedDinoV3Embedding(_CachedRotaryEmbedding):
    """timm computes DINOv3's coordinates on the host, and a CUDA graph cannot capture their transfer."""

    def compute_on_device(self, shape: Sequence[int]) -> Tensor:
        from timm.layers.pos_embed_sincos import make_coords_dinov3

        rope, (rows, columns) = self.rope, shape
        coordinates = make_coords_dinov3(
            rows, columns, rope.normalize_coords, rope.grid_indexing, rope.grid_offset, device=rope.periods.device
        )
        return torch.cat(rope._get_pos_embed_from_coords(coordinates), dim=-1)


@constant_of_shapes
def _get_cached_table(rope: Any, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """`device` and `dtype` are those of the buffers of `rope`, and serve only as cache keys."""
    return rope.get_embed(shape)
