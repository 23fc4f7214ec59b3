"""The unified network, in which one pass gives boxes, masks, embeddings and people.

    image -> MobileNetV4 ---------+-> features (stride 16) -+-> decoder -> cells (stride 8)
    image -> DINOv2 (optional) ---+                         +-> embeddings (stride 16)
                                                            +-> person and face logits (stride 8)

The attribute names of the modules are the keys of `proposer.npz`.
"""

from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from kod_proposals.proposing.learned.decoding import MASK_BASIS_COUNT, MASK_COEFFICIENT_COUNT
from kod_proposals.proposing.proposals import EMBEDDING_DIM
from kod_proposals.training.proposer.vision_transformer import (
    INPUT_MEAN,
    INPUT_SCALE,
    OUTPUT_BLOCK_COUNT,
    TOKEN_DIM,
    VisionTransformer,
)

BACKBONE_MODEL = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
BACKBONE_DIMS = {4: 32, 8: 64, 16: 96, 32: 128}  # Channels, by stride.
WEIGHT_LEVEL_COUNT = 64  # On each side of zero. Processors without VNNI overflow on full 8-bit weights.
BATCH_NORM_MOMENTUM = 0.03


class Variant(NamedTuple):
    """The size of a network. The dims are channel counts at strides of 32 and 16, of 16, and of 8 pixels."""

    transformer_depth: int
    token_size_px: int
    feature_dim: int
    decoder_dim: int
    cell_dim: int
    context_block_count: int


VARIANTS = {
    "small": Variant(0, 0, feature_dim=128, decoder_dim=96, cell_dim=64, context_block_count=4),
    "default": Variant(6, 32, feature_dim=128, decoder_dim=96, cell_dim=64, context_block_count=2),
    "thorough": Variant(12, 20, feature_dim=192, decoder_dim=160, cell_dim=96, context_block_count=2),
}


class NetworkOutput(NamedTuple):
    """The maps of one pass, each (B, channels, rows, columns)."""

    cells: Tensor  # Stride 8, in the layout that `proposing.cells` decodes.
    appearance: Tensor  # Stride 16. Its mean over a box is the embedding.
    people: Tensor  # Stride 8: the logits of person and of face.
    backbone: Tensor  # Stride 16: the features with which box transfer retrieves images.
    features: Tensor  # Stride 16: the target of distillation.


