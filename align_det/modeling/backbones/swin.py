"""The Swin Transformer (Liu et al., 2021) for detection: any input size, padded before the window shift.

timm's version pads after the shift, so its features differ when a map's size is not a multiple of the window size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torchvision.ops import stochastic_depth


class SwinTransformer(Backbone):
    """Output the last three stages as res3, res4 and res5, the names that necks expect. The defaults are Swin-T's."""

    def __init__(
        self,
        *,
        width: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        heads: Sequence[int] = (3, 6, 12, 24),
        window: int = 7,
        drop_path: float = 0.2,  # rate of the last block; it increases linearly from 0 at the first
    ) -> None:
        super().__init__()
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, 4, stride=4), "norm": nn.LayerNorm(width)})
        rates = iter(torch.linspace(0, drop_path, sum(depths), device="cpu").tolist())
        self.stages, self.merges, self.norms = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self._out_feature_channels, self._out_feature_strides = {}, {}
        for stage, (depth, num_heads) in enumerate(zip(depths, heads, strict=True)):
            channels = width * 2**stage
            blocks = (_Block(channels, num_heads, window, index % 2 == 1, next(rates)) for index in range(depth))
            self.stages.append(nn.Sequential(*blocks))
            if stage:
                self.merges.append(_PatchMerging(channels // 2))
                self.norms.append(nn.LayerNorm(channels))
                self._out_feature_channels[f"res{stage + 2}"] = channels
                self._out_feature_strides[f"res{stage + 2}"] = 4 * 2**stage
        self._out_features = list(self._out_feature_channels)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        patches = self.patch_embed["proj"](_pad_to_multiple(images.permute(0, 2, 3, 1), 4).permute(0, 3, 1, 2))
        x = self.stages[0](self.patch_embed["norm"](patches.permute(0, 2, 3, 1)).float())  # (B, H, W, C) throughout
        features = {}
        for name, merge, stage, norm in zip(self._out_features, self.merges, self.stages[1:], self.norms, strict=True):
            x = stage(merge(x))
            features[name] = norm(x).permute(0, 3, 1, 2)
        return features


class _Block(nn.Module):
    bias_index: Tensor

    def __init__(self, channels: int, heads: int, window: int, shifted: bool, drop_path: float) -> None:
        super().__init__()
        self.heads, self.window, self.shift, self.drop_path = heads, window, window // 2 * shifted, drop_path
        self.norm1, self.norm2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.qkv, self.proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.fc1, self.fc2 = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        span = 2 * window - 1
        self.position_bias = nn.Parameter(nn.init.trunc_normal_(torch.empty(span * span, heads), std=0.02))
        cells = (torch.arange(window).unsqueeze(1) * span + torch.arange(window)).flatten()
        self.register_buffer("bias_index", cells.unsqueeze(1) - cells + span * span // 2, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + stochastic_depth(self._attend(self.norm1(x)), self.drop_path, "row", self.training)
        return x + stochastic_depth(self.fc2(F.gelu(self.fc1(self.norm2(x)))), self.drop_path, "row", self.training)

    def _attend(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        x = _pad_to_multiple(x, self.window)
        bias = self.position_bias[self.bias_index].permute(2, 0, 1).unsqueeze(0)  # (windows, heads, cells, cells)
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
            # Mask attention between cells that are adjacent only because of the cyclic shift.
            rows, columns = (torch.arange(side, device=x.device) >= side - self.shift for side in x.shape[1:3])
            regions = self._partition_windows((2 * rows.long().unsqueeze(1) + columns.long())[None, :, :, None])[0]
            bias = bias - 100.0 * (regions != regions.mT).unsqueeze(1)

        # Merge the window axis into the head axis, so that the bias broadcasts over the batch.
        qkv = self.qkv(self._partition_windows(x)).unflatten(-1, (3, self.heads, -1)).permute(3, 0, 1, 4, 2, 5)
        bias = bias.expand(qkv.shape[2], -1, -1, -1).flatten(0, 1).unsqueeze(0)
        query, key, value = qkv.flatten(2, 3)
        attended = F.scaled_dot_product_attention(query, key, value, bias.to(qkv.dtype))
        grid = len(x), x.shape[1] // self.window, x.shape[2] // self.window, self.heads, self.window, self.window, -1
        x = attended.reshape(grid).permute(0, 1, 4, 2, 5, 3, 6).reshape(x.shape)
        if self.shift:
            x = x.roll((self.shift, self.shift), (1, 2))
        return self.proj(x[:, :height, :width])

    def _partition_windows(self, x: Tensor) -> Tensor:
        """Reshape (B, H, W, C) to (B, windows, cells, C)."""
        x = x.unflatten(2, (-1, self.window)).unflatten(1, (-1, self.window))
        return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class _PatchMerging(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        quads = _pad_to_multiple(x, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5).flatten(3)
        return self.reduction(self.norm(quads)).float()


def _pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, (0, 0, 0, -x.shape[2] % multiple, 0, -x.shape[1] % multiple))
