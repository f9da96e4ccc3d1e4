"""Whose growth is whose, and what counts as a leak."""

from mesh.footprint import Sizing
from mesh.memory import measure
from mesh.memory.account import Account, Reading, Share
from mesh.memory.devices import Gauge, Pairing
from mesh.node.capacity import burden
from mesh.spec import Recipe, Spec
from mesh.state import NO_MEMORY, Device, Engine, Group, Memory
from tests.unit.mesh.stage import GiB, MiB, files

MARGIN = 4  # GiB of a GPU of 80 that may be in use before it counts.


class Host:
    """Sizes are in GiB. Its gauges are named against the order of the GPUs."""

    def __init__(self, gpu_count, used=0, total=80, capacity=72, fails=False):
        self.whole = Memory(10 * GiB, (capacity * GiB,) * gpu_count)
        self.used, self.triton, self.total = [used] * gpu_count, 1, total
        self.account, self.copies, self.now = Account(Pairing()), {}, 0.0
        self.read(fails=fails)

    def read(self, after_s=5, fails=False):
        self.now += after_s
        gauges = {f"GPU-{9 - i}": Gauge(self.total * GiB, n * GiB) for i, n in enumerate(self.used)}
        shares = [Share.of((name, ""), sizing) for name, sizing in self.copies.items()]
        reading = Reading({} if fails else dict(sorted(gauges.items())), self.triton * GiB)
        self.account.note(reading, shares, self.whole, self.now)
        return [size / GiB for size in self.account.unaccounted.gpu_bytes]

    def begin(self, name, gpu=None, declared=0, parts=None):
        spec = Spec(name, Recipe(name), gpu_memory_bytes=declared * GiB)
        choice = (None, ()) if gpu is None else (1, (gpu,))
        self.account.load_begins((name, ""))
        self.copies[name] = Sizing(spec, parts or files(), self.whole.gpu_bytes, *choice)

    def end(self, name):
        self.read()
        parts, extra = self.account.load_ends((name, ""), self.copies[name])
        self.copies[name] = self.copies[name]._replace(parts=parts, extra=extra)
        self.read(0)
        return self.copies[name]

    def load(self, name, gpu, takes, declared=0):
        self.begin(name, gpu, declared)
        self.used[gpu] += takes
        return self.end(name)

    def unload(self, name, gpu, frees):
        del self.copies[name]
        self.used[gpu] -= frees
        return self.read()

    def needs_restart(self):
        account = self.account
        return burden(self.whole, [], 4, account.unaccounted, account.leaked).needs_restart


def test_a_load_by_itself_sizes_each_instance_from_tritons_growth_and_the_gpus():
    host = Host(1)
    host.begin("m", 0, parts=files(Group(Device.GPU, 2), backend="onnxruntime"))
    host.used[0], host.triton = 20, 4
    (part,) = host.end("m").parts
    assert (part.measured_bytes, part.measured_gpu_bytes) == (1536 * MiB, 10 * GiB)
    assert host.account.unaccounted == Memory(0, (0,))


def test_a_model_that_fills_its_gpu_fits_it_and_leaves_nothing_unaccounted():
    host = Host(1)
    assert host.load("m", 0, takes=79).memory().gpu_bytes == (72 * GiB,)
    assert host.read() == [0]


def test_growth_under_loads_that_overlap_is_reserved_but_not_remembered_and_is_no_leak():
    host = Host(4)
    host.begin("large", 0)
    host.begin("small", 1)
    host.used[:2] = 40, 2
    for _ in range(3):
        host.read()
    assert (host.read()[0] > 30, host.needs_restart()) == (True, "")

    host.end("small")
    large = host.end("large")
    assert large.parts[0].measured_gpu_bytes == 0
    assert large.memory().gpu_bytes[0] >= (40 - MARGIN) * GiB
    assert (host.read(), host.read(), host.needs_restart()) == ([0] * 4, [0] * 4, "")


def test_a_load_that_begins_after_anothers_growth_gets_its_own():
    host = Host(1)
    for name in ("first", "second"):
        host.begin(name, 0)
        host.used[0] += 30
        host.read()
        if name == "second":
            host.end("first"), host.end("second")
    assert sum(each.memory().gpu_bytes[0] for each in host.copies.values()) >= (60 - MARGIN) * GiB
    assert (host.read(), host.read(), host.needs_restart()) == ([0], [0], "")


def test_a_load_is_measured_on_its_own_gpu_once_that_is_paired_and_despite_a_failed_reading():
    host = Host(2)
    host.load("neighbour", 1, takes=4, declared=40)
    host.load("first", 0, takes=4)
    host.read(fails=True)
    host.begin("m", 0)
    host.used = [host.used[0] + 8, host.used[1] + 15]
    assert host.end("m").parts[0].measured_gpu_bytes == 8 * GiB


def test_growth_beside_a_copy_of_undeclared_size_is_a_leak_only_if_it_outlasts_that_copy():
    host = Host(1)
    host.load("arena", 0, takes=4)
    host.used[0] += 28
    assert (host.read(), host.read(), host.needs_restart()) == ([24], [24], "")
    host.unload("arena", 0, frees=4)
    host.read()
    assert host.needs_restart()


