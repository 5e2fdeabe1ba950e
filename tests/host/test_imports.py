import gc
import subprocess
import sys

import pytest

from vllm_lora.host.imports import quick_imports


def test_a_failed_import_does_not_leave_the_collector_off():
    with pytest.raises(ImportError), quick_imports():
        raise ImportError
    assert gc.isenabled()


_VALIDATION = """
import sys
from vllm_lora.host.imports import import_config_validators
import_config_validators()
from transformers import LlamaConfig
from transformers.utils import type_validators
LlamaConfig()
assert "sympy" not in sys.modules and "transformers.activations" not in sys.modules
assert "silu" in type_validators.ACT2FN and "nothing" not in type_validators.ACT2FN
from transformers.activations import ACT2FN
assert list(type_validators.ACT2FN) == list(ACT2FN) and len(type_validators.ACT2FN) > 9
"""


@pytest.mark.slow
def test_a_config_needs_no_modelling_code_and_transformers_still_gets_its_activations():
    subprocess.run([sys.executable, "-c", _VALIDATION], check=True)
