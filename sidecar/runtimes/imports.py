"""Says how a model whose import has failed can get its packages."""

from mesh import packages
from mesh.state import Part
from sidecar.runtimes.repository import Repository
from sidecar.runtimes.sharing import Hold
from sidecar.storage.packages import requirements


def way_out(hold: Hold, parts: list[Part], repository: Repository) -> str:
    """Returns a sentence, or "" if none of these parts has a `requirements.txt` that counts."""
    manifest = repository.cache.manifest((hold.model, hold.revision.id))
    files = manifest.files if manifest else {}
    listing = [
        part
        for part in filter(requirements.takes_packages, parts)
        if any(f"{part.name}/{name}" in files for name in requirements.places(part))
    ]
    reload = f"run: triton-mesh reload {hold.model}"
    if any(map(packages.has_own, parts)):
        return (
            f"Add the package to its requirements.txt, or correct its version there, and {reload}"
        )
    if listing:
        return (
            "Nothing was installed for its requirements.txt. Check that the file lists the "
            f"package and that the nodes run with --package-index URL, and {reload}"
        )
    return ""
