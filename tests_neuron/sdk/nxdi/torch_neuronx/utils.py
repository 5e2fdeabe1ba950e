import os

CHIP = "trn2"  # Assign it to choose the machine.


def get_platform_target():
    return os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or CHIP
