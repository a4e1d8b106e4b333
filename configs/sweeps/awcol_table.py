"""AWCoL and its rivals on the eight target sets of AWCoL's poster, after pre-training each on miniImageNet."""

from cdfsl_jax.config import Sweep

RIVALS = {
    "MatchingNet": "matching_net",
    "MAML": "maml",
    "MetaOptNet": "metaopt_net",
    "RelationNet": "relation_net",
    "GNN": "gnn",
    "TPN": "tpn",
}


def get_sweep():
    rivals = {row: {"config": f"configs/meta_learners.py:{name}"} for row, name in RIVALS.items()}
    return Sweep(
        "configs/awcol.py:paper",
        rows={"ProtoNet": {"config": "configs/protonet.py:resnet10"}, **rivals, "AWCoL": {}},
        data=["chestx", "cropdiseases", "isic", "eurosat", "places", "plantae", "cars", "cub"],
        pretrain="configs/pretrain.py",
    )
