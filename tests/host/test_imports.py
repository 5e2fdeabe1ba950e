import gc

import pytest

from vllm_lora.host.imports import quick_imports


def test_a_failed_import_does_not_leave_the_collector_off():
    with pytest.raises(ImportError), quick_imports():
        raise ImportError
    assert gc.isenabled()
