"""The named data sets of BSCD-FSL (Guo et al., ECCV 2020) and of Tseng et al. (ICLR 2020), as they are downloaded."""

from cdfsl_jax.data.benchmarks.cars import CARS
from cdfsl_jax.data.benchmarks.chestx import CHESTX
from cdfsl_jax.data.benchmarks.cropdiseases import CROPDISEASES
from cdfsl_jax.data.benchmarks.cub import CUB
from cdfsl_jax.data.benchmarks.eurosat import EUROSAT
from cdfsl_jax.data.benchmarks.isic import ISIC
from cdfsl_jax.data.benchmarks.miniimagenet import MINIIMAGENET
from cdfsl_jax.data.benchmarks.places import PLACES
from cdfsl_jax.data.benchmarks.plantae import PLANTAE

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (EUROSAT, CROPDISEASES, ISIC, CHESTX, CUB, CARS, PLACES, PLANTAE, MINIIMAGENET)
}
