import psutil
import pytest

from tests.support import run_python
from vllm_lora.host.memory import available_host_bytes

V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 100\n",
}
# Inside a container, its own group is mounted at the top.
V1 = {
    "proc/self/cgroup": "5:cpu:/docker/x\n4:memory:/docker/x\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "650\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
}


@pytest.mark.parametrize("files", [V2, V1], ids=["v2", "v1"])
def test_a_container_limit_binds(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_host_bytes(tmp_path) == 400


def test_without_cgroups_the_machine_decides(tmp_path):
    assert available_host_bytes(tmp_path) == pytest.approx(
        psutil.virtual_memory().available, rel=0.2
    )


@pytest.mark.parametrize(("kind", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_binds(kind, field):
    script = f"""
import psutil, resource
from vllm_lora.host.memory import available_host_bytes
cap = psutil.Process().memory_info().{field} + 2**26
resource.setrlimit(resource.{kind}, (cap, cap))
print(available_host_bytes())"""
    assert int(run_python("-c", script)) == pytest.approx(2**26, rel=0.1)
