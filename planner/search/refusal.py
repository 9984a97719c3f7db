"""Why no plan fits, and what would."""

from ..plan import Plan
from .cluster_search import ClusterSearch
from .remedies import remedies
from .smallest import LARGEST_NODES, fits_on, smallest_cluster


def refusal(search: ClusterSearch, nearest: Plan, what: str, pinned: bool) -> str:
    cluster, hardware = search.cluster, search.cluster.hardware
    with_pins = " with these pinned calls" if pinned else ""
    lines = [f"No {what}{with_pins} fits on {cluster}."]
    scorer = search.scorer(cluster.size)
    for index, call in enumerate(scorer.calls):
        if call.is_judge and not scorer.ranked(index, range(cluster.size)):
            lines.append(f"The judge of {call.name} fits nowhere, even with all devices to itself.")
    peak, host = max(nearest.peak_memory_gib), max(nearest.host_memory_gib)
    if host > hardware.host_memory_gib:
        lines.append(
            f"The nearest needs {host:.2f} GiB of host memory on node {nearest.host_memory_gib.index(host)}, "
            f"which has {hardware.host_memory_gib:.2f}: {host - hardware.host_memory_gib:.2f} GiB over."
        )
    over = f", which has {hardware.memory_gib:.2f}: {peak - hardware.memory_gib:.2f} GiB over"
    if peak <= hardware.memory_gib or hardware.kind != "gpu":
        over = ""
    lines.append(f"The nearest needs {peak:.2f} GiB on device {nearest.peak_memory_gib.index(peak)}{over}.")
    items = sorted(nearest.fullest_device_gib.items(), key=lambda item: -item[1])
    lines += [f"  {size:9.2f} GiB  {name}" for name, size in items]

    own_fits = (pinned or what != "plan") and search.best({}).fits
    smallest = cluster if own_fits else smallest_cluster(search, cluster.size + 1)
    if smallest != cluster and (
        changes := list(remedies(search.flow, lambda flow: fits_on(search, flow, cluster)))
    ):
        lines += [
            f"{'A searched plan' if pinned else 'It'} would fit this cluster with any one of these:",
            *(f"  {each}" for each in changes),
        ]
    if smallest is None:
        lines.append(f"No cluster of up to {LARGEST_NODES} such nodes fits the job as it is.")
    elif smallest == cluster:
        lines.append("A searched plan fits this cluster: use `plan: search`, or pin less.")
    else:
        unpinned = " a searched plan" if pinned else ""
        lines.append(
            f"The smallest cluster that fits{unpinned} is {smallest} "
            f"(cluster.nodes={smallest.nodes} cluster.devices_per_node={smallest.devices_per_node})."
        )
    return "\n".join(lines)
