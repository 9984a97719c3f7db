"""Two hosts in Linux namespaces, joined by a switch and by nothing else.

Each has its own name, processes and `disk`. Both mount `shared`, which is small enough to fill.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from rlhf_ray.cluster.connection import FAIR_SHARE, LOOPBACK

NAMES = {"alpha": "10.55.0.1", "beta": "10.55.0.2"}  # the first is Ray's head
HEAD = NAMES["alpha"]

# Ray looks for its address on the way to a public server, unless LOOPBACK keeps it to one machine. Only
# `ray start` must be let out of that, or it would join no cluster.
_RAY = """
import os
from unittest import mock
from ray.scripts.scripts import main

address = mock.patch("ray._private.services.node_ip_address_from_perspective", return_value=os.environ["OWN_ADDRESS"])
with address, mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True):
    main()
"""


def is_possible():
    trial = "mount -t tmpfs none /mnt && ip link add type bridge && ip link add type veth"
    command = ["unshare", "--net", "--mount", "--pid", "--uts", "--fork", "--mount-proc", "sh", "-c", trial]
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    return tools and subprocess.run(command, capture_output=True, timeout=30).returncode == 0


class Lab:
    def __init__(self, dashboard):
        self._root = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))  # short, for the sake of Ray's sockets
        self.disk, self.shared = self._root / "disk", self._root / "shared"
        self._dashboard, self._holders, self._inits = dashboard, {}, {}
        self._token = secrets.token_hex(16)

    def __enter__(self):
        try:
            self.disk.mkdir()
            self.shared.mkdir()
            lines = [f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **NAMES}.items()]
            (self._root / "hosts").write_text("".join(lines))
            (self._root / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")  # no name server
            self._hold(
                "switch",
                ["unshare", "--net", "--mount"],
                f"mount -t tmpfs -o size=64m none {self.shared}; ip link add switch up type bridge; "
                f"for file in hosts nsswitch.conf; do mount --bind {self._root}/$file /etc/$file; done",
            )
            for name in NAMES:
                self.power_on(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._holders)):
            self._end(name)
        shutil.rmtree(self._root, ignore_errors=True)

    def seen_from_here(self, path, host="alpha"):
        """A host's path, for this process."""
        return Path(f"/proc/{self._inits[host]}/root{path}")

    def power_on(self, name):
        """With an empty disk."""
        own = Path(tempfile.mkdtemp(dir=self._root))
        (own / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # see `loopback_only`
        namespaces = [
            "unshare",
            "--net",
            "--mount",
            "--pid",
            "--uts",
            "--fork",
            "--mount-proc",
            "--kill-child",
        ]
        self._hold(
            name, [*self._enter("switch"), *namespaces], f"hostname {name}; mount --bind {own} {self.disk}"
        )
        mac = f"02:55:00:00:00:0{NAMES[name][-1]}"
        self._switch(
            f"add {name} up master switch type veth peer name eth0 address {mac} netns {self._inits[name]}"
        )
        self.run(
            name,
            "sh",
            "-ec",
            f"ip link set lo up; ip addr add {NAMES[name]}/24 dev eth0; ip link set eth0 up",
        )
        role = [f"--address={HEAD}:6379"]
        if NAMES[name] == HEAD:
            role = ["--head", "--no-monitor", f"--temp-dir={self.disk}/ray", f"--dashboard-host={HEAD}"]
            role.append(f"--include-dashboard={self._dashboard}")
        sizes = ["--num-cpus=1", "--object-store-memory=150000000"]
        self.run(name, sys.executable, "-c", _RAY, "start", f"--node-ip-address={NAMES[name]}", *role, *sizes)

    def power_off(self, name):
        self._switch(f"delete {name}")  # before its processes can say goodbye
        self._end(name)

    def link(self, name, is_up):
        self._switch(f"set {name} {'master switch' if is_up else 'nomaster'}")

    def start(self, name, *command, log):
        """Its output and its errors go to the file `log`."""
        variables = LOOPBACK | FAIR_SHARE | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token}
        variables |= {"HOME": str(self.disk), "OWN_ADDRESS": NAMES[name], "GLOO_SOCKET_IFNAME": "eth0"}
        variables |= {"RAY_ADDRESS": f"{HEAD}:6379"} if "start" not in command else {}
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        with log.open("w") as file:
            whole = [*self._enter(name), "--pid", "--uts", *map(str, command)]
            return subprocess.Popen(whole, env=inherited | variables, stdout=file, stderr=file)

    def run(self, name, *command, status=0):
        log = self._root / f"{secrets.token_hex(4)}.log"
        assert self.start(name, *command, log=log).wait(400) == status, log.read_text()
        return log.read_text()

    def _hold(self, name, command, script):
        """Starts the first process of new namespaces. It reaps orphans, and ends if this process does."""
        holder = self._holders[name] = subprocess.Popen(
            [*command, "bash", "-ec", f"{script}; echo up; read -r || true"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert holder.stdout.readline() == b"up\n"
        self._inits[name] = (
            psutil.Process(holder.pid).children()[0].pid if "--fork" in command else holder.pid
        )

    def _end(self, name):
        self._holders.pop(name).communicate(timeout=60)

    def _enter(self, name):
        return ["nsenter", f"--target={self._inits[name]}", "--net", "--mount"]

    def _switch(self, change):
        subprocess.run([*self._enter("switch"), "ip", "link", *change.split()], check=True, timeout=30)
