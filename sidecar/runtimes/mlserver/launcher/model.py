"""What MLServer loads in place of each model."""

import os
from typing import Any, Optional

from mlserver import MLModel
from mlserver.errors import ModelNotReady

from .copies import Copy, left_out


class Model(MLModel):  # type: ignore[misc]
    """Its load and unload return at once, because MLServer lets only one of those run at a time.
    The sidecar asks the agent when they have ended."""

    _copy: Optional[Copy] = None

    async def load(self) -> bool:
        order = self.settings.parameters.extra
        if os.getpid() in order["workers"]:
            self._copy = Copy(self.name, order)
        else:
            # MLServer gives all models at once to a worker that replaces a dead one. They could
            # kill this one too, so the mesh unloads them and then loads them by its own rules.
            left_out.add(self.name)
        return True

    async def unload(self) -> bool:
        left_out.discard(self.name)
        if self._copy:
            self._copy.unload()
        return True

    async def predict(self, payload: Any) -> Any:
        return await self._ready().predict(payload)

    async def metadata(self) -> Any:
        return await self._ready().metadata()

    def _ready(self) -> Copy:
        if self._copy is None or self._copy.state != "READY":
            raise ModelNotReady(self.name)
        return self._copy
