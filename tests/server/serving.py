"""Ways to start a server on loopback, and to talk to it below the `openai` client."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
TEMPLATE = Path(__file__).with_name("tools.jinja")
JSON = {"Content-Type": "application/json"}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 120  # Only so that a fault fails, and does not hang.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@dataclass
class Server:
    port: int
    process: subprocess.Popen | None = None

    def client(self, api_key="unused"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=api_key, max_retries=0)

    def begin(self, path, body=None, headers=JSON):
        """Sends a request, and returns its connection without reading from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=JSON):
        """The status, and the body as text."""
        with contextlib.closing(self.begin(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def json(self, path, body=None):
        status, text = self.ask(path, body)
        assert status == 200, text
        return json.loads(text)

    def events(self, path, body):
        status, text = self.ask(path, body | {"stream": True})
        *events, done, rest = text.split("\n\n")
        assert (status, done, rest) == (200, "data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == f"specjit_{name}"]
        assert samples or labels
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def assert_comes_to_rest(self):
        wait_until(lambda: self.metric("admitted") == self.metric("running") == self.metric("waiting") == 0)
        assert self.metric("pages_in_use") == 0


def specjit(*arguments, env=None):
    """The command, started. It has one device, unlike the tests' own process."""
    command = [sys.executable, "-m", "compiler", *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | (env or {})
    return subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)


@contextlib.contextmanager
def server_process(*arguments, env=None):
    with specjit("serve", *arguments, "--port", 0, env=env) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if line.startswith("Serving "):
                    break
            else:
                raise AssertionError("".join(lines))
            yield Server(int(line.rpartition(":")[2].removesuffix("/v1\n")), process)
        finally:
            process.kill()
