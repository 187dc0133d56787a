"""How many CPUs this process may use. Apart from `devices`, so that it needs no PyTorch."""

import joblib


def usable_cpus() -> int:
    """Respects both the process's affinity and a container's CPU limit."""
    return int(joblib.cpu_count())
