"""Memory limits, read from fake cgroup files."""

from pathlib import Path

import psutil
import pytest

from binexp import InputError
from binexp.core import memory
from binexp.core.memory import get_available_memory, require_memory

V2_FILES = {"memory.max": 900, "memory.current": 700, "memory.stat": "anon 400\ninactive_file 300"}
V1_FILES = {
    "memory.limit_in_bytes": 900,
    "memory.usage_in_bytes": 700,
    "memory.stat": "inactive_file 0\ntotal_active_file 100\ntotal_inactive_file 200",
}


@pytest.fixture
def mount_cgroups(monkeypatch):
    """Return a function that writes /proc/self/cgroup's content and the files of each group."""

    def write_cgroup_files(membership, groups):
        monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", Path("membership"))
        monkeypatch.setattr(memory, "CGROUP_MOUNT_DIRECTORY", Path("mount"))
        Path("membership").write_text(membership)
        for group, files in groups.items():
            Path("mount", group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                Path("mount", group, name).write_text(f"{content}\n")

    return write_cgroup_files


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/", {"": V2_FILES}),
        ("0::/job/step", {"job": V2_FILES, "job/step": V2_FILES | {"memory.max": "max"}}),
        ("0::/job/step", {"job": V2_FILES | {"memory.max": 5_000}, "job/step": V2_FILES}),
        ("4:memory:/docker/id\n1:cpu:/\n0::/", {"memory": V1_FILES}),
        (
            "4:memory:/job",
            {"memory": V1_FILES | {"memory.limit_in_bytes": 2**63}, "memory/job": V1_FILES},
        ),
    ],
    ids=["v2-container", "v2-parent", "v2-child", "v1-container", "v1-job"],
)
def test_require_memory_respects_tightest_limit(mount_cgroups, membership, groups):
    mount_cgroups(membership, groups)

    assert get_available_memory() == 900 - 700 + 300
    with pytest.raises(InputError, match=r"this allocation needs about .* GB of memory"):
        require_memory(501, "this allocation")


def test_available_memory_equals_host_memory_without_limit(mount_cgroups, monkeypatch):
    mount_cgroups("0::/", {"": V2_FILES | {"memory.max": "max"}})
    host_memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)

    assert get_available_memory() == host_memory.available
