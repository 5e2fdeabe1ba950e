"""Real ranks on gloo: their results, and their end."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest

from tests.support import ROOT, Oracle, greedy, tokens_of
from tests.support.features import save_group, whole_batch
from tests.support.internals import step_loop_of
from vllm_lora import LLM, AsyncEngineArgs, AsyncLLMEngine
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.parallel.channel import Channel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATIENCE = 15


def ranks_of(pid=None):
    children = psutil.Process(pid).children()
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "vllm_lora.parallel" in child.cmdline()]


def folder_of(rank):
    """Where the ranks meet."""
    return rank.cmdline()[-3]


def have_ended(ranks):
    _, left = psutil.wait_procs(ranks, 0)
    for _ in range(PATIENCE * 10):  # Where nothing reaps orphans, they stay as zombies.
        _, left = psutil.wait_procs(left, 0.1)
        if all(rank.status() == psutil.STATUS_ZOMBIE for rank in left):
            return True
    return False


def test_two_ranks_match_peft_in_a_mixed_batch_and_end_with_the_llm(tmp_path):
    model, plain, features = save_group("tied", tmp_path)
    prompts, chosen = whole_batch("tied", plain, features, 6)
    llm = LLM(model, enable_lora=True, device="cpu", tensor_parallel_size=2)
    Oracle(model).check(llm.generate(prompts, greedy(4), lora_request=chosen), chosen)
    ranks = ranks_of()
    folder = folder_of(ranks[0])
    addresses = {link.laddr.ip for rank in ranks for link in rank.net_connections("inet")}
    assert addresses  # Or the next line would show nothing.
    assert len(ranks) == 2 and addresses <= {"127.0.0.1", "::1"} and os.path.isdir(folder)
    del llm
    assert not any(rank.is_running() for rank in ranks) and not os.path.exists(folder)


@pytest.mark.slow
def test_a_rank_that_dies_in_a_step_is_an_error(make_llm, adapters):
    llm = make_llm(tensor_parallel_size=2)
    llm.generate("a", greedy(1), lora_request=adapters[0])
    first, second = ranks_of()
    second.suspend()  # The first then waits for it in a sum.
    threading.Timer(0.3, second.kill).start()
    for _ in range(2):
        with pytest.raises(EngineDeadError, match="Rank 1 has died of signal 9"):
            llm.generate(["a", "b"], greedy(5), lora_request=adapters[:2])
    assert not first.is_running()


def test_writing_to_a_dead_rank_raises_no_signal():
    """Many scripts restore SIGPIPE's default, which would end them without a word."""
    signals, (ours, theirs) = [], socket.socketpair()
    theirs.close()
    before = signal.signal(signal.SIGPIPE, lambda number, _: signals.append(number))
    try:
        with ours, pytest.raises(OSError):
            Channel(ours).send("a shard")
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


@pytest.mark.slow
def test_an_idle_async_engine_notices_a_dead_rank(model):
    engine = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model, device="cpu", tensor_parallel_size=2)
    )
    first, second = ranks_of()
    first.kill()
    step_loop_of(engine).thread.join(PATIENCE)
    with pytest.raises(EngineDeadError) as caught:
        asyncio.run(engine.check_health())
    assert "Rank 0 has died" in str(caught.value.__cause__) and not second.is_running()


@pytest.mark.slow
def test_a_notebook_with_its_own_model_class_whose_kernel_is_killed(model, llm):
    """As in a notebook, `__main__` has no file and no guard. Ctrl-C reaches the whole group."""
    cell = f"""
        import os, signal, time, vllm_lora
        from vllm_lora.models.llama import LlamaForCausalLM

        class Own(LlamaForCausalLM):
            pass

        vllm_lora.register_model("LlamaForCausalLM", Own)
        same = lambda config: config
        llm = vllm_lora.LLM({model!r}, device="cpu", tensor_parallel_size=2, hf_overrides=same)
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            params = vllm_lora.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
            print(llm.generate("a", params, use_tqdm=False)[0].outputs[0].token_ids, flush=True)
        time.sleep(60)
    """
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "platforms", "kernels"))
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(cell)],
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as kernel:
        try:
            printed, ranks = kernel.stdout.readline(), ranks_of(kernel.pid)
            folder = folder_of(ranks[0])
        finally:
            kernel.send_signal(signal.SIGKILL)
    assert printed.strip() == str(tokens_of(llm.generate("a", greedy(4)))[0])
    assert len(ranks) == 2 and have_ended(ranks) and not os.path.exists(folder)
