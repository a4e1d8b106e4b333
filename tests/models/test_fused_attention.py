"""The wrapping of cuDNN's kernel, with XLA's implementation in its place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cdfsl_jax.models.attention import attend
from cdfsl_jax.models.fused_attention import agrees_here, fused_attend


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None)])
def test_values_and_gradients_under_vmap(axes):
    random = np.random.default_rng(0)
    projections = [random.normal(size=(3, 2, 5, 8)[axis is None :]).astype(np.float32) for axis in axes]

    def of_episodes(attention):
        return jax.vmap(jax.value_and_grad(lambda *qkv: jnp.sin(attention(*qkv, 2)).sum(), (0, 1, 2)), axes)(
            *projections
        )

    fused, plain = of_episodes(lambda *arguments: fused_attend(*arguments, "xla")), of_episodes(attend)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), fused, plain)


def test_plain_attention_has_jaxs_forward_derivative():
    primals, tangents = map(tuple, np.random.default_rng(0).normal(size=(2, 3, 2, 5, 8)).astype(np.float32))
    theirs = jax.jvp(
        lambda *qkv: jax.nn.dot_product_attention(*(x[:, :, None] for x in qkv), is_causal=True)[:, :, 0],
        primals,
        tangents,
    )
    np.testing.assert_allclose(jax.jvp(lambda *qkv: attend(*qkv, 1, True), primals, tangents), theirs, atol=1e-5)


def test_a_kernel_is_used_only_where_it_runs():
    assert agrees_here("xla", 5, 16, 2)
    assert agrees_here("cudnn", 5, 16, 2) <= (jax.default_backend() == "gpu")
