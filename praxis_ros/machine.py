"""Names this machine's processor, for the bundles and recordings that are made on it."""

import platform
from pathlib import Path


def processor_name() -> str:
    """Such as "x86_64 AMD EPYC 9654". Arm names no model, so there it is the vendor and part."""
    models = cpu_info("model name")
    parts = cpu_info("CPU implementer", "CPU part")
    return " ".join([platform.machine(), *(parts or models)])


def cpu_info(*keys: str) -> list[str]:
    """The distinct values of these keys in /proc/cpuinfo, over all cores."""
    lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    values = (value.strip() for key in keys for name, _, value in lines if name.strip() == key)
    return list(dict.fromkeys(values))
