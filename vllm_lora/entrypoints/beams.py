"""Turn the engine's beams into those of `LLM.beam_search`, which include their prompt."""

from vllm_lora.beam_search import BeamSearchOutput, BeamSearchSequence
from vllm_lora.outputs import CompletionOutput, RequestOutput
from vllm_lora.request import Request


def as_offline(
    requests: list[Request], max_model_len: int, outputs: list[RequestOutput]
) -> list[BeamSearchOutput]:
    return [
        BeamSearchOutput([_with_prompt(request, beam, max_model_len) for beam in output.outputs])
        for request, output in zip(requests, outputs, strict=True)
    ]


def _with_prompt(request: Request, beam: CompletionOutput, context: int) -> BeamSearchSequence:
    tokens, text = request.prompt_token_ids + beam.token_ids, ""
    if request.tokenizer is not None:
        skips = request.rules.params.skip_special_tokens
        text = request.tokenizer.decode(tokens, skip_special_tokens=skips)
    has_failed = beam.finish_reason == "error"
    is_cut_off = beam.finish_reason == "length" and len(tokens) >= context
    prompt = {
        "type": "token",
        "prompt_token_ids": list(request.prompt_token_ids),
        "prompt": request.prompt,
        "cache_salt": request.cache_salt,
    }
    return BeamSearchSequence(
        tokens=tokens,
        logprobs=beam.logprobs or [],
        lora_request=request.lora_request,
        cum_logprob=beam.cumulative_logprob or 0.0,
        text=text,
        finish_reason=beam.finish_reason if has_failed or is_cut_off else None,
        stop_reason=beam.stop_reason if has_failed else None,
        orig_prompt={key: value for key, value in prompt.items() if value is not None},
    )
