"""`align-det zoo`: list the published weights."""

from align_det.checkpoint.zoo import ZOO, ZooModel


def zoo() -> list[ZooModel]:
    """List the published weights. Each one's `source` is accepted wherever a run directory is."""
    return list(ZOO.values())
