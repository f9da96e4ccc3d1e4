"""The status page, in a real browser on a real cluster. Screenshots land in the test's folder."""

from mesh.spec import RetryPolicy
from sidecar.local.process import wait_until
from tests.support.browser import Browser
from tests.support.harness import MIB, needing

SIZES_MIB = {"sentiment": 900, "ranker": 800, "embedder": 700, "ocr": 600, "asr": 550, "ner": 500}


def test_the_page_shows_a_drain_as_it_happens_and_retry_revives_a_model(launch, tmp_path):
    with needing(Browser, tmp_path / "browser") as browser:
        mesh = launch(3, "--memory=3Gi")
        controlled_models = {name: mesh.controlled(name) for name in SIZES_MIB}
        fraud = mesh.controlled("fraud")
        fraud.switch_on("broken")
        mesh.apply(fraud.spec(memory_bytes=400 * MIB, retry=RetryPolicy(attempts=1)))
        mesh.await_state("fraud", "failed")
        mesh.deploy(
            *(p.spec(memory_bytes=SIZES_MIB[name] * MIB) for name, p in controlled_models.items())
        )

        held = {node: [] for node in mesh.nodes}
        for name in controlled_models:
            held[mesh.holders(name)[0]].append(name)
        leaving = max(held, key=lambda node: len(held[node]))
        slow, *quick = held[leaving]
        browser.open(mesh.others(leaving)[0].http_port, height=660)
        browser.await_text("#summary", "3 nodes · 7 models · 1 in trouble")
        assert browser.text("#calm") == "No drains or rollouts."

        controlled_models[slow].switch_on("hold-loads")
        with leaving.admin() as admin:
            list(admin.drain())
        heir = controlled_models[slow].await_event("loads", 2)
        browser.await_text("#drains", f"{len(quick)} of {len(quick) + 1} copies handed off")
        browser.await_text("#drains", f"{slow} loading on {heir}")
        browser.await_text("#decisions", f"{quick[0]} release")
        assert f"Drain of {leaving.name}" in browser.text("#drains")
        assert browser.text(".segment.leaving") == browser.text(".segment.loading") == slow
        browser.screenshot(tmp_path / "drain.png")

        controlled_models[slow].switch_off("hold-loads")
        browser.await_text("#drains", "Safe to stop.")
        assert "draining" not in browser.text("#summary")

        browser.type("#model-search", "fraud")
        wait_until(lambda: browser.text("#models strong") == "fraud")
        assert "the weights are corrupt" in browser.text("#models")
        fraud.switch_off("broken")
        browser.click("[data-model=fraud] .retry")
        browser.await_text("#outcome", "fraud has a fresh budget")
        browser.await_text("[data-model=fraud] .badge", "ready")
        browser.screenshot(tmp_path / "revived.png")
        assert mesh.ask("fraud")
        assert len(fraud.journal("loads")) == 2
        assert browser.complaints == []
