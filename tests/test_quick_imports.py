"""The collector is left as it was found."""

import gc
import sys

import pytest

from vllm_lora.host.imports import quick_imports


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_failed_import_leaves_the_collector_as_it_was(monkeypatch, is_enabled, is_frozen):
    def fail():
        with quick_imports():
            assert not gc.isenabled()
            monkeypatch.setitem(sys.modules, "newly_imported", sys)
            raise ImportError

    try:
        gc.enable() if is_enabled else gc.disable()
        gc.freeze() if is_frozen else gc.unfreeze()
        with pytest.raises(ImportError):
            fail()
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == (is_enabled, is_frozen)
    finally:
        gc.unfreeze()
        gc.enable()