def make_convolution(
    input_dim: int, output_dim: int, kernel_size: int = 1, stride: int = 1, has_relu: bool = True
) -> nn.Sequential:
    """Return a convolution with batch normalisation."""
    return nn.Sequential(
        nn.Conv2d(input_dim, output_dim, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(output_dim),
        nn.ReLU(inplace=True) if has_relu else nn.Identity(),
    )


def upsample_twice(features: Tensor) -> Tensor:
    """Double the rows and columns of a (B, C, H, W) map by repetition."""
    if not torch.onnx.is_in_onnx_export():
        return functional.interpolate(features, scale_factor=2.0)
    # In 8 bits, ONNX Runtime's Gather of whole pixels is faster than its Resize.
    pixels = features.permute(0, 2, 3, 1)
    for axis in (2, 1):
        pixels = pixels.index_select(axis, torch.arange(2 * pixels.shape[axis]) // 2)
    return pixels.permute(0, 3, 1, 2)


class ResidualBlock(nn.Sequential):
    """Two 3x3 convolutions with a skip connection."""

    def __init__(self, dim: int) -> None:
        super().__init__(make_convolution(dim, dim, 3), make_convolution(dim, dim, 3, has_relu=False))
        nn.init.constant_(self.get_parameter("1.1.weight"), 0.2)

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class WeightRounding(nn.Module):
    """Rounds a convolution's weights as the 8-bit export will. Gradients pass straight through."""

    def forward(self, weight: Tensor) -> Tensor:
        step = weight.detach().abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12) / WEIGHT_LEVEL_COUNT
        return weight + ((weight / step).round() * step - weight).detach()


class CellDecoder(nn.Module):
    """Predicts objectness, a box and a mask at each cell of 8x8 pixels."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.from16 = nn.Sequential(
            make_convolution(variant.feature_dim, variant.decoder_dim, 3),
            ResidualBlock(variant.decoder_dim),
            make_convolution(variant.decoder_dim, variant.cell_dim, has_relu=False),
        )
        self.from8 = make_convolution(BACKBONE_DIMS[8], variant.cell_dim, has_relu=False)
        self.from4 = make_convolution(BACKBONE_DIMS[4], variant.cell_dim, 3, 2, has_relu=False)
        self.at8 = nn.Sequential(
            make_convolution(variant.cell_dim, variant.cell_dim, 3),
            make_convolution(variant.cell_dim, variant.cell_dim, 3),
            make_convolution(variant.cell_dim, 96),
        )
        self.output = nn.Conv2d(96, 5 + MASK_COEFFICIENT_COUNT + 4 * MASK_BASIS_COUNT, 1)
        nn.init.normal_(self.output.weight, std=0.02)
        self.get_parameter("output.bias").data[:5] = torch.tensor([-4.0, 1, 1, 1, 1])  # Low scores and small boxes.

    def forward(self, features: Tensor, at8: Tensor, at4: Tensor) -> Tensor:
        hidden = self.at8(upsample_twice(self.from16(features)) + self.from8(at8) + self.from4(at4))
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 is too coarse for box coordinates.
            return self.output(hidden.float())


class ProposerNetwork(nn.Module):
    """Takes (B, 3, H, W) BGR images with values from 0 to 255, whose sides are multiples of 32."""

    def __init__(self, variant_name: str) -> None:
        super().__init__()
        self.variant_name = variant_name
        self.embedding_name = ""  # Identifies the trained embeddings; see `networks.model.ModelInfo`.
        variant = VARIANTS[variant_name]
        dim = variant.feature_dim
        backbone = timm.create_model("mobilenetv4_conv_small")
        self.stem = nn.Sequential(backbone.get_submodule("conv_stem"), backbone.get_submodule("bn1"))
        stages = list(backbone.get_submodule("blocks").children())
        self.transformer: VisionTransformer | None = None
        if variant.transformer_depth:
            self.stages = nn.ModuleList(stages[:3])
            self.transformer = VisionTransformer(variant.transformer_depth, variant.token_size_px)
            self.from_deepest = make_convolution(OUTPUT_BLOCK_COUNT * TOKEN_DIM, dim, has_relu=False)
        else:
            self.stages = nn.ModuleList(stages[:4])
            self.from_deepest = make_convolution(BACKBONE_DIMS[32], dim, has_relu=False)
        self.from16 = make_convolution(BACKBONE_DIMS[16], dim, has_relu=False)
        self.down32 = make_convolution(dim, dim, 3, 2)
        self.context = nn.Sequential(*(ResidualBlock(dim) for _ in range(variant.context_block_count)))
        self.decoder = CellDecoder(variant)
        self.detail = make_convolution(BACKBONE_DIMS[8], 32, 3, 2)
        self.embedder = nn.Sequential(
            make_convolution(32 + BACKBONE_DIMS[16] + dim, 160), nn.Conv2d(160, EMBEDDING_DIM, 1)
        )
        self.people = nn.Sequential(make_convolution(dim, 64), make_convolution(64, 64, 3), nn.Conv2d(64, 8, 1))
        nn.init.constant_(self.get_parameter("people.2.bias"), -3)
        # The first layers detect faint edges in bright pixels, so they are the most sensitive to rounding.
        for module in [*self.stem.modules(), *self.stages[:2].modules()]:
            if isinstance(module, nn.Conv2d):
                parametrize.register_parametrization(module, "weight", WeightRounding())
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = BATCH_NORM_MOMENTUM

    def load_backbone_weights(self, weights: dict[str, Tensor]) -> None:
        """Initialise from the state dict of BACKBONE_MODEL, which takes RGB."""
        weights = weights | {"conv_stem.weight": weights["conv_stem.weight"].flip(1)}
        prefixes = {"stem.0.": "conv_stem.", "stem.1.": "bn1.", "stages.": "blocks."}
        for key, value in self.state_dict().items():
            for own_prefix, source_prefix in prefixes.items():
                if key.startswith(own_prefix):
                    source_key = source_prefix + key.removeprefix(own_prefix)
                    value.copy_(weights[source_key.replace("parametrizations.weight.original", "weight")])

    def get_decoder(self) -> nn.Module:
        """Return the layers that fine-tuning changes. The embeddings do not depend on them."""
        return self.decoder

    def predict_cells(self, images: Tensor) -> Tensor:
        """Return `NetworkOutput.cells` alone."""
        return self(images).cells

    def forward(self, images: Tensor) -> NetworkOutput:
        return self.forward_normalised((images - INPUT_MEAN) / INPUT_SCALE)

    def forward_normalised(self, images: Tensor) -> NetworkOutput:
        """Run on images that are already normalised. Channels after the third do not reach the transformer."""
        at4 = self.stages[0](self.stem(images))
        at8 = self.stages[1](at4)
        at16 = self.stages[2](at8)
        joined = self.from16(at16)
        if self.transformer is None:
            at32 = self.down32(joined) + self.from_deepest(self.stages[3](at16))
        else:
            tokens = self.from_deepest(self.transformer(images[:, :3]))
            joined = joined + functional.interpolate(tokens, at16.shape[2:], mode="bilinear").to(joined.dtype)
            at32 = self.down32(joined)
        features = joined + upsample_twice(self.context(at32))
        return NetworkOutput(
            cells=self.decoder(features, at8, at4),
            appearance=self.embedder(torch.cat([self.detail(at8), at16, features], 1)),
            people=functional.pixel_shuffle(self.people(features), 2),
            backbone=at16,
            features=features,
        )
