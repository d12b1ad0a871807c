"""ResNet-18 (He et al., 2016) for small images, with the group norms that private training uses."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from benchmarks.models.parts import cross_entropy, dense_layers, perceptron

_WIDTHS, _GROUPS = (64, 64, 128, 128, 256, 256, 512, 512), 32


def parameters(rng: np.random.Generator) -> Any:
    def layer(size: int, inputs: int, outputs: int) -> tuple[Any, ...]:
        window = rng.standard_normal((size, size, inputs, outputs)) / np.sqrt(size**2 * inputs)
        return window, np.ones(outputs), np.zeros(outputs)

    blocks = [
        [
            layer(3, before, width),
            layer(3, width, width),
            *[layer(1, before, width)] * (before != width),
        ]
        for before, width in zip((64, *_WIDTHS), _WIDTHS, strict=False)
    ]
    return layer(3, 3, 64), blocks, dense_layers(rng, 512, 10)


def _layer(x: Array, weights: Any, stride: int = 1) -> Array:
    window, scale, shift = weights
    layout = "NHWC", "HWIO", "NHWC"
    x = lax.conv_general_dilated(x, window, (stride, stride), "SAME", dimension_numbers=layout)
    groups = x.reshape(-1, _GROUPS, len(scale) // _GROUPS)
    return jax.nn.standardize(groups, (0, 2)).reshape(x.shape) * scale + shift


def loss(params: Any, image: Array, label: Array) -> Array:
    stem, blocks, head = params
    x = jax.nn.relu(_layer(image[None], stem))
    for first, second, *shortcut in blocks:
        y = _layer(jax.nn.relu(_layer(x, first, 2 if shortcut else 1)), second)
        x = jax.nn.relu(y + (_layer(x, shortcut[0], 2) if shortcut else x))
    return cross_entropy(perceptron(head, x.mean((0, 1, 2))), label)
