"""The copies that one node really has, and how each moves through its life."""

from dataclasses import replace

from mesh import node
from mesh.state import CopyState, Fault, Problem

COMING = (CopyState.STAGING, CopyState.LOADING)


class Triton:
    def __init__(self, world, host):
        self.world, self.host = world, host
        self.up = True
        self.held = {}
        self._revisions = {}
        self._due_at = {}  # When a copy's present stage ends.
        self._busy_until = {}

    def ready(self, slot):
        copy = self.held.get(slot)
        return copy is not None and copy.state is CopyState.READY

    def serve(self, slot, until):
        self._busy_until[slot] = max(until, self._busy_until.get(slot, 0))

    def carry_out(self, action):
        copy, now = action.copy, self.world.now
        slot = (copy.model, copy.revision)
        match action:
            case node.Load():
                self.world.watch.load_starts(self.host, copy)
                self._revisions[slot] = action.revision
                self._due_at[slot] = now + self.world.rng.uniform(0, 0.6)
                self._set(copy)
            case node.Unload():
                # Triton cannot cancel a load, and requests in flight hold their tokens.
                idle_at = max(now, self._due_at.get(slot, 0), self._busy_until.get(slot, 0))
                self._due_at[slot] = idle_at + self.world.rng.choice([0, 0, 0.5, 2])
                self._set(copy)
            case node.Amend():
                self._set(copy)
            case node.Forget():
                self._forget(slot)

    def tick(self):
        now = self.world.now
        for slot in [slot for slot, at in self._due_at.items() if at <= now]:
            del self._due_at[slot]
            copy = self.held[slot]
            if copy.state is CopyState.STAGING:
                self._staged(slot, copy)
            elif copy.state is CopyState.LOADING:
                self._loaded(slot, copy)
            elif copy.problem:
                self._set(node.moved(copy, CopyState.FAILED))
            else:
                self._forget(slot)

    @property
    def at_work(self):
        return bool(self._due_at)

    def withdraw(self, slot, problem):
        self._fail(slot, problem)

    def die(self):
        self.up = False
        for slot, copy in list(self.held.items()):
            if copy.state is CopyState.READY:
                self._fail(slot, Problem(Fault.LOST, "Triton died"))
            elif copy.state in COMING:
                self._fail(slot, Problem(Fault.CRASHED, "Triton died during the load"))

    def outlive_sidecar(self):
        """What a new sidecar finds: the loaded copies, and nothing of why they are there."""
        self.held = {s: replace(c, ticket=0) for s, c in self.held.items() if self.ready(s)}
        self._due_at.clear()

    def _staged(self, slot, copy):
        world, revision = self.world, self._revisions[slot]
        path = revision.recipe.source
        if problem := world.sources.problem(path, self.host.id):
            self._fail(slot, problem)
        elif (files := world.sources.files[path]).digest != revision.digest:
            self._fail(slot, Problem(Fault.CHANGED, f"{path} has changed"))
        else:
            self._revisions[slot] = files
            slow = world.chance("slow load", 0.05)
            self._due_at[slot] = world.now + (15 if slow else files.load_s)
            self._set(node.moved(copy, CopyState.LOADING))

    def _loaded(self, slot, copy):
        files = self._revisions[slot]
        if files.broken or self.world.chance("failed load", 0.05):
            self._fail(slot, Problem(Fault.ERROR, "the model did not start"))
        else:
            self._set(replace(node.moved(copy, CopyState.READY), corrected=files.as_loaded()))

    def _fail(self, slot, problem):
        self._due_at[slot] = self.world.now + self.world.rng.choice([0, 0.5])
        self._set(replace(node.moved(self.held[slot], CopyState.UNLOADING), problem=problem))

    def _set(self, copy):
        before = self.held.get((copy.model, copy.revision))
        self.held[copy.model, copy.revision] = copy
        if before is None or before.state is not copy.state:
            cause = f" ({copy.problem.cause})" if copy.problem else ""
            self.host.say(f"{copy.model} {copy.revision} #{copy.ticket} is {copy.state}{cause}")
        self.host.publish(copy)

    def _forget(self, slot):
        self.host.retract(self.held.pop(slot))
