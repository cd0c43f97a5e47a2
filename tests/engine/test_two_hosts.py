"""torchrun on two hosts: network namespaces that reach each other, and nothing else."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from support.distributed import ENDLESS, assert_same_to_rounding, saved_step
from support.distributed import flags as flags
from support.processes import PATIENCE

from vlfast.arguments import parse_recipe
from vlfast.train import train

ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for documentation, and never routed
LINK = "wire"
TIMEOUT = 15  # seconds


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    names = one, other = [f"vlfast-{uuid.uuid4().hex[:12]}" for _ in ADDRESSES]
    with ExitStack() as made:
        try:
            for name in names:
                ip(f"netns add {name}")
                made.callback(ip, f"netns delete {name}")
            ip(f"-n {one} link add {LINK} type veth peer name {LINK} netns {other}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev {LINK}")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set {LINK} up")
        yield names


@contextmanager
def launched(hosts, folder, arguments):
    """One torchrun on each host, with its output in a file named after the host."""
    agents = []
    try:
        for node, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
            names = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
            with (folder / host).open("w") as output:
                agents.append(
                    subprocess.Popen(
                        [*command, "-m", "vlfast.train", *arguments],
                        stdout=output,
                        stderr=output,
                        env=names,
                    )
                )
        yield agents
    finally:
        for agent in agents:
            if agent.poll() is None:
                for worker in psutil.Process(agent.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        worker.kill()
                agent.kill()
                agent.wait()


def test_a_cut_link_stops_both_hosts_and_they_resume_to_one_processs_weights(
    hosts,
    flags,
    tmp_path,
):
    def outputs():
        return [(tmp_path / host).read_text() for host in hosts]

    out = tmp_path / "run"
    log = out / "log.jsonl"
    arguments = flags(*ENDLESS, "--save-minutes", 0, "--timeout-minutes", TIMEOUT / 60)
    with launched(hosts, tmp_path, arguments) as agents:
        deadline = time.monotonic() + PATIENCE
        while not log.exists() or log.read_text().count("\n") < 3:  # by when a step is saved
            assert time.monotonic() < deadline, outputs()
            assert all(agent.poll() is None for agent in agents), outputs()
            time.sleep(0.01)
        ip(f"-n {hosts[1]} link set {LINK} down")
        cut = time.monotonic()
        assert [agent.wait(PATIENCE) for agent in agents] == [1, 1], outputs()
        assert TIMEOUT / 2 < time.monotonic() - cut < 3 * TIMEOUT
    for rank, output in enumerate(outputs()):
        assert f"Rank {rank} lost contact" in output and "--timeout-minutes" in output

    ip(f"-n {hosts[1]} link set {LINK} up")
    more = *ENDLESS, "--max-steps", saved_step(out) + 3
    with launched(hosts, tmp_path, flags(*more)) as agents:
        assert [agent.wait(PATIENCE) for agent in agents] == [0, 0], outputs()
    assert "Resuming" in outputs()[0]
    train(*parse_recipe(flags(*more, out=tmp_path / "alone")))
    assert_same_to_rounding(out, tmp_path / "alone")
