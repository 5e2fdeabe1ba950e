"""A stand-in for NxD Inference 0.7 to 0.9. Assign `__version__` to choose the release.

Misuse gives wrong tokens where the SDK would. Where the device's behaviour is unknown, it raises.
"""

__version__ = "0.9.0"


def _is_before(*release):
    return tuple(map(int, __version__.split(".")[:2])) < release
