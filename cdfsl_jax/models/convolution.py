"""Convolution and max-pooling on maps [b, height, width, c], with gradients that are fast on a CPU too."""

import math
from functools import partial

import einops
import jax
import jax.numpy as jnp

_POSITIONS_AT_ONCE = 2048  # Their windows then stay in the processor's cache.


def convolve(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Pads by half the kernel on every side, as PyTorch's ResNets do. `SAME` differs from that at stride 2."""
    if jax.default_backend() != "cpu":
        return _convolve(maps, kernel, stride)
    if math.ceil(maps.shape[1] / stride) < len(kernel):  # XLA is far slower on maps smaller than the kernel.
        return _windows(maps, len(kernel), stride) @ einops.rearrange(kernel, "y x i o -> (y x i) o")
    return _convolve_on_cpu(maps, kernel, stride)


def max_pool(maps: jax.Array) -> jax.Array:
    """3 x 3 windows at stride 2, padded by one. XLA's own gradient of this is several times slower on a CPU."""
    return _pool_axis(_pool_axis(maps, 1), 2)


def _pool_axis(maps: jax.Array, axis: int) -> jax.Array:
    def pad(array: jax.Array, before: int, after: int) -> jax.Array:
        widths = [(before, after, 0) if other == axis else (0, 0, 0) for other in range(array.ndim)]
        return jax.lax.pad(array, jnp.array(-jnp.inf, array.dtype), widths)

    pairs = pad(maps, 0, maps.shape[axis] % 2).reshape(*maps.shape[:axis], -1, 2, *maps.shape[axis + 1 :])
    centre, after = jnp.unstack(pairs, axis=axis + 1)
    before = pad(after, 1, -1)
    best = jnp.where(before >= centre, before, centre)
    return jnp.where(best >= after, best, after)


def _convolve(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(maps, kernel, (stride,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC"))


def _windows(maps: jax.Array, size: int, stride: int) -> jax.Array:
    """What the kernel covers at each output position: [b, height, width, (y x c)]."""
    height, width = (math.ceil(side / stride) for side in maps.shape[1:3])
    padded = jnp.pad(maps, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    rows = jnp.concatenate([padded[:, :, x::stride][:, :, :width] for x in range(size)], axis=-1)
    return jnp.concatenate([rows[:, y::stride][:, :height] for y in range(size)], axis=-1)


def _forward(maps: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _convolve(maps, kernel, stride), (maps, kernel)


def _backward(stride: int, inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The kernel's gradient as matrix products, a few images at a time. As a convolution it is up to 4 times slower."""
    maps, kernel = inputs
    images, height, width, _ = cotangent.shape
    chunks = math.ceil(images / max(1, _POSITIONS_AT_ONCE // (height * width)))

    def split(array: jax.Array) -> jax.Array:
        filled = jnp.pad(array, [(0, -images % chunks), (0, 0), (0, 0), (0, 0)])
        return einops.rearrange(filled, "(chunk b) ... -> chunk b ...", chunk=chunks)

    def accumulate(total: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        windows = _windows(chunk[0], len(kernel), stride)
        product = jnp.einsum("bhwi,bhwo->io", windows, chunk[1], preferred_element_type=jnp.float32)
        return total + product.reshape(kernel.shape), None

    kernel_gradient, _ = jax.lax.scan(accumulate, jnp.zeros(kernel.shape), (split(maps), split(cotangent)))
    (maps_gradient,) = jax.linear_transpose(partial(_convolve, kernel=kernel, stride=stride), maps)(cotangent)
    return maps_gradient, kernel_gradient.astype(kernel.dtype)


_convolve_on_cpu = jax.custom_vjp(_convolve, nondiff_argnums=(2,))
_convolve_on_cpu.defvjp(_forward, _backward)
