import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource
from rlhf_ray.engines.allocator import keep_freed_memory, sparing_memory

def kept(size=64 << 20):
    len(b"x" * size)
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() > size

keep_freed_memory()
with sparing_memory():
    print(kept())
print(kept())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize(("settings", "kept"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "131072"}, False)])
def test_freed_memory_stays_unless_it_is_spared_or_the_user_tunes_the_allocator(settings, kept):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=plain | settings, text=True)
    assert printed.split() == ["False", str(kept)]
