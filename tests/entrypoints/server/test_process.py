"""Starting and ending."""

import http.client
import json
import shutil
import signal
import socket
import ssl
import subprocess
import sys

import psutil
import pytest

from tests.support import copy_adapter, edit_json, save_adapter
from tests.support.brakes import SECONDS, held_steps, wait_until
from tests.support.internals import worker_of
from tests.support.serving import (
    JSON,
    as_a_process,
    check_error,
    events,
    lora_flags,
    on_a_thread,
    read_arguments,
    receive,
)
from vllm_lora import __version__
from vllm_lora.entrypoints.cli import main
from vllm_lora.entrypoints.server import launcher

ROUTE = "/v1/completions"
REQUEST = {"prompt": "the fox", "temperature": 0, "max_tokens": 8}
# Starts a module with steps that wait while a file says "hold", and fail once it says "fail".
STEERED = """
import pathlib, runpy, sys, time
from vllm_lora.runtime.worker import TorchWorker
order, execute = pathlib.Path(sys.argv.pop(1)), TorchWorker.execute
def steered(worker, step):
    while order.read_text() in ("hold", ""):
        time.sleep(0.01)
    assert order.read_text() != "fail", "private"
    return execute(worker, step)
TorchWorker.execute = steered
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def start_two(server, order):
    order.write_text("hold")
    whole = server.send(ROUTE, REQUEST | {"model": "rank3"})
    wait_until(lambda: server.metric("num_requests_running"))
    stream = server.send(ROUTE, REQUEST | {"model": "rank16", "stream": True})
    wait_until(lambda: server.metric("lora_cache_queries_total") == 2)
    return whole, stream


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_drains_and_no_key_is_logged(model, peft, adapters, tmp_path):
    (order := tmp_path / "order").write_text("go")
    command = "-c", STEERED, order, "vllm_lora.entrypoints.openai.api_server", "--model", model
    flags = *lora_flags(adapters), "--dtype=float", "--max_loras", 2, "--enable-log-requests"
    flags += "--uvicorn-log-level=trace", "--disable-access-log-for-endpoints=/health,/metrics"
    variables = {"VLLM_API_KEY": "sk-right", "VLLM_LOGGING_LEVEL": "debug"}
    with as_a_process(tmp_path / "log", *command, *flags, key="sk-right", **variables) as server:
        assert server.names() == [model, "rank3", "rank16", "rank40"]
        check_error(server.with_key("sk-wrong").call("/v1/models?key=sk-right"), 401)
        whole, stream = start_two(server, order)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server))
        order.write_text("go")
        assert receive(whole).json["choices"][0]["text"] == peft(adapters[0])
        chunks = events(receive(stream).text)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == peft(adapters[1])
        assert server.process.wait(SECONDS) == 0
    log = (tmp_path / "log").read_text()
    assert "GET /v1/models" in log and "adapter 'rank16'" in log
    assert not any(word in log for word in ("sk-", "the fox", "/metrics", "WARNING", "Traceback"))


@pytest.mark.slow
def test_when_the_engine_dies(model, adapters, tmp_path):
    (order := tmp_path / "order").write_text("go")
    command = "-c", STEERED, order, "vllm_lora.entrypoints.api_server", "--model", model
    with as_a_process(tmp_path / "log", *command, *lora_flags(adapters)) as server:
        assert len(server.call("/models").json["data"]) == 4
        assert server.call("/version").json == {"version": __version__}
        order.write_text("hold")
        running = server.send(ROUTE, REQUEST | {"stream": True}).getresponse()
        waiting = server.send(ROUTE, REQUEST)
        assert server.call("/health").status == 200
        order.write_text("fail")
        check_error(receive(waiting), 500, "engine has died")
        [event] = events(running.read().decode())
        assert "AssertionError" in event["error"]["message"] and "private" not in str(event)
        assert server.process.wait(SECONDS) == 1
    assert "AssertionError: private" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It is about glibc's heaps.")
def test_unloaded_adapters_memory_goes_back_to_the_system(model, tmp_path):
    large = save_adapter(model, tmp_path / "large", r=256)
    num_bytes = (tmp_path / "large/adapter_model.safetensors").stat().st_size
    words = "-m", "vllm_lora", "serve", model, "--enable-lora"
    # As glibc leaves them once a real model's large temporaries have been freed.
    variables = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
    variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with as_a_process(tmp_path / "log", *words, **variables) as server:

        def own_bytes():
            memory = psutil.Process(server.process.pid).memory_info()
            return memory.rss - memory.shared

        for number in range(24):
            folder = copy_adapter(large, tmp_path / str(number)).path
            edit_json(f"{folder}/adapter_config.json", lora_alpha=number + 1)
            assert server.load(str(number), folder).status == 200
        loaded = own_bytes()
        for number in range(20):
            assert server.unload(str(number)).status == 200
        assert wait_until(lambda: own_bytes() < loaded - 15 * num_bytes)


def test_health_fails_once_the_engine_has_died(model, monkeypatch):
    monkeypatch.setattr(launcher, "_GRACE_SECONDS", SECONDS)
    with on_a_thread(model) as server:
        monkeypatch.setattr(worker_of(server.engine), "execute", lambda _: 1 / 0)
        check_error(server.call(ROUTE, REQUEST), 500, "ZeroDivisionError")
        check_error(server.call("/health"), 503)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "signals"), [(0, [signal.SIGTERM]), (999, [signal.SIGINT] * 2)]
)
def test_a_drain_has_a_time_limit(model, monkeypatch, seconds, signals):
    monkeypatch.setattr(launcher, "_GRACE_SECONDS", 1)
    with on_a_thread(model, f"--shutdown-timeout={seconds}") as server:
        unfinished = server.send(ROUTE, b"{", JSON | {"Content-Length": "100"})
        with held_steps(server.engine) as steps:
            running = server.send(ROUTE, REQUEST)
            steps.wait()
            for one in signals:
                server.server.handle_exit(one, None)
            check_error(receive(running), 503, "shut down")
        with pytest.raises(ConnectionError):
            unfinished.getresponse()
        server.thread.join(SECONDS)
        assert not server.thread.is_alive()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-modules", "a=b"], "enable_lora"),
        (["--enable-lora", "--lora-modules", "a=/no/such/adapter"], "not found"),
        (["--enable-lora", "--lora-modules", "a=b", "--served-model-name", "a"], "base model's"),
        (["--lora-dir", "."], "--enable-lora"),
        (["--enable-lora", "--lora-dir", "/no/such/folder"], "--lora-dir"),
        (["--api-key", ""], "--api-key needs a key"),
        (["--api-keys-file", "/no/such/file"], "cannot be read"),
        (["--api-keys-file", ""], "cannot be read"),
        (["--chat-template", "/no/such/file"], "chat_template"),
        (["--ssl-certfile", "/no/such/file"], "--ssl"),
        (["--ssl-keyfile", "a"], "--ssl-certfile"),
        (["--port", "70000"], "--port"),
        (["--quantization", "awq"], "quantization"),
        (["--model", "another"], "Two models"),
        (["--override-generation-config", '{"top_p": 2}'], "top_p"),
    ],
)
def test_a_bad_start_is_one_line(model, capsys, monkeypatch, flags, message):
    monkeypatch.setattr(launcher, "_set_up_logging", lambda: None)
    assert main(["serve", model, "--port=0", *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_busy_port_shows_before_the_model_is_looked_for(server, capsys, monkeypatch):
    monkeypatch.setattr(launcher, "_set_up_logging", lambda: None)
    assert main(["serve", "/no/such/model", "--port", str(server.port)]) == 1
    assert f"port {server.port}" in capsys.readouterr().err


def test_it_listens_on_loopback_and_warns_of_other_addresses_with_no_key(caplog):
    with launcher.bind(read_arguments("m", "--port=0")[1]) as bound:
        assert bound.getsockname()[0] == "127.0.0.1"
    for address, has_keys in ("127.0.0.1", False), ("::1", False), ("0.0.0.0", True):
        launcher.warn_if_open(address, has_keys)
    assert not caplog.text
    launcher.warn_if_open("0.0.0.0", False)
    assert "0.0.0.0 with no API key" in caplog.text


def test_behind_a_proxy(model):
    flags = "--root-path=/llm/", "--enable-request-id-headers", "--enable-force-include-usage"
    with on_a_thread(model, *flags, "--api-key=k", key="k") as server:
        assert server.with_key(None).call("/llm/health").status == 200
        check_error(refused := server.with_key(None).call("/llm/version"), 401)
        assert len(refused.getheader("X-Request-Id")) == 32
        headers = JSON | {"X-Request-Id": "mine"}
        response = server.call(f"/llm{ROUTE}", REQUEST | {"stream": True}, headers)
        assert response.getheader("X-Request-Id") == "mine"
        assert all(c["id"] == "cmpl-mine" and c["usage"] for c in events(response.text))


def test_a_unix_socket_is_taken_over_only_if_it_is_stale(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("socket")
    with on_a_thread(model, "--uds=socket"):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect("socket")
        connection.request("GET", "/health")
        assert receive(connection).status == 200
        with pytest.raises(ValueError, match="--uds"):
            launcher.bind(read_arguments(model, "--uds=socket")[1])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(model, peft, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"
    files = "-keyout", key, "-out", certificate
    subprocess.check_output([*command, "-addext", "subjectAltName=IP:127.0.0.1", *files])
    with on_a_thread(model, "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        context = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        connection.request("POST", ROUTE, json.dumps(REQUEST), JSON)
        assert receive(connection).json["choices"][0]["text"] == peft(None)


@pytest.mark.slow
def test_sighup_reads_the_keys_file_at_once_and_ends_nothing(model, tmp_path):
    path, entry = tmp_path / "keys.toml", '[[keys]]\nkey = "{}"\nmodels = "*"\n'.format
    path.write_text(entry("sk-old"))
    never_polls = "import vllm_lora.entrypoints.server.launcher as l; l._KEYS_SECONDS = 9999; "
    script = never_polls + "import runpy; runpy.run_module('vllm_lora', run_name='__main__')"
    words = "-c", script, "serve", model, "--api-keys-file", path
    with as_a_process(tmp_path / "log", *words, key="sk-new") as server:
        path.write_text(entry("sk-new"))
        assert server.call("/version").status == 401
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.call("/version", headers={"X-Request-Id": "é-1"}).status == 200)
    assert "200 key='key-1' request_id='\\xe9-1'" in (tmp_path / "log").read_text()
