from mesh.memory import devices
from sidecar.runtimes import gauges


def test_every_gpu_counts_as_the_smallest_less_a_margin():
    exposition = """\
# TYPE nv_gpu_memory_total_bytes gauge
nv_gpu_memory_total_bytes{gpu_uuid="GPU-b"} 2000
nv_gpu_memory_total_bytes{gpu_uuid="GPU-a"} 1000
nv_gpu_memory_used_bytes{gpu_uuid="GPU-a"} 10
"""
    assert devices.capacity(gauges.parsed(exposition)) == (900, 900)


def test_a_triton_without_gpus_has_none():
    assert devices.capacity(gauges.parsed("nv_cpu_memory_total_bytes 1000\n")) == ()
