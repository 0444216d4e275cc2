"""Times deformable attention's sampling against its usual grid_sample form, as an encoder layer calls it.

python -m benchmarks.deformable_attention

It uses a GPU if there is one, and there the Triton kernel.
"""

from functools import partial

import torch

from align_det.ops.deformable import deformable_attention
from benchmarks.timing import measure_median_seconds
from tests.reference.deformable import reference_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_inputs(images: int, height: int, width: int) -> tuple[list[tuple[int, int]], list[torch.Tensor]]:
    shapes = [(-(-height // stride), -(-width // stride)) for stride in (8, 16, 32, 64)]
    extents = torch.tensor(shapes).flip(1)
    cells = [torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) for rows, columns in shapes]
    centers = torch.cat([(level + 0.5) / extent for level, extent in zip(cells, extents, strict=True)])
    offsets = 2.5 * torch.randn(images, len(centers), 8, 4, 4, 2)
    positions = centers[:, None, None, None] * extents.unsqueeze(1) - 0.5 + offsets
    tensors = torch.randn(images, len(centers), 8, 32), positions, torch.rand(positions.shape[:-1])
    return shapes, [tensor.to(DEVICE).requires_grad_() for tensor in tensors]


def run(attend, shapes, leaves, backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        output = attend(leaves[0], shapes, *leaves[1:])
    if backward:
        torch.autograd.grad(output, leaves, output.detach())


if __name__ == "__main__":
    torch.manual_seed(0)
    for images, height, width in [(1, 192, 256), (2, 512, 672), (1, 800, 1333)]:
        shapes, leaves = make_inputs(images, height, width)
        for backward in (False, True):
            forms = {"usual": reference_attention, "ours": deformable_attention}
            seconds = measure_median_seconds(
                {x: partial(run, form, shapes, leaves, backward) for x, form in forms.items()}, 3
            )
            print(
                f"{images} x {leaves[0].shape[1]:,} tokens, forward{' and backward' * backward}: "
                f"usual {1e3 * seconds['usual']:.0f} ms, ours {1e3 * seconds['ours']:.0f} ms, "
                f"{seconds['usual'] / seconds['ours']:.1f}x"
            )
