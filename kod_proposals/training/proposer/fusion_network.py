"""The architecture of the shipped network and of weights in formats 1 and 2. It can only be fine-tuned.

A base network, which is a pruned MobileNetV4-Conv-Small with a top-down neck, gives the embeddings. A fusion head joins
its maps with DINOv2's tokens to predict the cells. Without a head, the base network predicts them itself.

The attribute names of the modules are the keys of `proposer.npz`.
"""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kod_proposals.core.array_types import Array
from kod_proposals.proposing.learned.decoding import MASK_BASIS_COUNT, MASK_COEFFICIENT_COUNT
from kod_proposals.proposing.learned.dino_features import LOOKUP_CELL_SIDE_PX, TOKEN_CHANNEL_COUNT, compute_tokens
from kod_proposals.training.proposer.architecture import upsample_twice

FUSION_WEIGHTS_FORMAT = 2
HEAD_PREFIX = "top."
HEAD_COARSE_DIM = 128
HEAD_FINE_DIM = 64
STAGE_BLOCK_COUNT = 6
MIN_HALF_PRECISION_SIZE = 2001  # The first layer is smaller, and its values span more than float16 resolves.
TRAINING_TOKEN_SIDES_PX = (32, 20, 32, 25)  # Each batch draws one, so that one head serves every `token_side`.
MISSING_TOKEN_PROBABILITY = 0.3  # Of a view in which some cells have no token, as after a camera movement.


