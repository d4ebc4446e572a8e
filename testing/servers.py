"""Real servers, such as `prism-infer serve`, on a free loopback port."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def metric(self, name):
        lines = httpx.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def wait_for(self, condition):
        for _ in range(3000):
            with suppress(httpx.TransportError):
                if condition():
                    return
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.04)
        raise TimeoutError(self.log.read_text())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, port, health="/health", **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            server.wait_for(lambda: httpx.get(server.url + health).is_success)
            yield server
        finally:
            process.kill()
            process.wait()


def serve(policy, *flags):
    port = free_port()
    command = [sys.executable, "-m", "prism_infer", "serve", str(policy), "--port", str(port), "--dtype", "float32"]
    return running([*command, *flags], port)
