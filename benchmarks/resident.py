"""The resident memory of this process."""

import ctypes
import re
from pathlib import Path


def resident_mib(field: str = "VmRSS") -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


class Growth:
    """How far resident memory has risen since this was made."""

    def __init__(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is used again would not show.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self.start = resident_mib()

    def peak_mib(self) -> float:
        return resident_mib("VmHWM") - self.start
