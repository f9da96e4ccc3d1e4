"""A `Stage` whose nodes are real node machines, with Python models that take memory as they serve.

Unlike the simulator it has no faults and no chance, so a test can tell one story about memory.
"""

from collections import Counter

from mesh.fleet import Kind, key_of
from mesh.node import effects
from mesh.node.context import NodeSettings, StoreLink
from mesh.node.examiner import Executions
from mesh.node.local_copy import Job
from mesh.node.machine import NodeMachine
from mesh.node.memory_watch import Sample
from mesh.state import Memory, Node, Usage
from tests.unit.mesh.stage import GiB, MiB, Stage, files

_LINK, _OWN_BYTES, _LOAD_S, _STEP_S = StoreLink(True, True, True), GiB // 8, 3, 0.5


class LiveStage(Stage):
    """Its nodes have 1 GiB each."""

    def __init__(self, *node_ids):
        self.machines, self._mebibytes, self._answered, self._jobs = {}, {}, {}, []
        self.starts = Counter()  # Each model's loads and renewals.
        self.gap_s = Counter()  # How long each model had requests and no ready copy.
        super().__init__(*node_ids)

    def join(self, node_id, memory=GiB):
        node = Node(node_id, node_id, Memory(), boot="1", triton_up=False, sets_up_engines=True)
        machine = NodeMachine(NodeSettings(memory, 4, 600, 15, 110, 5, True, ()), self.fleet, node)
        machine.advance(self.now, self.now, _LINK)
        machine.triton_answers(Sample(_OWN_BYTES, {}), 0, self.now)
        machine.triton_is_up({}, Sample(_OWN_BYTES, {}))
        self.machines[node_id] = machine
        self.put(machine.context.node)

    def deploy(self, model, mebibytes, declared=0, **fields):
        """`mebibytes` gives a copy's size from the number of requests that it has answered."""
        self._mebibytes[model] = mebibytes
        self.apply(model, parts=files(backend="python"), memory_bytes=declared * MiB, **fields)
        self.run(_LOAD_S + 4)

    def run(self, seconds, *called):
        """Each of the models `called` has two requests a second."""
        for _ in range(int(seconds / _STEP_S)):
            self.now += _STEP_S
            for model in called:
                ready = (c for c in self._answered if c.copy.model == model and c.is_ready)
                if local := next(ready, None):
                    self._answered[local] += 1
                    local.requests.answered += 1
                else:
                    self.gap_s[model] += _STEP_S
            self._settle()

    def _node_writes(self, this):
        machine, writes = self.machines[this.id], {}
        for model, asked in self.fleet.ledger(this.id).inspections.items():
            if (finding := self._inspect(model, asked)) not in self.fleet.findings(model):
                writes[key_of(finding)] = finding
        machine.context.recheck_all()
        for due in [j for j in self._jobs if j[0] <= self.now and j[2].copy.node == this.id]:
            self._jobs.remove(due)
            self._end(machine.lifecycle, *due[1:])
        while asked := machine.advance(self.now, self.now, _LINK):
            for effect in asked:
                self._carry_out(machine, effect, writes)
        return list(writes.items())

    def _end(self, lifecycle, job, local):
        if job is Job.FETCH:
            lifecycle.staged(local, {"main": local.copy.model})
        elif job in (Job.LOAD, Job.RENEW):
            self._answered[local] = 0
            self.starts[local.copy.model] += 1
            lifecycle.loaded(local, local.revision.parts)
        elif job is Job.UNLOAD:
            self._answered.pop(local, None)
        if job in local.jobs:
            lifecycle.job_ended(job, local)

    def _carry_out(self, machine, effect, writes):
        node = machine.context.node
        match effect:
            case effects.Publish() if not isinstance(effect.record, Usage):
                writes[key_of(effect.record)] = effect.record
            case effects.Retract() if effect.key.kind is Kind.COPY:
                writes[effect.key] = None
            case effects.Describe():
                writes[key_of(node)] = node
            case effects.Start() if effect.job is not Job.KEEP_FILES:
                takes_s = _LOAD_S if effect.job in (Job.LOAD, Job.RENEW) else 0
                self._jobs.append((self.now + takes_s, effect.job, effect.local))
            case effects.Cancel() if effect.job in effect.local.jobs:
                machine.lifecycle.job_ended(effect.job, effect.local)
            case effects.ReadMemory():
                sizes = {
                    local.copy.model: (int(self._mebibytes[local.copy.model](count) * MiB),)
                    for local, count in self._answered.items()
                    if local.copy.node == node.id
                }
                machine.memory.sampled(Sample(_OWN_BYTES, sizes))
            case effects.AskStatistics():
                machine.stalls.examined(Executions(0, 0.1, 0), False, self.now)
