"""AWCoL and ProtoNet on the eight target sets of AWCoL's poster, after pre-training on miniImageNet."""

from cdfsl_jax.config import Sweep


def get_sweep():
    return Sweep(
        "configs/awcol.py:paper",
        rows={"ProtoNet": {"config": "configs/protonet.py:resnet10"}, "AWCoL": {}},
        data=["chestx", "cropdiseases", "isic", "eurosat", "places", "plantae", "cars", "cub"],
        pretrain="configs/pretrain.py",
    )
