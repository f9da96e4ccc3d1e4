"""The status page, in a real browser on a real cluster.

With `-o tmp_path_retention_policy=all`, the README's screenshot stays in the test's folder.
"""

import signal

import pytest
from playwright.sync_api import expect
from tritonclient.utils import InferenceServerException

from mesh.spec import RetryPolicy
from sidecar.base import local_token
from tests.support import browser
from tests.support.harness import MIB
from triton_mesh.commands.local import traffic

SIZES_MIB = {"sentiment": 900, "ranker": 800, "embedder": 700, "ocr": 600}
CALLS = {"embedder": 64, "ocr": 12, "ranker": 87, "sentiment": 41}
UNSERVED = 3


def test_the_page_follows_a_drain_and_an_exit_a_retry_and_a_node_that_freezes(launch, tmp_path):
    mesh = launch(3, "--memory=3Gi", "--lease-ttl=120s")
    models = {name: mesh.controlled(name) for name in SIZES_MIB}
    fraud = mesh.controlled("fraud")
    fraud.switch_on("broken")
    mesh.apply(fraud.spec(memory_bytes=400 * MIB, retry=RetryPolicy(attempts=1)))
    mesh.await_state("fraud", "failed")
    mesh.deploy(*(model.spec(memory_bytes=SIZES_MIB[name] * MIB) for name, model in models.items()))

    held = {node: [] for node in mesh.nodes}
    for name in models:
        held[mesh.holders(name)[0]].append(name)
    leaving = max(held, key=lambda node: len(held[node]))
    slow, *quick = held[leaving]
    viewer, other = mesh.others(leaving)
    with traffic.client(leaving.address) as client:
        for name, calls in CALLS.items():
            for _ in range(calls):
                traffic.ask(client, name)
        for _ in range(UNSERVED):
            with pytest.raises(InferenceServerException, match="the weights are corrupt"):
                traffic.ask(client, "fraud")

    def shows_each_call_once(tab, **more):
        for name, calls in {"fraud": UNSERVED, **CALLS}.items():
            shown = tab.locator(f"[data-model={name}] .calls b")
            expect(shown).to_have_text(str(calls + more.get(name, 0)))

    with browser.launched() as chromium, browser.tab_on(chromium, viewer.http_port) as tab:
        work = tab.locator("#work")
        expect(tab.locator("#summary")).to_have_text("3 nodes · 5 models")
        expect(tab.locator("#warning")).to_have_text("fraud has no copy that answers.")
        expect(work).to_have_text("No drains or rollouts.")
        shows_each_call_once(tab)

        models[slow].switch_on("hold-loads")
        leaving.sidecar.signal(signal.SIGTERM)
        heir = models[slow].await_event("loads", 2)
        expect(work).to_contain_text(f"{len(quick)} of {len(quick) + 1} copies handed off")
        expect(work).to_contain_text(f"{slow} loading on {heir}")
        expect(work).to_contain_text(f"Drain of {leaving.name}")
        expect(tab.locator("#events")).to_contain_text(f"{quick[0]} release")
        expect(tab.locator(".segment.leaving")).to_have_text(f"{slow} (to be replaced)")
        expect(tab.locator(".segment.loading")).to_have_text(f"{slow} (loading)")
        tab.screenshot(path=tmp_path / "drain.png")
        models[slow].switch_off("hold-loads")

        expect(tab.locator("[data-model=fraud]")).to_contain_text("the weights are corrupt")
        fraud.switch_off("broken")
        tab.locator("[data-model=fraud] .retry").click()
        expect(tab.locator("#token-label")).to_contain_text("triton-mesh/admin-token")
        browser.give_token(tab, local_token.path().read_text().strip())
        expect(tab.locator("#outcome")).to_contain_text("fraud has a fresh budget")
        mesh.await_state("fraud", "ready")
        for name in (slow, *["fraud"] * UNSERVED):
            assert mesh.ask(name, viewer)
        assert len(fraud.journal("loads")) == 2

        assert leaving.sidecar.wait() == 0
        more = {slow: 1, "fraud": UNSERVED}
        described = mesh.admin("describe", slow)
        assert [each.requests for each in described.status.revisions] == [CALLS[slow] + 1]
        assert described.unanswered == ()
        assert "3 calls failed before any copy answered" in mesh.cli("describe", "fraud").stdout
        expect(tab.locator("#summary")).to_have_text("2 nodes · 5 models")
        shows_each_call_once(tab, **more)
        expect(tab.locator("#pulse")).to_have_text("live")

        with browser.tab_on(chromium, other.http_port) as on_frozen:
            shows_each_call_once(on_frozen, **more)
            other.sidecar.signal(signal.SIGSTOP)
            expect(on_frozen.locator("#pulse")).to_have_text("stale")
        expect(tab.locator("#warning")).to_have_text(f"No answer from {other.name}.")
        expect(tab.locator(f"#nodes [data-key={other.name}]")).to_contain_text("missing")
        expect(tab.locator(f"[data-model={held[other][0]}]")).to_contain_text("last heard")
        shows_each_call_once(tab, **more)
