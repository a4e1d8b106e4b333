"""The named data sets."""

from cdfsl_jax.data.benchmarks.bscd_fsl import CHESTX, CROPDISEASES, EUROSAT, ISIC
from cdfsl_jax.data.benchmarks.fine_grained import CARS, CUB, PLACES, PLANTAE
from cdfsl_jax.data.benchmarks.miniimagenet import MINIIMAGENET

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (EUROSAT, CROPDISEASES, ISIC, CHESTX, CUB, CARS, PLACES, PLANTAE, MINIIMAGENET)
}
