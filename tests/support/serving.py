"""The real server on loopback, on a thread or as a process, and PEFT's text to compare with."""

import functools
import http.client
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.support import ROOT
from tests.support.brakes import SECONDS, wait_until
from vllm_lora.entrypoints import cli
from vllm_lora.entrypoints.cli import serve
from vllm_lora.entrypoints.server import launcher
from vllm_lora.entrypoints.server.app import assemble
from vllm_lora.entrypoints.server.auth import Keys
from vllm_lora.entrypoints.server.launcher import Server
from vllm_lora.entrypoints.server.settings import UPDATING_VARIABLE

JSON = {"Content-Type": "application/json"}


class Endpoint:
    def __init__(self, port, key=None, engine=None):
        self.port, self.key, self.engine = port, key, engine
        self.options = {
            "base_url": f"http://127.0.0.1:{port}/v1",
            "api_key": key or "none",
            "max_retries": 0,
            "timeout": SECONDS,
        }

    @functools.cached_property
    def client(self):
        return openai.OpenAI(**self.options, http_client=openai.DefaultHttpxClient(trust_env=False))

    def with_key(self, key):
        return Endpoint(self.port, key, self.engine)

    def send(self, path, body=None, headers=JSON, method=None):
        """Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=SECONDS)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        return connection

    def call(self, *arguments, **options):
        return receive(self.send(*arguments, **options))

    def text(self, model, prompt="the fox", max_tokens=8, **options):
        answer = self.client.completions.create(
            model=model, prompt=prompt, max_tokens=max_tokens, temperature=0, **options
        )
        return answer.choices[0].text

    def names(self):
        return [card.id for card in self.client.models.list()]

    def load(self, name, path, **fields):
        body = {"lora_name": name, "lora_path": str(path), **fields}
        return self.call("/v1/load_lora_adapter", body)

    def unload(self, name):
        return self.call("/v1/unload_lora_adapter", {"lora_name": name})

    def samples(self):
        families = text_string_to_metric_families(self.call("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = [s for s in self.samples() if s.name == f"vllm:{name}"]
        assert found, name
        return sum(s.value for s in found if labels.items() <= s.labels.items())

    def wait_until_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        wait_until(lambda: not any(map(self.metric, gauges)))


def receive(connection):
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    is_json = response.getheader("Content-Type") == "application/json"
    response.json = json.loads(response.text) if is_json else None
    return response


def check_error(response, status, *words):
    assert response.status == status, response.text
    error = response.json["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
    assert response.json.keys() == {"error"}
    for word in words:
        assert word in error["message"]


def events(text):
    *payloads, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(payload.removeprefix("data: ")) for payload in payloads]


def lora_flags(adapters):
    return ["--enable-lora", "--lora-modules", *(f"{a.name}={a.path}" for a in adapters)]


def read_arguments(*words):
    return serve.read_arguments(cli._parse(["serve", *map(str, words)]))


@contextmanager
def on_a_thread(model, *flags, key=None, updating=True, device="cpu"):
    """Everything but the signals and the exit, with the engine within a test's reach."""
    words = "--port=0", f"--device={device}", "--uvicorn-log-level=warning", *flags
    named = () if "--served-model-name" in flags else ("--served-model-name", "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(UPDATING_VARIABLE, str(updating))
        engine_args, settings = read_arguments(model, *words, *named)
        keys = Keys(settings.api_key, settings.api_keys_file)
        service = assemble(engine_args, settings, keys)
    with launcher.bind(settings) as bound, launcher.following(keys):
        server, port = Server(service, settings), None if settings.uds else bound.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        endpoint = Endpoint(port, key, service.engine)
        endpoint.server, endpoint.thread = server, thread
        try:
            yield endpoint
        finally:
            server.should_exit = True
            service.engine.shutdown()
            thread.join(SECONDS)
            service.models.close()


@contextmanager
def as_a_process(log, *words, key=None, **variables):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "platforms", "kernels"))
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, words), "--port", "0", "--device", "cpu"],
            env=os.environ | {"PYTHONPATH": paths} | variables,
            stdout=file,
            stderr=file,
        )

    def find_port():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving at http://127\.0\.0\.1:(\d+)\n", log.read_text())

    try:
        endpoint = Endpoint(int(wait_until(find_port)[1]), key)
        endpoint.process = process
        yield endpoint
    finally:
        process.kill()
        process.wait()


class Texts:
    """What transformers and PEFT generate."""

    def __init__(self, model, oracle):
        self.tokenizer, self.oracle = AutoTokenizer.from_pretrained(model), oracle
        self._known = {}

    def encode(self, prompt):
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if isinstance(prompt[0], int):
            return prompt
        text = self.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def tokens(self, adapter, prompt="the fox", max_tokens=8):
        given = self.encode(prompt)
        key = adapter and (adapter.path, adapter.lora_scale), tuple(given), max_tokens
        if key not in self._known:
            self._known[key] = self.oracle.model(adapter).generate(
                torch.tensor([given]), do_sample=False, max_new_tokens=max_tokens
            )
        return self._known[key][0, len(given) :].tolist()

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def __call__(self, adapter, prompt="the fox", max_tokens=8):
        tokens = self.tokens(adapter, prompt, max_tokens)
        assert adapter is None or tokens != self.tokens(None, prompt, max_tokens), "no effect"
        return self.decode(tokens)
