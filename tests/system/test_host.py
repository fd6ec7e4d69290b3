import pytest

from inferry.system import host

MEBIBYTE = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/a/b",
    "sys/fs/cgroup/a/cpu.max": "150000 100000",
    "sys/fs/cgroup/a/b/cpu.max": "max 100000",
    "sys/fs/cgroup/a/memory.max": str(300 * MEBIBYTE),
    "sys/fs/cgroup/a/b/memory.max": "max",
}
VERSION_1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(300 * MEBIBYTE),
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_cores_and_memory_follow_the_cgroup(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_cores(tmp_path) == 1
    assert host.usable_memory(tmp_path) == 300 * MEBIBYTE
