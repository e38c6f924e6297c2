"""Starts processes as a user does, through `accelerate launch`."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tests import tiny


@dataclass
class Launcher:
    process: subprocess.Popen
    files: list

    def _text(self, index):
        return os.pread(self.files[index].fileno(), 2**22, 0).decode()

    stdout = property(lambda self: self._text(0))
    stderr = property(lambda self: self._text(1))

    def wait(self, seconds=400):
        return self.process.wait(seconds)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**variables):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(filter(None, [str(tiny.ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback} | variables


@contextmanager
def launched(config, *arguments, processes=None, machines=1, on_gpus=False):
    """A launcher for each machine. `config` is a file of accelerate_configs/, or a path."""
    file = tiny.ROOT / "accelerate_configs" / f"{config}.yaml" if isinstance(config, str) else config
    command = [sys.executable, "-m", "accelerate.commands.launch", "--quiet", "--config_file", file]
    command += ["--main_process_port", free_port(), *(["--num_processes", processes] if processes else [])]
    variables = environment() if on_gpus else environment(CUDA_VISIBLE_DEVICES="")
    launchers = []
    try:
        for rank in range(machines):
            where = ["--num_machines", machines, "--machine_rank", rank, "--main_process_ip", "127.0.0.1"]
            words = [str(word) for word in (*command, *(where if machines > 1 else []), *arguments)]
            files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
            launchers.append(Launcher(subprocess.Popen(words, env=variables, stdout=files[0], stderr=files[1]), files))
        yield launchers
    finally:
        for launcher in launchers:
            if launcher.process.poll() is None:
                for child in psutil.Process(launcher.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                launcher.process.kill()


def run(config, *arguments, **layout):
    """Launches, and waits until every launcher has succeeded. Returns the first launcher."""
    with launched(config, *arguments, **layout) as launchers:
        for launcher in launchers:
            assert launcher.wait() == 0, "".join(each.stderr[-3000:] for each in launchers)
    return launchers[0]


def wait_for(condition, launchers, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        running = all(launcher.process.poll() is None for launcher in launchers)
        assert condition() or (running and time.monotonic() < deadline), launchers[0].stderr[-3000:]
        time.sleep(0.05)
