import torch

from tests_neuron.sdk.decoder import require

MASKED = -3000  # Finite, so a row with every candidate masked is drawn from uniformly.


def prepare_sampling_params(batch_size, top_k=(1,), top_p=(1.0,), temperature=(1.0,)):
    columns = [torch.as_tensor(c).float().reshape(-1) for c in (top_k, top_p, temperature)]
    params = torch.stack(columns, 1)
    return params.repeat(batch_size, 1) if len(params) == 1 else params


def validate_sampling_params(params, on_device_sampling_config):
    config = on_device_sampling_config
    limit = (config if isinstance(config, dict) else vars(config))["global_topk"]
    require(params.shape[1] == 3, "sampling parameters need three columns")
    for top_k, top_p, temperature in params.float().tolist():
        require(top_k.is_integer() and -1 <= top_k <= limit, f"top_k is {top_k}")
        require(0 < top_p <= 1, f"top_p is {top_p}")
        require(temperature >= 0, f"temperature is {temperature}")
        require(temperature or top_k > 0, "a temperature of 0 needs a positive top_k")


def _sample(logits, params, config):
    if not (config.dynamic or config.do_sample):
        return logits.argmax(-1).int()
    top_k, top_p, temperature = params.T[:, :, None]
    require(temperature.all(), "the device would divide by a temperature of 0")
    scores, tokens = logits.topk(config.global_topk or logits.shape[1])
    scores = scores.masked_fill(torch.arange(scores.shape[1]) >= top_k, MASKED) / temperature
    dropped = scores.softmax(-1).cumsum(-1) > top_p
    dropped[:, 0] = False
    totals = scores.masked_fill(dropped, MASKED).softmax(-1).cumsum(-1)
    draws = 0.5 if config.deterministic else torch.rand(len(logits), 1)
    chosen = (totals / totals[:, -1:] < draws).sum(-1, keepdim=True)
    return tokens.gather(1, chosen)[:, 0].int()
