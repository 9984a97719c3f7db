"""The smallest cluster of some kind of node on which a job fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..dataflow.graph import Dataflow
from ..hardware.cluster import Cluster
from .cluster_search import ClusterSearch
from .mcmc import leanest_state
from .symmetric import symmetric_state

LARGEST_NODES = 256  # that the answer to "what would fit?" looks at
QUICK_TEST_DEVICES = 4  # on more than these, the test of a fit is no whole search


def fits_on(search: ClusterSearch, flow: Dataflow, cluster: Cluster) -> bool:
    """For that flow and cluster, with the other settings of the search."""
    other = ClusterSearch(flow, cluster, search.seed, search.dtype_bytes, search.engine)
    if cluster.size <= QUICK_TEST_DEVICES:
        return other.best({}).fits
    # On many devices a whole search is slow, so only the plans that it would start from are tried.
    scorer = other.scorer(cluster.size)
    lean = scorer.full_score(leanest_state(scorer, cluster.size))
    return not lean.overflow or not symmetric_state(scorer, cluster.size)[1].overflow


def smallest_cluster(search: ClusterSearch, least_devices: int) -> Cluster | None:
    """Of that many devices or more. It fills a lone node up to 8 GPUs, then doubles the nodes and bisects."""
    own = search.cluster
    fits = partial(fits_on, search, search.flow)
    width = max(own.devices_per_node, 8 if own.nodes == 1 and own.hardware.kind == "gpu" else 1)
    for devices in range(least_devices, width + 1):
        lone_node = replace(own, nodes=1, devices_per_node=devices)
        if fits(lone_node):
            return lone_node
    wide = replace(own, devices_per_node=width)
    too_few = max(1, (least_devices - 1) // width)
    nodes = _find_fewest_nodes(lambda count: fits(replace(wide, nodes=count)), too_few)
    return replace(wide, nodes=nodes) if nodes else None


def _find_fewest_nodes(fits: Callable[[int], bool], too_few: int) -> int | None:
    if too_few >= LARGEST_NODES:
        return None
    enough = too_few + 1
    while not fits(enough):
        if enough >= LARGEST_NODES:
            return None
        too_few = enough
        enough = min(2 * enough, LARGEST_NODES)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if fits(middle):
            enough = middle
        else:
            too_few = middle
    return enough
