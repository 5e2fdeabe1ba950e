"""A rank's main loop: build its worker, then execute the engine's step messages."""

import logging
import os
import threading
import traceback
from contextlib import suppress

import torch

from vllm_lora.host.memory import return_freed_memory
from vllm_lora.parallel.channel import Channel
from vllm_lora.parallel.messages import Failure, Start, StepDecoder, StepMessage
from vllm_lora.parallel.shards import ShardInbox
from vllm_lora.platforms.interface import Worker
from vllm_lora.step import StepResult


def serve(messages: Channel, shards: Channel) -> None:
    """Run a rank until the engine has gone, or has been told of a failure."""
    try:
        start: Start = messages.receive()
        _set_up_process(start)
        inbox = ShardInbox(start.adapter_bytes)
        threading.Thread(target=_receive, args=(inbox, shards), name="shards", daemon=True).start()
        source = inbox if start.config.lora else None
        worker = start.build(start.config, start.model, source, start.rank_info)
        capacity = worker.load()
        return_freed_memory()
        messages.send((capacity, inbox.setting))
        decoder = StepDecoder()
        while True:
            result = _execute(messages.receive(), decoder, worker, inbox)
            if start.rank_info.rank:
                result.sequences = {}
            messages.send(result)
    except Exception as error:
        with suppress(OSError):
            messages.send(Failure.of(error, traceback.format_exc()))


def _execute(
    message: StepMessage, decoder: StepDecoder, worker: Worker, inbox: ShardInbox
) -> StepResult:
    for digest in message.evictions:
        worker.evict(digest)
        inbox.unpin(digest)
    ready = []
    for arrival in message.arrivals:
        if worker.prepare(inbox.claim(arrival)):
            ready.append(arrival.adapter.digest)
    result = worker.execute(decoder.decode(message.step))
    result.ready_adapters += ready
    for digest in result.ready_adapters:  # The worker has it now, perhaps on its device.
        inbox.unpin(digest)
    return result


def _set_up_process(start: Start) -> None:
    torch.set_num_threads(start.num_threads)
    logging.basicConfig(format=f"rank {start.rank_info.rank}: %(levelname)s %(message)s")
    level = max(start.log_level, logging.ERROR) if start.rank_info.rank else start.log_level
    for package in "vllm_lora", "vllm_lora_kernels", start.build.__module__.partition(".")[0]:
        logging.getLogger(package).setLevel(level)  # The others would only repeat rank 0.


def _receive(inbox: ShardInbox, channel: Channel) -> None:
    try:
        while True:
            inbox.receive(channel)
    except OSError:  # The engine has gone.
        return
    except BaseException:  # A step would wait for the lost shard for ever.
        traceback.print_exc()
        os._exit(1)
