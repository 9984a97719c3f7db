"""Starts the call of a frozen tower, and tells every other call of its rows' images.

The driver handles no pixels and no features. A worker reads an image's file itself, and its features stay in the object
store for as long as its group is in the buffer.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..buffer.groups import Group
from ..images.tokens import ImageInput
from ..worker.requests import FEATURES, CallInputs, RowImages, TowerNode, TowerRequest
from .deployed import DeployedModels
from .record import StepRecord
from .scheduler import WaitForTask


def start_encoding(
    deployed: DeployedModels, call: str, groups: list[Group], record: StepRecord
) -> WaitForTask:
    """Of the images of those groups that lack this tower's features. One that several rows have is encoded once."""
    tower = deployed.deployment.specs[call].frozen_tower
    lacking = [group for group in groups if tower not in group.features]
    images = list(dict.fromkeys(image for group in lacking for image in group.example.images))
    if not images:
        return lambda: None
    shares = _deal_images(images, deployed.plan.calls[call].layout.dp)
    inputs = {replica: CallInputs({FEATURES: share}) for replica, share in enumerate(shares) if share}
    wait_for_chunk = deployed.actor_group(call).submit_call(
        TowerRequest(TowerNode(call)), record.step, inputs
    )

    def wait_for_features() -> None:
        reports, outputs = wait_for_chunk()
        stored = {images[number]: entry for (number, _), entry in outputs[FEATURES].items()}
        for group in lacking:
            group.features[tower] = [stored[image] for image in group.example.images]
        record.add_reports(call, record.new_part(), reports)

    return wait_for_features


def images_for(deployed: DeployedModels, role: str, groups: Mapping[int, Group]) -> RowImages:
    """As the model of that role takes them, with its tower's features where a call has made those."""
    resolved = deployed.prepared.resolved
    if resolved.tokenizers[role] is not resolved.tokenizers[resolved.lead]:
        # The map that encodes its input gives it the images too, at its own sizes.
        return {}
    tower = resolved.specs[role].frozen_tower
    found = {}
    for row, group in groups.items():
        images = group.example.images
        if not images:
            continue
        if tower in group.features:
            pairs = zip(images, group.features[tower], strict=True)
            images = tuple(replace(image, features=entry, tower=tower) for image, entry in pairs)
        found[row] = images
    return found


def _deal_images(images: list[ImageInput], replicas: int) -> list[dict]:
    """The largest first, each to the replica with the fewest tokens so far. Its id has its place in `images`."""
    shares: list[dict] = [{} for _ in range(replicas)]
    loads = [0] * replicas
    for number, image in sorted(enumerate(images), key=lambda pair: -pair[1].tokens):
        replica = loads.index(min(loads))
        shares[replica][number, 0] = image
        loads[replica] += image.tokens
    return shares
