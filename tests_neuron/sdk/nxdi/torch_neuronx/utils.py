import os


def get_platform_target():
    return os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or "trn1"
