"""The status page's owners in Chromium. Screenshots land in the test's folder."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from mesh.owners import Owner
from mesh.state import Memory
from tests.support import browser
from tests.support.page_site import GIB


def give(site, owner, name, state="ready", size=None, **fields):
    site.model(name, state, size=size, owner=owner, **fields)
    status = site.view.fleet.statuses[name]
    orders = tuple(replace(order, footprint=size or Memory(GIB)) for order in status.assignments)
    site.put(replace(status, assignments=orders))


def teams(site):
    site.node("a", gpus=(80 * GIB,))
    site.put(
        Owner("ads", memory_bytes=8 * GIB, gpu_memory_bytes=40 * GIB, share=2),
        Owner("search", memory_bytes=2 * GIB),
        Owner("secret", private=True),
    )
    give(site, "ads", "ranker", size=Memory(6 * GIB, (10 * GIB,)))
    give(site, "ads", "bidder", "blocked", reason="over its quota", is_limited=True)
    give(site, "ads", "wide", "blocked", reason="no node has room")
    give(site, "search", "ads-finder", size=Memory(3 * GIB))
    give(site, "label", "plain")
    site.model("nobodys")
    site.peers["a"].ran("ranker", "r1", 1200)


def test_the_section_is_there_only_while_there_are_owners(visit):
    site, tab = visit(lambda site: site.model("m"))
    expect(tab.locator("#models strong")).to_have_text(["m"])
    for part in (tab.locator("#owner-section"), tab.locator("#owner-link")):
        expect(part).to_be_hidden()
    site.do(site.put, Owner("ads"))
    expect(tab.locator(".owner strong")).to_have_text(["ads"])
    expect(tab.locator("#owner-link")).to_be_visible()


@pytest.mark.parametrize(
    ("viewport", "scheme"),
    [(browser.WIDE, "light"), (browser.PHONE, "dark")],
    ids=["wide", "phone"],
)
def test_each_owners_use_stands_against_its_limits(visit, tmp_path, viewport, scheme):
    _, tab = visit(teams, viewport)
    tab.emulate_media(color_scheme=scheme)
    expect(tab.locator(".owner strong")).to_have_text(["ads", "search", "label"])
    ads, search, label = tab.locator(".owner").all()
    expect(ads.locator(".facts")).to_have_text("3 models · share 2 · 1,200 calls in 5 min")
    expect(ads.locator(".blocked")).to_have_text("1 blocked by a limit")
    expect(ads.locator(".amount")).to_have_text(["6.0 GiB / 8.0 GiB", "10.0 GiB / 40.0 GiB"])
    meter = ads.get_by_role("meter", name="host memory of ads")
    assert meter.locator(".used").bounding_box()["width"] == pytest.approx(
        0.75 * meter.bounding_box()["width"], abs=1
    )
    expect(search.locator(".over")).to_have_text("3.0 GiB / 2.0 GiB (over)")
    expect(label.locator(".bars")).to_have_text("hostno quota1.0 GiB")
    assert tab.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    tab.screenshot(path=tmp_path / "owners.png", full_page=True)


def test_the_keyboard_filters_the_models_by_owner_and_the_address_keeps_that(visit):
    _, tab = visit(teams)
    models, ads = tab.locator("#models strong"), tab.locator(".owner[data-key=ads]")
    ads.get_by_role("button", name="ads").press("Enter")
    expect(models).to_have_text(["bidder", "wide", "ranker"])
    expect(ads.get_by_role("button", name="ads")).to_be_focused()
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    expect(models).to_have_text(["bidder"])
    tab.reload()
    expect(models).to_have_text(["bidder"])
    tab.locator("#states .choice").press("Enter")
    expect(models).to_have_count(6)


def test_a_private_owner_shows_only_to_a_token_that_may_see_it(visit):
    tokens = {"admin_token": "admin", "inference_token": "reader"}
    site, tab = visit(teams, token="admin", **tokens)
    expect(tab.locator(".owner[data-key=secret] .badge")).to_have_text("private")
    site.do(give, site, "secret", "hidden")

    async def as_reader(**query):
        reply = await site.ask("GET", "/page/state", {"Authorization": "Bearer reader"}, **query)
        return await reply.json()

    owners = site.do(as_reader)["owners"]
    assert owners["count"] == 3 and "secret" not in str(owners)
    guessed = site.do(as_reader, owner="secret", owners="secret")
    assert guessed["owners"]["total"] == guessed["models"]["total"] == 0


def test_hundreds_of_owners_are_paged_and_searched(visit):
    _, tab = visit(lambda site: site.put(*(Owner(f"team-{n:03}") for n in range(500))))
    expect(tab.locator("#owner-pages span")).to_contain_text("6 of 500")
    tab.locator("#owner-pages").get_by_text("Next").click()
    expect(tab.locator(".owner strong").first).to_have_text("team-006")
    tab.locator("#owner-search").fill("499")
    expect(tab.locator(".owner strong")).to_have_text(["team-499"])
