"""ResNet-18, as in timm/resnet18.a1_in1k, but with the channels last."""

import jax
from flax import nnx

SOURCE = "hf://timm/resnet18.a1_in1k"


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs  # Twice the channels, at half the resolution.
        self.first = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = self.second(nnx.relu(self.first(x)))
        return nnx.relu(residual + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, outputs: int) -> nnx.List[Block]:
            return nnx.List([Block(inputs, outputs, rngs), Block(outputs, outputs, rngs)])

        self.stem = ConvNorm(3, 64, 7, 2, rngs)
        self.stage1 = stage(64, 64)
        self.stage2 = stage(64, 128)
        self.stage3 = stage(128, 256)
        self.stage4 = stage(256, 512)
        self.head = nnx.Linear(512, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """From (batch, height, width, 3) to logits. `eval()` selects the stored statistics."""
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.stage1, *self.stage2, *self.stage3, *self.stage4):
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def make_state() -> dict[str, ResNet]:
    return {"model": ResNet(1000, nnx.Rngs(0))}
