"""A model as `/v1/models` describes it."""

from typing import Any


def card_of(
    name: str, root: str, parent: str | None, created: int, max_model_len: int | None = None
) -> dict[str, Any]:
    allowed = "allow_sampling", "allow_logprobs", "allow_view"
    denied = "allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"
    permission = {"id": f"modelperm-{name}", "object": "model_permission", "created": created}
    permission |= dict.fromkeys(allowed, True) | dict.fromkeys(denied, False)
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_model_len,
        "permission": [permission | {"organization": "*", "group": None}],
    }
