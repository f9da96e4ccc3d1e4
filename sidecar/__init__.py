"""Everything that touches the world, and no policy. `sidecar.app` wires it together."""

import mesh  # noqa: F401  Importing it makes the old module paths of both packages work.
