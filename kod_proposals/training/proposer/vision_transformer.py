"""The first blocks of DINOv2-small (Oquab et al., 2023), in a form that exports to ONNX with any image size."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DINO_MODEL = "facebook/dinov2-small"
TOKEN_DIM = 384
HEAD_COUNT = 6
PATCH_SIZE_PX = 14
POSITION_GRID_SIZE = 22
OUTPUT_BLOCK_COUNT = 3  # The output concatenates the tokens after each third of the blocks.
IMAGENET_MEAN_BGR = (103.53, 116.28, 123.675)
IMAGENET_DEVIATION_BGR = (57.375, 57.12, 58.395)
# The networks take (pixel - INPUT_MEAN) / INPUT_SCALE. In 8 bits these are the input's zero point and inverse scale.
INPUT_MEAN = 114
INPUT_SCALE = 57.5


class TransformerBlock(nn.Module):
    """A pre-norm attention block with LayerScale."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(TOKEN_DIM, 1e-6)
        self.query = nn.Linear(TOKEN_DIM, TOKEN_DIM)
        self.key = nn.Linear(TOKEN_DIM, TOKEN_DIM)
        self.value = nn.Linear(TOKEN_DIM, TOKEN_DIM)
        self.dense = nn.Linear(TOKEN_DIM, TOKEN_DIM)
        self.scale1 = nn.Parameter(torch.ones(TOKEN_DIM))
        self.norm2 = nn.LayerNorm(TOKEN_DIM, 1e-6)
        self.fc1 = nn.Linear(TOKEN_DIM, 4 * TOKEN_DIM)
        self.fc2 = nn.Linear(4 * TOKEN_DIM, TOKEN_DIM)
        self.scale2 = nn.Parameter(torch.ones(TOKEN_DIM))

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform (B, N, TOKEN_DIM) tokens."""
        normalised = self.norm1(tokens)
        head_shape = (tokens.shape[0], -1, HEAD_COUNT, TOKEN_DIM // HEAD_COUNT)
        query = self.query(normalised).view(head_shape).transpose(1, 2)
        key = self.key(normalised).view(head_shape).transpose(1, 2)
        value = self.value(normalised).view(head_shape).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.scale1 * self.dense(attended)
        return tokens + self.scale2 * self.fc2(functional.gelu(self.fc1(self.norm2(tokens))))


class VisionTransformer(nn.Module):
    """Computes one token for each square of `token_size_px` input pixels, with `depth` blocks."""

    def __init__(self, depth: int, token_size_px: int) -> None:
        super().__init__()
        self.token_size_px = token_size_px
        self.patches = nn.Conv2d(3, TOKEN_DIM, PATCH_SIZE_PX, PATCH_SIZE_PX)
        self.class_token = nn.Parameter(torch.zeros(1, 1, TOKEN_DIM))
        self.positions = nn.Parameter(torch.zeros(1, TOKEN_DIM, POSITION_GRID_SIZE, POSITION_GRID_SIZE))
        self.blocks = nn.ModuleList(TransformerBlock() for _ in range(depth))

    def load_dino_weights(self, weights: dict[str, Tensor]) -> None:
        """Initialise from the state dict of DINO_MODEL, which takes RGB with ImageNet's normalisation."""
        kernel = weights["embeddings.patch_embeddings.projection.weight"].flip(1)
        kernel = kernel / torch.tensor(IMAGENET_DEVIATION_BGR)[:, None, None]
        mean_offset = INPUT_MEAN - torch.tensor(IMAGENET_MEAN_BGR)[:, None, None]
        bias = weights["embeddings.patch_embeddings.projection.bias"] + (kernel * mean_offset).sum((1, 2, 3))
        self.patches.load_state_dict({"weight": kernel * INPUT_SCALE, "bias": bias})
        positions = weights["embeddings.position_embeddings"]
        self.class_token.data = weights["embeddings.cls_token"] + positions[:, :1]
        position_grid = positions[:, 1:].mT.unflatten(2, (37, 37))
        self.positions.data = functional.interpolate(position_grid, POSITION_GRID_SIZE, mode="bicubic")
        for index, block in enumerate(self.blocks):
            prefix = f"encoder.layer.{index}."
            state = {".".join(key.split(".")[-2:]): value for key, value in weights.items() if key.startswith(prefix)}
            state["scale1"] = state.pop("layer_scale1.lambda1")
            state["scale2"] = state.pop("layer_scale2.lambda1")
            block.load_state_dict(state)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised (B, 3, H, W) images to (B, OUTPUT_BLOCK_COUNT * TOKEN_DIM, rows, columns) tokens."""
        grid_size = [(side + self.token_size_px // 2) // self.token_size_px for side in images.shape[2:]]
        if self.token_size_px >= 2 * PATCH_SIZE_PX:
            images = functional.avg_pool2d(images, 2)  # Bilinear resizing alone would alias.
        resized = functional.interpolate(images, [PATCH_SIZE_PX * count for count in grid_size], mode="bilinear")
        patches = self.patches(resized) + functional.interpolate(self.positions, grid_size, mode="bilinear")
        class_tokens = self.class_token.expand(images.shape[0], -1, -1)
        tokens = torch.cat([class_tokens, patches.flatten(2).transpose(1, 2)], 1)
        outputs = []
        for block_count, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if block_count % (len(self.blocks) // OUTPUT_BLOCK_COUNT) == 0:
                outputs.append(functional.layer_norm(tokens[:, 1:], (TOKEN_DIM,)))
        output_shape = (-1, *grid_size, OUTPUT_BLOCK_COUNT * TOKEN_DIM)
        return torch.cat(outputs, 2).view(output_shape).permute(0, 3, 1, 2)
