"""A world of gloo processes on loopback that runs functions for tests."""

import multiprocessing
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle

SECONDS = 240


class Pool:
    """Starts on first use, and again after a failure, which may leave ranks in different collectives."""

    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def run(self, function, layout, *args, **kwargs):
        """`function(mesh, ...)` on the last ranks of the world. Gives their results in order."""
        if not self.processes:
            self._start()
        message = cloudpickle.dumps((function, layout, args, kwargs))
        for pipe in self.pipes:
            pipe.send_bytes(message)
        results, deadline = {}, time.monotonic() + SECONDS
        try:
            while len(results) < self.size:
                ready = wait(
                    [pipe for pipe in self.pipes if pipe not in results], deadline - time.monotonic()
                )
                assert ready, f"The ranks did not finish in {SECONDS} s."
                for pipe in ready:
                    error, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert error is None, error
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes[-layout.size :]]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch.distributed.fsdp", "torch._dynamo"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, self.folder.name, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)


def _serve(rank, size, folder, pipe):
    import torch
    import torch.distributed as dist

    from rlhf_ray.engines.mesh import MeshFactory
    from rlhf_ray.worker.world import ProcessWorld

    ProcessWorld("127.0.0.1", torch.device("cpu"))  # keeps gloo on loopback, and schedules it as in a worker
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    meshes = MeshFactory("cpu", timedelta(seconds=SECONDS))
    while True:
        message = pipe.recv_bytes()
        try:
            function, layout, args, kwargs = cloudpickle.loads(message)
            mesh = meshes.get(range(size - layout.size, size), layout)
            reply = None, function(mesh, *args, **kwargs) if mesh else None
        except Exception:
            reply = traceback.format_exc(), None
        pipe.send_bytes(cloudpickle.dumps(reply))
