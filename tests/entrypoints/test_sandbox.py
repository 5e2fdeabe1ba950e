"""An adapter's chat template gives transformers' text, in a child process that has limits."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support import ROOT, byte_level_tokenizer, copy_adapter, greedy
from tests.support.brakes import SECONDS, Brake, wait_until
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.entrypoints.sandbox import pool, renderer
from vllm_lora.entrypoints.sandbox.renderer import Chat, ChatRenderer

MESSAGES = [{"role": "user", "content": "naïve 🙂\n"}, {"role": "assistant", "content": "the "}]
GOOD = "{{ bos_token }}{% for m in messages %}{{ m.content }}|{% endfor %}"
LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLES = (
    "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}"
)
BASE = PromptEncoder(byte_level_tokenizer(), 333, 256, "")


def chat_with(template, messages=MESSAGES, **options):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = template
    return Chat(BASE.with_vocabulary(tokenizer, None), messages, "auto", options, None)


def expected(given):
    tokenizer = given.prompts.tokenizer
    return tokenizer.apply_chat_template(given.conversation, tokenize=False, **given.options)


def weather(city: str):
    """Look up the weather.

    Args:
        city: Where.
    """


@pytest.fixture(scope="module")
def warm():
    return ChatRenderer(is_shared=False)


@pytest.fixture
def started(monkeypatch):
    """The process of each child that is started."""
    processes, start = [], pool.Child.__init__
    monkeypatch.setattr(pool.Child, "__init__", lambda c: start(c) or processes.append(c.process))
    return processes


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (GOOD, {}),
        (GOOD, {"continue_final_message": True, "bos_token": "!"}),
        (GOOD + "{{ add_generation_prompt }}{{ eos_token }}", {"add_generation_prompt": True}),
        (GOOD + "{{ documents | tojson }}{{ x }}", {"documents": [{"text": "é"}], "x": (1, None)}),
        ({"default": GOOD, "tool_use": GOOD + "{{ tools | tojson }}"}, {"tools": [weather, {}]}),
        ({"default": "a", "other": GOOD}, {"chat_template": "other"}),
        ("{% generation %}" + GOOD + "{% endgeneration %}{{ strftime_now('%%') }}\r\n\n", {}),
    ],
)
def test_the_text_is_transformers(warm, template, options):
    given = chat_with(template, **options)
    assert warm.render(given) == expected(given)


def test_the_bases_and_the_operators_templates_start_no_child(started):
    own = chat_with(LOOPS, chat_template=GOOD)._replace(own_template=GOOD)
    for given in chat_with(BASE.tokenizer.chat_template), own:
        assert ChatRenderer(is_shared=True).render(given) == expected(given)
    assert not started


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (LOOPS, "0.3 s of CPU time"),
        ("{{ 9 ** (9 ** (9 ** 9)) }}", "CPU time"),
        ("{{ 'a' * 10 ** 10 }}", "256 MiB of memory"),
        (DOUBLES, "memory|CPU time"),
        ("{{ messages[0].role * 10 ** 6 }}", r"wrote more than \d+ characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{{ raise_exception(messages[0].role * 10 ** 6) }}",
            "^The chat template failed: .{,2000}$",
        ),
        (" " * 2**20 + GOOD, "at most 1048576 characters"),
    ],
    ids=["loops", "power", "product", "doubling", "output", "recursion", "error", "source"],
)
def test_each_limit(warm, monkeypatch, template, words):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=words):
        patch.setattr(renderer, "CPU_SECONDS", 0.3)
        warm.render(chat_with(template))
    assert warm.render(chat_with(GOOD)) == expected(chat_with(GOOD))


def test_a_large_conversation_that_passes_a_limit_leaves_small_ones_alone(warm, monkeypatch):
    template = "{{ messages[0].content * 99 }}"
    large = chat_with(template, [{"role": "user", "content": "a" * 10**5}])
    for words in r"conversation\.$", "not run again":
        with pytest.raises(ValueError, match=words):
            warm.render(large)
    assert warm.render(chat_with(template)) == expected(chat_with(template))


def test_a_pause_ends(warm, monkeypatch):
    monkeypatch.setattr(renderer, "PAUSE_SECONDS", 0)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"conversation\.$"):
            warm.render(chat_with("{{ messages[1].role * 10 ** 6 }}"))


def test_a_child_is_small_is_kept_and_is_replaced_if_it_dies_or_hangs(started, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    own, given = ChatRenderer(is_shared=False), chat_with(GOOD)
    own.render(given)
    child = psutil.Process(started[0].pid)
    assert not any("libtorch" in one.path for one in child.memory_maps())
    assert "VLLM_API_KEY" not in child.environ() and child.num_fds() == 4
    assert os.getsid(child.pid) != os.getsid(0)
    for number in signal.SIGINT, signal.SIGHUP, signal.SIGTERM:
        child.send_signal(number)
    assert own.render(given) == expected(given) and len(started) == 1

    child.kill()
    started[0].wait()
    assert own.render(given) == expected(given)
    started[1].send_signal(signal.SIGSTOP)
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(ValueError, match="The chat template took"):
        own.render(given)
    assert started[1].returncode == -signal.SIGKILL


def test_a_child_ends_when_its_parent_is_killed():
    program = (
        "from vllm_lora.entrypoints.sandbox.pool import Child\n"
        "child = Child(); child.ask(b'', 1, 999); print(child.process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(has_ended)


def test_a_flood_runs_once_and_delays_no_other_tenant(started, monkeypatch):
    monkeypatch.setattr(renderer, "CPU_SECONDS", 0.3)
    shared, bad, good = ChatRenderer(is_shared=True), chat_with(LOOPS), chat_with(GOOD)

    async def main():
        with Brake(pool.Child, "ask", lambda _, job, *__: b"99999" in job) as brake:
            flood = [asyncio.create_task(shared.render_in_turn(bad, 1, None)) for _ in range(800)]
            await asyncio.to_thread(brake.wait)
            assert len(started) == 2  # One is ready for the next tenant.
            flood[0].cancel()  # Its job keeps the turn, and still counts.
            for tenant in 1, 2:
                assert await shared.render_in_turn(good, tenant, None) == expected(good)
            assert brake.num_reached == 1
        return await asyncio.gather(*flood[1:], return_exceptions=True)

    assert all("not run again" in str(error) for error in asyncio.run(main()))


def test_children_are_bounded_and_a_chat_that_left_is_never_rendered(monkeypatch):
    asked, go = [], threading.Event()

    def ask(_, job, *__):
        asked.append(job)
        assert go.wait(SECONDS)
        return {"text": "a"}

    monkeypatch.setattr(pool.Children, "ask", ask)
    shared = ChatRenderer(is_shared=True)

    async def main():
        turns = [(t, chat_with(f"{t}:{i}")) for t in range(3) for i in range(4)]
        tasks = [asyncio.create_task(shared.render_in_turn(c, t, None)) for t, c in turns]
        await asyncio.to_thread(wait_until, lambda: len(asked) == pool.MAX_CHILDREN)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        go.set()
        assert await shared.render_in_turn(chat_with("last"), 0, None) == "a"

    asyncio.run(main())
    marks = b"0:0", b"0:1", b"1:0", b"1:1", b"last"
    assert len(asked) == 5 and all(any(mark in job for job in asked) for mark in marks)


def test_an_offline_chat_has_the_limits(llm, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(renderer, "CPU_SECONDS", 0.3)
    own = copy_adapter(adapters[0], tmp_path)
    (tmp_path / "chat_template.jinja").write_text(LOOPS)
    with pytest.raises(ValueError, match="CPU time"):
        llm.chat(MESSAGES, greedy(1), lora_request=own)
    [output] = llm.chat(MESSAGES, greedy(1), lora_request=own, chat_template=GOOD)
    assert output.prompt == expected(chat_with(GOOD))
