"""The status page in Chromium, over made-up records. Screenshots land in the test's folder."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from playwright.sync_api import expect

from mesh.owners import Owner
from mesh.state import Copy, CopyState, Event, Intent, Memory, Phase
from tests.support import browser
from tests.support.page_site import GIB, NEW, OLD

CAUSE = "RuntimeError: " + "the weights are corrupt, " * 120 + "at the very end"
AS_ADMIN = {"admin_token": "admin", "inference_token": "reader", "token": "admin"}


def test_a_rollout_says_which_revision_serves_which_copy_is_the_canary_and_how_each_does(visit):
    _, tab = visit(lambda site: site.canary("m"))
    expect(tab.locator("#work .revision")).to_have_text(
        [
            re.compile(rf"{OLD.id} serving100 calls · 0% errors · p95 3\.\d+ ms"),
            re.compile(rf"{NEW.id} canary100 calls · 30% errors · p95 5\d\.\d ms"),
        ]
    )
    row = tab.locator("[data-model=m]")
    expect(row.locator(".revision")).to_have_text([f"{OLD.id} serving", f"{NEW.id} canary"])
    expect(row.locator(".copy")).to_have_text(["b ready, canary", "a ready"])
    expect(row.locator(".errors")).to_have_text("30 errors15%")


def test_a_held_canary_says_how_to_finish_and_a_broken_one_that_the_old_revision_serves(visit):
    def arrange(site):
        site.canary("held")
        site.canary("broken", "failed", "the weights are corrupt", loaded=False)

    _, tab = visit(arrange)
    broken, held = (tab.locator(f"#work [data-key={name}]") for name in ("broken", "held"))
    expect(held).to_contain_text("waits for you. To finish, run: triton-mesh promote")
    expect(held).not_to_contain_text("copies ready")
    expect(broken).to_contain_text(f"The old revision, {OLD.id}, still serves.")
    expect(tab.locator("#models .badge")).to_have_text(["stalled", "held"])


def test_a_double_click_retries_one_model_though_the_rows_move(visit):
    site, tab = visit(lambda site: [site.model(name, "failed") for name in "mn"], **AS_ADMIN)
    tab.locator("[data-model=m] .retry").hover()
    tab.mouse.down()
    tab.mouse.up()
    expect(tab.locator("#models strong")).to_have_text(["n", "m"])
    tab.mouse.down(click_count=2)
    tab.mouse.up(click_count=2)
    tab.locator("#model-search").fill("m")  # Its answer comes after that of any second retry.
    expect(tab.locator("#models strong")).to_have_text(["m"])
    assert site.retried == ["m"]


def test_the_focus_stays_through_a_filter_next_and_retry(visit):
    def arrange(site):
        for number in range(60):
            site.model(f"m{number:02}")
        site.model("zed", "failed")

    site, tab = visit(arrange, **AS_ADMIN)
    ready, next_page = tab.locator(".filter.ready"), tab.locator("#model-pages button").last
    ready.press("Enter")
    expect(ready).to_have_attribute("aria-pressed", "true")
    site.do(site.model, "m60")
    expect(ready).to_have_text("61 ready")
    expect(ready).to_be_focused()
    next_page.press("Enter")
    expect(tab.locator("#model-pages")).to_contain_text("61 of 61")
    expect(next_page).to_be_focused()
    tab.locator(".filter.failed").press("Enter")
    tab.locator(".filter.failed[aria-pressed=true]").press("Enter")
    expect(tab.locator("#models tr")).to_have_count(50)
    tab.locator(".retry").press("Enter")
    expect(tab.locator("[data-model=zed] .badge")).to_have_text(["loading"])
    expect(tab.locator("[data-model=zed]")).to_be_focused()


def test_search_puts_the_exact_name_first_finds_nodes_and_revisions_and_survives_a_reload(visit):
    def arrange(site):
        for number in range(56):
            site.model(f"a-bert-{number}", "failed" if number < 32 else "ready")
        site.model("bert")
        site.node("node-9")
        site.model("placed", on={"node-9": Intent.KEEP})
        site.canary("rolling")

    _, tab = visit(arrange)
    for words, first in (("bert", "bert"), ("node-9", "placed"), (NEW.id, "rolling")):
        tab.locator("#model-search").fill(words)
        expect(tab.locator("#models strong").first).to_have_text(first)
    tab.reload()
    expect(tab.locator("#model-search")).to_have_value(NEW.id)
    expect(tab.locator("#models strong")).to_have_text(["rolling"])


def test_a_drain_does_not_count_the_copies_that_its_node_was_loading(visit):
    def arrange(site):
        site.node("a", phase=Phase.HANDING_OFF)
        site.model("moving", on={"a": Intent.KEEP})
        site.model("coming", on={"a": Intent.UNLOAD})
        site.put(Copy("coming", "r1", "a", CopyState.UNLOADING, still_loading=True))

    _, tab = visit(arrange)
    expect(tab.locator("#work")).to_contain_text("0 of 1 copy handed off")


def test_states_are_in_words_a_long_error_is_whole_on_request_and_times_have_a_date(visit):
    def arrange(site):
        events = (Event(1.8e9, "m", "fail", CAUSE),)
        site.model("m", "failed", on={"a": None}, reason=CAUSE, events=events)

    _, tab = visit(arrange)
    expect(tab.locator(".copy")).to_have_text("a loading")
    expect(tab.locator("#events time")).to_have_text("2027-01-15 08:00:00 UTC")
    for place in (tab.locator("#models"), tab.locator("#events")):
        expect(place).to_contain_text("… Show all")
        place.get_by_role("button", name="Show all").click()
        expect(place).to_contain_text(CAUSE)


def test_it_asks_for_tokens_keeps_none_and_shows_markup_as_text(visit):
    markup = "<img src=x><b>bold</b>"
    site, tab = visit(
        lambda site: site.model(
            "m", "failed", reason=markup, events=(Event(1, "m", "fail", markup),)
        ),
        admin_token="admin",
        inference_token="reader",
    )

    def answer(question, token):
        expect(tab.locator("#token-label")).to_contain_text(question)
        browser.give_token(tab, token)

    answer("inference or admin token", "reader")
    expect(tab.locator("#models")).to_contain_text(markup)
    expect(tab.locator("#events")).to_contain_text(markup)
    tab.locator(".retry").click()
    answer("Retry needs the admin token", "wrong")
    answer("That token was refused", "admin")
    expect(tab.locator("#outcome")).to_contain_text("m will be tried again")
    kept = "() => localStorage.length + sessionStorage.length + document.cookie + location.search"
    assert tab.evaluate(kept) == "0"
    assert site.retried == ["m"]


def test_signing_in_shows_a_private_model_and_a_wrong_token_is_refused(visit):
    def arrange(site):
        site.model("open")
        site.model("secret", size=Memory(50 * GIB))
        site.put(Owner("ads", private=True), replace(site.view.fleet.specs["secret"], owner="ads"))

    _, tab = visit(arrange, admin_token="admin")
    expect(tab.locator("#models strong")).to_have_text(["open"])
    expect(tab.locator(".segment.private")).to_have_text("private models")
    assert "secret" not in tab.content()
    tab.locator("#sign-in").click()
    browser.give_token(tab, "wrong")
    expect(tab.locator("#token-label")).to_contain_text("That token was refused")
    browser.give_token(tab, "admin")
    expect(tab.locator("#models strong")).to_have_text(["open", "secret"])
    expect(tab.locator("#sign-in")).to_have_text("Signed in as admin")


def test_a_download_shows_its_bytes_until_the_copy_has_its_files(visit, tmp_path):
    slow = Copy("llama", "r1", "a", CopyState.STAGING)
    busy = "hf://org/llama/model.safetensors was answered with 429 Too Many Requests."

    def arrange(site):
        site.node("b")
        site.model("llama", "loading", reason="loading on a, b")
        site.put(slow, replace(slow, node="b"))
        download = partial(SimpleNamespace, model="llama", revision="r1", total_bytes=93 * GIB)
        site.peers["a"].under_way = [download(done_bytes=84 * GIB, peer="", trouble=busy)]
        site.peers["b"].under_way = [download(done_bytes=9 * GIB, peer="c", trouble="")]

    site, tab = visit(arrange)
    from_peer = "b has 9.0 GiB of 93.0 GiB from c"
    expect(tab.locator(".download")).to_have_text(
        [f"a has 84.0 GiB of 93.0 GiB from the sourceTrying again: {busy}", from_peer]
    )
    tab.screenshot(path=tmp_path / "download.png")
    site.do(site.put, replace(slow, has_files=True))
    expect(tab.locator(".download")).to_have_text([from_peer])
