"""What every package needs from the machine: safe writes, derived randomness, CPUs and devices."""


def usable_cpus() -> int:
    """Count the CPUs that both the process's affinity and a container's limit allow."""
    import joblib

    return int(joblib.cpu_count())
