"""Joins a worker to the one torch.distributed world, on its node's own address and no other."""

import os
import socket
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

Rendezvous = Path | tuple[str, int]

# A rank may wait in a collective for as long as another's task runs, which may be hours. It cannot tell that from a
# hang. The driver can, from the heartbeats, and then ends all workers. So this limit is only a last resort.
COLLECTIVE_TIMEOUT = timedelta(days=7)


class ProcessWorld:
    """One process's membership of the world."""

    def __init__(self, host: str, device: torch.device) -> None:
        self._host = host
        self.device = device
        self._listener: socket.socket | None = None
        if device.type == "cpu" and hasattr(os, "SCHED_BATCH"):
            # gloo's I/O thread preempts the thread that wakes it, then spins on a lock that this one holds.
            # Threads that do not preempt make a small all-reduce several times faster where cores are scarce.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                if host == "127.0.0.1":
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", name)

    def host_rendezvous(self, folder: Path) -> Rendezvous:
        """Where the ranks find each other; rank 0 calls this.

        On loopback that is a file, because torch's TCP store asks a name server about its own address. Elsewhere
        the socket is ours, because torch's listens on every interface.
        """
        if self._host == "127.0.0.1":
            return folder / f"world-{uuid.uuid4().hex}"
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._listener = socket.create_server((self._host, 0), family=family, backlog=4096)
        return self._host, self._listener.getsockname()[1]

    def join(self, rank: int, size: int, rendezvous: Rendezvous) -> None:
        timeout = COLLECTIVE_TIMEOUT
        if dist.is_initialized():
            dist.destroy_process_group()
        store: dist.Store
        if isinstance(rendezvous, Path):
            store = dist.FileStore(str(rendezvous), size)
            store.set_timeout(timeout)
        else:
            descriptor = self._listener.detach() if self._listener and rank == 0 else None
            host, port = rendezvous
            store = dist.TCPStore(
                host, port, world_size=size, is_master=rank == 0, timeout=timeout, master_listen_fd=descriptor
            )
        # It is not bound to its device. If it were, every rank would take part in a split of its communicator
        # for each group, and those outside a gloo group would wait forever for the members, which do not.
        backend = "gloo" if self.device.type == "cpu" else "nccl"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        # It also holds the queues of generate calls.
        self.store = store

    def connect(self) -> None:
        """NCCL wants all ranks in a group's first call, and transfers involve only some."""
        dist.all_reduce(torch.zeros(1, device=self.device))
