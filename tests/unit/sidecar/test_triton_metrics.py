"""Triton's series under the clients' names, and the bound on a scrape."""

from types import SimpleNamespace

from mesh.state import Copy, CopyState
from mesh.tally import History
from sidecar.ports.probes import revisions, triton_metrics


def local(model, *steps):
    names = {model: f"{model}__0123abcd"} | {step: f"{model}__0123abcd__{step}" for step in steps}
    copy = Copy(model, "0123abcd", "a", CopyState.READY)
    requests = SimpleNamespace(history=History())
    return SimpleNamespace(copy=copy, names=names, requests=requests, size_bytes=1)


async def test_models_and_steps_get_their_own_names_and_the_rest_is_kept_or_left_out():
    given = """\
# TYPE nv_inference_count counter
nv_inference_count{model="m__0123abcd",version="1"} 3
nv_inference_count{model="m__0123abcd__pre",version="1"} 4
nv_inference_count{model="gone__0123abcd",version="1"} 5
custom{revision="theirs",model="m__0123abcd"} 6
nv_gpu_utilization{gpu_uuid="x"} 0.5
# TYPE process_open_fds gauge
process_open_fds 7
"""
    assert (await triton_metrics.renamed(given, [local("m", "pre")])).splitlines() == [
        "# TYPE nv_inference_count counter",
        'nv_inference_count{model="m",revision="0123abcd",version="1"} 3',
        'nv_inference_count{model="m",revision="0123abcd",step="pre",version="1"} 4',
        'custom{exported_revision="theirs",model="m",revision="0123abcd"} 6',
        'nv_gpu_utilization{gpu_uuid="x"} 0.5',
    ]


async def test_a_thousand_copies_give_a_bounded_number_of_series():
    copies = [local(f"m{number}") for number in range(1000)]
    lines = [f'nv_{n}{{model="m{m}__0123abcd"}} 1' for n in range(20) for m in range(1000)]
    lines += [f'custom{{key="{number}"}} 1' for number in range(5000)]
    tritons = (await triton_metrics.renamed("\n".join(lines), copies)).splitlines()
    own = [sample for family in revisions.families(copies) for sample in family.samples]
    assert (len(tritons), len(own)) == (3000, 3311)
    assert sum('model="m0"' in line for line in tritons) == 20
