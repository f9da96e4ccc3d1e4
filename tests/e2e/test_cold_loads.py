"""Owners share a node's load slots."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.teams import team_flags, token_of
from triton_mesh.commands.local.process import wait_until


def test_one_owners_cold_model_loads_before_the_many_that_another_has_called(take, tmp_path):
    mesh = take(1, "--memory=8Gi", "--max-loads=1", *team_flags(tmp_path, "floods", "waits"))
    flood = [mesh.controlled(f"cold-flood-{number}") for number in range(4)]
    lone = mesh.controlled("cold-lone")
    mesh.deploy(*(model.spec(copies=0) for model in (*flood, lone)))

    def call(model, owner):
        headers = {"authorization": f"Bearer {token_of(owner)}"}
        answer = threads.submit(mesh.ask, model.name, headers=headers)
        mesh.await_status(model.name, lambda report: "loading on" in report.reason)
        return answer

    def begun():
        return [model for model in flood if model.journal("loads")]

    with ThreadPoolExecutor(len(flood) + 1) as threads:
        for model in flood:
            model.switch_on("hold-loads")
        try:
            answers = [call(model, "floods") for model in flood]
            [first] = wait_until(begun)
            answer = call(lone, "waits")
            first.switch_off("hold-loads")
            wait_until(lambda: lone.journal("loads") or len(begun()) > 1)
            assert lone.journal("loads") and answer.result()
        finally:
            for model in flood:
                (model.switches / "hold-loads").unlink(missing_ok=True)
        assert all(each.result() for each in answers)
