"""The model folder keeps the files of unloaded copies, within a budget."""

from mesh.spec import Recipe
from mesh.state import Revision
from sidecar.local import echo
from sidecar.storage import Storage
from sidecar.triton.repository import Repository


async def test_the_copies_used_last_are_kept_within_the_budget_and_across_a_restart(tmp_path):
    repository = Repository(tmp_path / "models")
    repository.open()
    storage, source = Storage(repository.scratch), echo.write(tmp_path / "source")
    (source / "1" / "weights").write_bytes(bytes(100_000))
    for model in ("loaded", "oldest", "older", "recent", "deleted"):
        found = await storage.inspect(model, Recipe(str(source)))
        revision = Revision("0badcafe", Recipe(str(source)), found.digest, found.parts)
        await repository.stage(model, revision, storage)

    await repository.tidy(
        held=lambda slot: slot[0] == "loaded",
        wanted=lambda slot: slot[0] != "deleted",
        budget_bytes=250_000,
    )
    kept = {"loaded", "older", "recent"}
    assert {path.name for path in repository.root.glob("*__*")} == {f"{m}__0badcafe" for m in kept}
    restarted = Repository(repository.root)
    restarted.open()
    assert {model for model, _ in restarted.staged} == kept
