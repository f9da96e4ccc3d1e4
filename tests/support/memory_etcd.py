"""A stand-in for etcd that keeps its keys in memory, and fails when it is told to."""

import asyncio
from functools import partial

from sidecar.protocols.etcd.client import EtcdError
from sidecar.protocols.pb.etcd_pb2 import KeyValue


class MemoryEtcd:
    """It has reads and transactions. Each call is a step, at which other work can cut in."""

    def __init__(self):
        self.history, self.late, self.fault = [{}, {}], [], ""

    async def get(self, key, revision=0):
        await self._step()
        return self.history[revision or -1].get(key)

    async def pages(self, prefix, end=b"", revision=0, keys_only=False):
        await self._step()
        revision = revision or len(self.history) - 1
        yield (
            revision,
            [v for k, v in sorted(self.history[revision].items()) if k.startswith(prefix)],
        )

    async def commit(self, writes, unchanged=()):
        await asyncio.sleep(0)
        if not self.fault:
            return self.apply(writes, unchanged)
        if self.fault == "reply lost":
            self.apply(writes, unchanged)
        elif self.fault == "late":
            self.late.append(partial(self.apply, writes, unchanged))
        raise EtcdError(self.fault)

    def apply(self, writes, unchanged=()):
        keys, revision = dict(self.history[-1]), len(self.history)
        if any(keys.get(key, KeyValue()).mod_revision != at for key, at in unchanged):
            return None
        keys |= {
            k: v and KeyValue(key=k, value=v, mod_revision=revision) for k, v in writes.items()
        }
        self.history.append({key: entry for key, entry in keys.items() if entry})
        return revision

    async def _step(self):
        await asyncio.sleep(0)
        if self.fault == "refused":
            raise EtcdError(self.fault)