class _ArrayConvolution(nn.Conv2d):
    """The convolution `name` of a weights file, at the stored width and with its batch normalisation folded in."""

    def __init__(self, arrays: Mapping[str, Array], name: str, stride: int = 1, has_relu: bool = True) -> None:
        output_dim, input_dim, kernel_size, _ = arrays[f"{name}.weight"].shape
        groups = output_dim if input_dim == 1 else 1
        super().__init__(input_dim * groups, output_dim, kernel_size, stride, kernel_size // 2, groups=groups)
        self.load_state_dict({key: torch.from_numpy(arrays[f"{name}.{key}"]) for key in ("weight", "bias")})
        self.stored_name = name
        self.has_relu = has_relu

    def forward(self, features: Tensor) -> Tensor:
        output = super().forward(features)
        return output.relu() if self.has_relu else output


class _InvertedBottleneck(nn.Sequential):
    """A block of MobileNetV4. A stage's first block halves the resolution, and the others are residual."""

    def __init__(self, arrays: Mapping[str, Array], stage: int, index: int) -> None:
        super().__init__()
        self.is_residual = index > 0
        for layer in ("dw_start", "pw_exp", "dw_mid", "pw_proj"):
            name = f"blocks.{stage}.{index}.{layer}"
            if f"{name}.weight" in arrays:
                stride = 2 if layer == "dw_mid" and index == 0 else 1
                self.append(_ArrayConvolution(arrays, name, stride, has_relu=layer in ("pw_exp", "dw_mid")))

    def forward(self, features: Tensor) -> Tensor:
        output = super().forward(features)
        return features + output if self.is_residual else output


class _Neck(nn.Module):
    """The base network's top-down path to a stride of 8. `head` maps its output to cells."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__()
        self.from32 = _ArrayConvolution(arrays, "from32", has_relu=False)
        self.from16 = _ArrayConvolution(arrays, "from16", has_relu=False)
        self.from8 = _ArrayConvolution(arrays, "from8", has_relu=False)
        self.at16 = nn.Sequential(_ArrayConvolution(arrays, "at16.0"), _ArrayConvolution(arrays, "at16.1", 1, False))
        self.at8 = nn.Sequential(_ArrayConvolution(arrays, "at8.0"), _ArrayConvolution(arrays, "at8.1"))
        self.head = _ArrayConvolution(arrays, "head", has_relu=False)

    def forward(self, at8: Tensor, at16: Tensor, at32: Tensor) -> Tensor:
        coarse = self.at16(self.from16(at16) + upsample_twice(self.from32(at32)))
        return self.at8(self.from8(at8) + upsample_twice(coarse))


def _make_unit(input_dim: int, output_dim: int, size: int = 1, stride: int = 1, has_relu: bool = True) -> nn.Module:
    convolution = nn.Conv2d(input_dim, output_dim, size, stride, size // 2, bias=False)
    activation = nn.ReLU() if has_relu else nn.Identity()
    return nn.Sequential(OrderedDict(conv=convolution, bn=nn.BatchNorm2d(output_dim), act=activation))


class _ResidualUnit(nn.Sequential):
    def __init__(self) -> None:
        dim = HEAD_COARSE_DIM
        super().__init__(_make_unit(dim, dim, 3), _make_unit(dim, dim, 3, has_relu=False))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class _FusionHead(nn.Module):
    def __init__(self, neck_dim: int) -> None:
        super().__init__()
        coarse_dim = HEAD_COARSE_DIM
        fine_dim = HEAD_FINE_DIM
        self.from_tokens = _make_unit(TOKEN_CHANNEL_COUNT, coarse_dim, has_relu=False)
        self.from16 = _make_unit(96, coarse_dim, has_relu=False)
        self.down16 = _make_unit(coarse_dim, coarse_dim, 3)
        self.at32 = nn.Sequential(_make_unit(coarse_dim, coarse_dim, 3, 2), *(_ResidualUnit() for _ in range(3)))
        self.up16 = nn.Sequential(_make_unit(coarse_dim, 96, 3), _make_unit(96, fine_dim, has_relu=False))
        self.from4 = _make_unit(32, fine_dim, 3, 2, has_relu=False)
        self.from8 = _make_unit(64, fine_dim, has_relu=False)
        self.from_neck = _make_unit(neck_dim, fine_dim, has_relu=False)
        self.at8 = nn.Sequential(*(_make_unit(fine_dim, fine_dim, size) for size in (3, 3, 1)))
        self.head = nn.Conv2d(fine_dim, 5 + MASK_COEFFICIENT_COUNT + 4 * MASK_BASIS_COUNT, 1)

    def forward(self, maps: list[Tensor], neck: Tensor, tokens: Tensor, sources: Tensor) -> Tensor:
        at4, at8, at16, _ = maps
        context = functional.interpolate(self.from_tokens(tokens), at16.shape[2:], mode="bilinear")
        table = functional.pad(context.permute(0, 2, 3, 1).reshape(-1, HEAD_COARSE_DIM), (0, 0, 1, 0))
        coarse = self.down16(functional.embedding(sources[:, 0], table).permute(0, 3, 1, 2) + self.from16(at16))
        coarse = self.up16(coarse + upsample_twice(self.at32(coarse)))
        return self.head(self.at8(upsample_twice(coarse) + self.from4(at4) + self.from8(at8) + self.from_neck(neck)))


class FusionNetwork(nn.Module):
    """The network in the `arrays` of a weights file. It takes (B, 3, H, W) BGR images with values from 0 to 255."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__()
        strides = {"front.0": 2, "front.2": 2, "front.4": 1}
        self.front = nn.Sequential(*(_ArrayConvolution(arrays, name, stride) for name, stride in strides.items()))
        first_stage = [_ArrayConvolution(arrays, "blocks.0.0", 2), _ArrayConvolution(arrays, "blocks.0.1")]
        self.stages = nn.ModuleList([nn.Sequential(*first_stage)])
        for stage in (1, 2):
            blocks = [_InvertedBottleneck(arrays, stage, index) for index in range(STAGE_BLOCK_COUNT)]
            self.stages.append(nn.Sequential(*blocks))
        self.neck = _Neck(arrays)
        self.describe8 = _ArrayConvolution(arrays, "describe8", 2)
        self.describe32 = _ArrayConvolution(arrays, "describe32", has_relu=False)
        self.describe = nn.Sequential(
            _ArrayConvolution(arrays, "describe.0"), _ArrayConvolution(arrays, "describe.1", has_relu=False)
        )
        self.embedding_name = str(arrays.get("embeddings", ""))  # Only a file with a head states one.
        self.top = _FusionHead(self.neck.head.in_channels) if self.embedding_name else None
        if self.top is not None:
            self.top.load_state_dict(
                {key: torch.from_numpy(arrays[HEAD_PREFIX + key]) for key in self.top.state_dict()}
            )

    def to_arrays(self) -> dict[str, Array]:
        """Return the content of a weights file of format 2."""
        state = {} if self.top is None else self.top.state_dict(prefix=HEAD_PREFIX)
        for module in self.modules():
            if isinstance(module, _ArrayConvolution):
                state |= module.state_dict(prefix=f"{module.stored_name}.")
        arrays = {"format": np.array(FUSION_WEIGHTS_FORMAT)}
        if self.top is not None:
            arrays["embeddings"] = np.array(self.embedding_name)
        for key, values in state.items():
            arrays[key] = (values.half() if values.numel() >= MIN_HALF_PRECISION_SIZE else values).cpu().numpy()
        return arrays

    def get_decoder(self) -> nn.Module:
        """Return the layers that fine-tuning changes. The embeddings do not depend on them."""
        return self.neck if self.top is None else self.top

    def predict_cells(self, images: Tensor) -> Tensor:
        """Return the cells of square training views, with tokens of a random size that some cells lack."""
        if self.top is None:
            return self(images)[0]
        token_side_px = TRAINING_TOKEN_SIDES_PX[int(torch.randint(len(TRAINING_TOKEN_SIDES_PX), ()))]
        all_pixels = images.permute(0, 2, 3, 1).byte().contiguous().cpu().numpy()
        tokens = torch.from_numpy(np.concatenate([compute_tokens(pixels, token_side_px) for pixels in all_pixels]))
        sources = _sample_token_sources(len(images), images.shape[2] // LOOKUP_CELL_SIDE_PX)
        return self(images, tokens.to(images.device).permute(0, 3, 1, 2), sources.to(images.device))[0]

    def forward(self, images: Tensor, *dino_inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cells, the appearance map and the backbone's map at a stride of 16.

        With a head, `dino_inputs` are the tokens and the sources of `DinoFeatures.to_network_inputs`, channels first.
        """
        maps = list(accumulate(self.stages, lambda features, stage: stage(features), initial=self.front(images)))
        _, at8, at16, at32 = maps
        neck = self.neck(at8, at16, at32)
        cells = self.neck.head(neck) if self.top is None else self.top(maps, neck, *dino_inputs)
        appearance = self.describe(torch.cat([self.describe8(at8), at16, upsample_twice(self.describe32(at32))], 1))
        return cells, appearance, at16


def _sample_token_sources(view_count: int, side_cell_count: int) -> Tensor:
    """Return (B, 1, rows, columns) cell numbers from 1, with random regions of 0, which stands for no token."""
    shape = (view_count, 1, side_cell_count, side_cell_count)
    noise = functional.interpolate(torch.rand(view_count, 1, 4, 4), shape[2:], mode="bilinear")
    has_missing_tokens = torch.rand(view_count, 1, 1, 1) < MISSING_TOKEN_PROBABILITY
    is_missing = has_missing_tokens & (noise < torch.rand(view_count, 1, 1, 1))
    return torch.arange(1, noise.numel() + 1).view(shape) * ~is_missing
