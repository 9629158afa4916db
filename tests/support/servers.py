"""Real `evenstream` processes on free loopback ports."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from evenstream import Client, EvenstreamError

PROGRAM = [sys.executable, "-m", "evenstream_cli"]
START_TIMEOUT_S = 280  # The first start downloads and imports the starter model.

_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_NUM_PORTS = 17_000 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
"""Each worker has a range of its own, since a port stays free until its server has loaded."""
_ports_given = set()


def free_port(count=1):
    """The first of `count` free ports in a row, below the range from which outgoing connections take theirs."""
    while True:
        first = 15_000 + _WORKER * _NUM_PORTS + random.SystemRandom().randrange(_NUM_PORTS - count)
        ports = set(range(first, first + count))
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            if not ports & _ports_given:
                _ports_given.update(ports)
                return first


def wait_until(condition, what="the condition", timeout_s=60):
    """Polls until `condition()` gives something true, and returns that. The timeout only keeps a failure finite."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_program(*arguments, env=None, **options):
    """Runs a command that ends by itself."""
    command = [*PROGRAM, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=120, **options)


def run_first(folder, source):
    """The environment in which every Python process runs `source` before anything else."""
    (folder / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


class Process:
    """A process whose output goes to a file. Leaving its `with` block stops it."""

    def __init__(self, command, env=None):
        self._log_file = tempfile.NamedTemporaryFile("ab", prefix="evenstream-", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(part) for part in command],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
        )
        self.pid = self.process.pid

    @property
    def log(self):
        return Path(self._log_file.name).read_text(errors="replace")

    def send(self, signal_number):
        self.process.send_signal(signal_number)

    def wait(self, timeout_s=60):
        return self.process.wait(timeout_s)

    def wait_until(self, condition, what, timeout_s=60):
        """`wait_until`, but it fails at once, with the log, if the process has exited."""

        def holds():
            assert self.process.poll() is None, f"It exited with {self.process.returncode} before {what}:\n{self.log}"
            return condition()

        return wait_until(holds, what, timeout_s)

    def stop(self):
        self.send(signal.SIGCONT)
        self.send(signal.SIGINT)
        try:
            self.wait(15)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        print(self.log[-8000:])  # pytest shows it only beside a failure.
        self._log_file.close()


class Server(Process):
    """`evenstream serve`, `backend` or `gateway`. Call `wait_until_ready` before using it.

    `url` has no `/v1`. `http` is an httpx client for it that sends the key, if the flags set one.
    `verify` is httpx's, and `tls` the gRPC client's, for a server with a certificate.
    """

    def __init__(self, command, *flags, env=None, port=None, grpc_port=None, verify=True, tls=None):
        flags = [str(flag) for flag in flags]
        self.command = command
        self.port = port or free_port()
        self.grpc_port = grpc_port or free_port(4)  # Further models take the next ports.
        self.url = f"{'https' if '--tls-cert' in flags else 'http'}://127.0.0.1:{self.port}"
        self.grpc_target = f"127.0.0.1:{self.grpc_port}"
        self.api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
        headers = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, verify=verify, trust_env=False)
        self.grpc = Client(self.grpc_target, api_key=self.api_key, tls=tls)
        if command != "backend":
            flags = ["--port", self.port, *flags]
        if command != "gateway":
            flags = ["--grpc-port", self.grpc_port, *flags]
        own_state = {"XDG_STATE_HOME": tempfile.mkdtemp(dir=os.environ.get("XDG_STATE_HOME"))}
        super().__init__([*PROGRAM, command, *flags], own_state | (env or {}))

    def is_ready(self):
        try:
            if self.command == "backend":
                return not self.status().draining
            return self.http.get("/health").status_code == 200
        except EvenstreamError as error:
            return error.code == "invalid_api_key"
        except httpx.TransportError:
            return False

    def wait_until_ready(self):
        self.wait_until(self.is_ready, "it was ready", START_TIMEOUT_S)
        return self

    def status(self):
        """The first backend's `GetStatusResponse`."""
        return self.grpc.status()

    def busy_slots(self):
        return [slot for slot in self.status().slots if slot.phase != slot.PHASE_IDLE]

    def wait_until_idle(self):
        self.wait_until(lambda: not self.busy_slots() and not self.status().num_waiting, "it was idle")

    def backend_pid(self, index=0):
        """The process that listens on the `index`th gRPC port, once there is one."""

        def listener():
            root = psutil.Process(self.pid)
            for process in [root, *root.children()]:
                with contextlib.suppress(psutil.Error):
                    listening = [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
                    if any(each.laddr.port == self.grpc_port + index for each in listening):
                        return process.pid
            return None

        return self.wait_until(listener, "a backend listened")

    def kill_backend(self, index=0):
        pid = self.backend_pid(index)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid), "the backend to die")
        return pid

    def stop(self):
        self.http.close()
        self.grpc.close()
        super().stop()
