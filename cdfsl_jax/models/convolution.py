"""Convolution and max-pooling on maps [b, height, width, c], with gradients that are fast on a CPU too."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import einops
import jax
import jax.numpy as jnp

from cdfsl_jax.models.precision import recomputed

_POSITIONS_AT_ONCE = 2048  # Their windows then stay in the processor's cache.
_LARGE_POSITIONS = 1 << 17


def convolve(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Pads by half the kernel on every side, as PyTorch's ResNets do. `SAME` differs from that at stride 2."""
    if jax.default_backend() != "cpu":
        return _convolve(maps, kernel, stride)
    if len(kernel) == 1:  # XLA is slow at the gradient of a stride.
        return _convolve_on_cpu(maps[:, ::stride, ::stride], kernel, 1)
    if math.ceil(maps.shape[1] / stride) < len(kernel):  # And far slower on maps smaller than the kernel.
        return _windows(maps, len(kernel), stride) @ einops.rearrange(kernel, "y x i o -> (y x i) o")
    return _convolve_on_cpu(maps, kernel, stride)


def by_few_images(function: Callable[[jax.Array], Any], maps: jax.Array) -> Any:
    """`function(maps)`, for large maps that it treats image by image. On a CPU each then stays in the cache."""
    if jax.default_backend() != "cpu" or len(maps) * maps.shape[1] * maps.shape[2] <= _LARGE_POSITIONS:
        return function(maps)
    return jax.tree.map(lambda x: x[:, 0], jax.lax.map(recomputed(function), maps[:, None]))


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
    return _shifted(_shifted(maps, 2, size, stride), 1, size, stride)


def _shifted(maps: jax.Array, axis: int, size: int, stride: int) -> jax.Array:
    """The same along one axis."""
    padded = jnp.pad(maps, [(size // 2 * (other == axis),) * 2 for other in range(maps.ndim)])
    shifts = [jax.lax.slice_in_dim(padded, shift, shift + maps.shape[axis], stride, axis) for shift in range(size)]
    return jnp.concatenate(shifts, axis=-1)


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
        return total + _kernel_gradient(*chunk, len(kernel), stride), None

    kernel_gradient, _ = jax.lax.scan(accumulate, jnp.zeros(kernel.shape), (split(maps), split(cotangent)))
    (maps_gradient,) = jax.linear_transpose(partial(_convolve, kernel=kernel, stride=stride), maps)(cotangent)
    return maps_gradient, kernel_gradient.astype(kernel.dtype)


def _kernel_gradient(maps: jax.Array, cotangent: jax.Array, size: int, stride: int) -> jax.Array:
    product = partial(jnp.einsum, "bhwi,bhwo->io", preferred_element_type=jnp.float32)
    if stride > 1:
        return product(_windows(maps, size, stride), cotangent).reshape(size, size, maps.shape[-1], -1)
    # Shifting the maps along one axis and the cotangent along the other copies fewer numbers than whole windows do.
    both = product(_shifted(maps, 1, size, 1), _shifted(cotangent, 2, size, 1))
    return einops.rearrange(both, "(y i) (x o) -> y x i o", y=size, x=size)[:, ::-1]


_convolve_on_cpu = jax.custom_vjp(_convolve, nondiff_argnums=(2,))
_convolve_on_cpu.defvjp(_forward, _backward)