def test_what_an_unload_leaves_is_a_leak_whoever_stays():
    host = Host(1)
    host.load("stays", 0, takes=4)
    host.load("leaky", 0, takes=28)
    host.unload("leaky", 0, frees=0)
    host.read()
    assert host.needs_restart()


def test_a_spike_is_forgotten_when_it_has_passed():
    host = Host(1)
    host.copies["adopted"] = Sizing(
        Spec("m", Recipe("m"), gpu_memory_bytes=40 * GiB), files(), host.whole.gpu_bytes
    )
    host.used[0] = 68
    assert host.read() == [24]
    host.used[0] = 40
    assert (host.read(), host.needs_restart()) == ([0], "")


def test_a_load_that_is_larger_than_its_node_never_sizes_its_revision_past_the_node():
    sizing = Sizing(Spec("m", Recipe("m")), files(Group(count=2), backend="python"), ())
    (part,) = measure.with_processes(sizing, {"main": [GiB, 9 * GiB]}, 4 * GiB, settled=False)
    assert part.measured_bytes == 2 * GiB
    sizes = {"main": [2001 * MiB] * 2}  # Rounding alone would make this too large.
    (part,) = measure.with_processes(sizing, sizes, 4004 * MiB, settled=False)
    assert part.measured_bytes == 2002 * MiB


def test_a_python_model_that_takes_a_gpu_unasked_reserves_it():
    host = Host(1)
    host.begin("m", parts=files(Group(Device.CPU), backend="python"))
    host.used[0] = 36
    assert host.end("m").extra == Memory(0, ((36 - MARGIN) * GiB,))
    assert host.read() == [0]


def test_a_leak_is_held_against_every_gpu_until_it_is_known_whose_it_is():
    host = Host(3)
    host.used[1] = 12
    assert host.read() == [12 - MARGIN] * 3
    host.load("m", 1, takes=8)
    assert host.read() == [0, 12 - MARGIN, 0]


def test_a_copy_that_uses_less_than_it_reserves_hides_no_leak():
    host = Host(1)
    host.load("leaky", 0, takes=16)
    assert host.unload("leaky", 0, frees=0) == [16 - MARGIN]
    host.load("modest", 0, takes=8, declared=40)
    assert host.read() == [16 - MARGIN]
    host.used[0] = 8
    assert host.read() == [0]


def test_a_leak_asks_for_a_new_triton_once_it_has_lasted_and_is_over_a_quarter():
    host = Host(1)
    host.used[0] = 18 + MARGIN
    host.read(), host.read()
    assert host.needs_restart() == ""
    host.used[0] += 2
    host.read(1)
    assert host.needs_restart() == ""
    host.read()
    assert host.needs_restart().startswith("over 25% of a GPU's memory is in use")


def test_tritons_own_process_can_leak_too():
    host = Host(0)
    host.triton += 4
    host.read(), host.read()
    assert host.account.unaccounted == Memory(3 * GiB)
    assert host.needs_restart().startswith("over 25% of the memory")


def test_what_was_in_use_before_any_model_is_withheld_but_no_restart_would_free_it():
    host = Host(1, used=44)
    assert (host.read(), host.read(), host.needs_restart()) == ([40], [40], "")

    host = Host(1, used=44, fails=True)
    host.load("early", 0, takes=8, declared=8)
    assert (host.read(), host.read(), host.needs_restart()) == ([40], [40], "")


def test_the_rest_of_a_shared_gpu_is_for_others():
    host = Host(1, capacity=20)
    host.used[0] = 56
    assert host.read() == [0]
    host.used[0] = 60
    assert host.read() == [4]


def test_a_node_without_readings_withholds_nothing():
    account = Account(Pairing())
    account.note(Reading(), [Share(("m", ""), Memory(GiB))], Memory(GiB, (GiB,)), 0)
    assert (account.unaccounted + account.leaked).fits(NO_MEMORY)


def test_what_an_engine_takes_beyond_its_fixed_share_is_its_own_and_no_leak():
    host, engine = Host(1), Engine((0,), gpu_share=0.25)
    host.begin("m", 0, parts=files(Group(Device.MODEL, 1), backend="vllm", engine=engine))
    host.used[0] = 60

    assert host.end("m").memory().gpu_bytes[0] >= (60 - MARGIN) * GiB
    assert (host.read(), host.read(), host.needs_restart()) == ([0], [0], "")


def test_memory_that_triton_has_kept_is_remembered_while_a_later_copy_uses_it():
    host, parts = Host(0), files(Group(Device.CPU, 1), backend="onnxruntime")
    host.begin("m", parts=parts)
    host.triton = 4
    measured = host.end("m")
    del host.copies["m"]
    host.read()
    assert (host.account.unaccounted.host_bytes, host.account.reused_bytes) == (2 * GiB, 0)

    host.begin("m", parts=measured.parts)
    host.end("m")
    assert (host.account.unaccounted.host_bytes, host.account.reused_bytes) == (0, 2 * GiB)
    host.triton = 1
    host.read()
    assert host.account.reused_bytes == 0
