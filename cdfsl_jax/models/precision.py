"""Products in bfloat16, and whether they pay on this machine."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.cache import remembered

_LEAST_GAIN = 1.5  # Of a large product. A step gains less, since it also converts and normalises.


def is_emulated(array: jax.Array) -> bool:
    """On a CPU, XLA converts bfloat16 to float32 for nearly every operation, even for a slice."""
    return array.dtype == jnp.bfloat16 and jax.default_backend() == "cpu"


def row_of(stack: jax.Array, index: jax.Array) -> jax.Array:
    return (
        _row_of_bits(stack, index) if is_emulated(stack) else jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)
    )


@jax.custom_jvp
def _row_of_bits(stack: jax.Array, index: jax.Array) -> jax.Array:
    return row_of(stack.view(jnp.uint16), index).view(stack.dtype)


_row_of_bits.defjvps(lambda tangent, row, stack, index: tangent[index], None)


def dot_general(left: jax.Array, right: jax.Array, dimensions: Any, **options: Any) -> jax.Array:
    """`jax.lax.dot_general`, which on a CPU multiplies bfloat16 as float32 unless the result is float32 too."""
    if is_emulated(left) and is_emulated(right):
        dimensions = tuple(tuple(map(tuple, pair)) for pair in dimensions)
        return _short_product(left, right, dimensions, options.get("preferred_element_type") or left.dtype)
    return jax.lax.dot_general(left, right, dimensions, **options)


def einsum(subscripts: str, left: jax.Array, right: jax.Array, **options: Any) -> jax.Array:
    def product(left: jax.Array, right: jax.Array, dimensions: Any, precision: Any, **options: Any) -> jax.Array:
        return dot_general(left, right, dimensions, precision=precision, **options)

    return jnp.einsum(subscripts, left, right, _dot_general=product, **options)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _short_product(left: jax.Array, right: jax.Array, dimensions: Any, dtype: Any) -> jax.Array:
    return jax.lax.dot_general(left, right, dimensions, preferred_element_type=jnp.float32).astype(dtype)


def _gradients(dimensions: Any, dtype: Any, operands: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> Any:
    """JAX's own would multiply a float32 cotangent with a bfloat16 operand, in float32."""
    (left, right), ((left_summed, right_summed), (left_batch, right_batch)) = operands, dimensions
    left_axes = list(range(left.ndim))
    shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    right_axes = [shared.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    axes = [*left_batch, *(axis for axis in left_axes + right_axes if axis not in shared.values())]
    product, short = partial(jnp.einsum, preferred_element_type=jnp.float32), cotangent.astype(jnp.bfloat16)
    return (
        product(short, axes, right, right_axes, left_axes).astype(left.dtype),
        product(left, left_axes, short, axes, right_axes).astype(right.dtype),
    )


_short_product.defvjp(lambda *arguments: (_short_product(*arguments), arguments[:2]), _gradients)


def is_bfloat16_faster(device: Any) -> bool:
    """At matrix products. A processor that has instructions for it is timed once, since they are not fast in all."""
    if device.platform != "cpu":
        capability = str(getattr(device, "compute_capability", ""))
        return not capability.startswith(("5.", "6.", "7."))  # NVIDIA's cards before Ampere emulate it.
    processor = _processor()
    return "bf16" in processor and remembered(("bfloat16", processor), _bfloat16_gain) >= _LEAST_GAIN


def _processor() -> str:
    """Its name and instruction sets, on Linux."""
    with suppress(OSError):
        lines = set(Path("/proc/cpuinfo").read_text().splitlines())
        return "\n".join(sorted(line for line in lines if line.startswith(("model name", "flags", "Features"))))
    return ""


def _bfloat16_gain() -> float:
    product = jax.jit(partial(einsum, "td,dm->tm"))
    matrices = np.random.default_rng(0).normal(size=(2, 1024, 1024))
    operands = [jax.device_put(tuple(matrices.astype(dtype))) for dtype in (jnp.float32, jnp.bfloat16)]

    def seconds(pair: Any) -> float:
        started = time.perf_counter()
        product(*pair).block_until_ready()
        return time.perf_counter() - started

    full, short = np.min([[seconds(pair) for pair in operands] for _ in range(8)], axis=0)
    return float(full / short)
