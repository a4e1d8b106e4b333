import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cdfsl_jax.models.precision import einsum


@pytest.mark.parametrize("subscripts", ["btd,dm->btm", "bhtc,bhsc->bhts", "bhts,bhsc->bhtc", "tbd,mdb->mbt"])
def test_bfloat16_products_and_gradients_are_those_of_float32_and_reach_xla_as_bfloat16(subscripts):
    random, sizes = np.random.default_rng(0), dict(zip("bhtscdm", range(2, 9), strict=True))
    shapes = [[sizes[axis] for axis in part] for part in re.split(",|->", subscripts)]
    *operands, cotangent = (random.integers(-3, 4, shape).astype(jnp.bfloat16) for shape in shapes)

    def evaluate(product, dtype):
        output, pull_back = jax.vjp(lambda *pair: product(subscripts, *pair), *(x.astype(dtype) for x in operands))
        return [x.astype(jnp.float32) for x in (output, *pull_back(cotangent.astype(dtype)))]

    ours = jax.jit(lambda: evaluate(einsum, jnp.bfloat16))
    jax.tree.map(np.testing.assert_array_equal, ours(), evaluate(jnp.einsum, jnp.float32))
    types = re.findall(
        r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\) -> tensor<\S*x(\w+)>", ours.lower().as_text()
    )
    assert types == [("bf16", "bf16", "f32")] * 3
