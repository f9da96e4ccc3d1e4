"""What MLServer loads in place of each model."""

import os
from typing import Any

from mlserver import MLModel

from .copies import ROOT, Copy


class Model(MLModel):  # type: ignore[misc]
    """Its load and unload return at once, because MLServer lets only one of those run at a time.
    The sidecar asks the agent when they have ended."""

    _copy: Copy

    async def load(self) -> bool:
        order = self.settings.parameters.extra
        # A worker that replaces a dead one is given every model, and requests only after that.
        # It leaves out one whose load never ended, as that may have killed the other.
        is_replacement = os.getpid() not in order["workers"]
        may_load = not is_replacement or (ROOT / order["loaded_mark"]).exists()
        self._copy = Copy(self.name, order, may_load)
        if is_replacement:
            await self._copy.settled
        return True

    async def unload(self) -> bool:
        if hasattr(self, "_copy"):  # The main process also unloads a model that it never loaded.
            self._copy.unload()
        return True

    async def predict(self, payload: Any) -> Any:
        return await self._copy.predict(payload)

    async def metadata(self) -> Any:
        return await self._copy.metadata()
