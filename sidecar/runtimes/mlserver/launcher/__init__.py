"""Runs inside MLServer, never in the sidecar, which copies it into the model folder.

MLServer runs every model of a worker on that worker's one event loop, and imports their code into
one set of modules. A slow load or a hung request would stop all models, and two revisions with a
`models.py` each would overwrite each other's globals. So MLServer is told to load `Model`, which
runs the real one in a thread and with modules of its own. `Agent` answers the sidecar's questions.

This code must run on Python 3.9. MLServer may outlive a sidecar's upgrade, so keys may be added to
what the two exchange, and none may change. MLServer reloads this file for every load.
"""

from .agent import Agent
from .model import Model

__all__ = ["Agent", "Model"]
