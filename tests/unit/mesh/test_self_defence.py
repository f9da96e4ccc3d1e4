"""Fair shares of a limit, and the budget for resending."""

from mesh.traffic import resends
from mesh.traffic.resends import Resends
from mesh.traffic.shares import Shares


def fill(shares, model):
    taken = 0
    while shares.claim(model, 1):
        taken += 1
    return taken


def test_each_greedy_model_gets_half_of_what_is_left():
    shares = Shares(64)
    assert [fill(shares, model) for model in "abc"] == [32, 16, 8]
    shares.give_back("a", 32)
    assert fill(shares, "d") == 20


def test_a_request_larger_than_the_limit_is_admitted_only_alone():
    shares = Shares(10)
    assert shares.claim("a", 11)
    shares.give_back("a", 10)
    assert not shares.claim("b", 11)


def test_resending_stops_when_its_budget_is_spent_and_is_earned_back():
    budget = Resends()
    assert [budget.spend("m", now=0) for _ in range(int(resends.RESERVE))].count("") == 512
    assert "too many" in budget.spend("m", now=0)
    for _ in range(6):
        budget.note_request()
    assert budget.spend("m", now=0) == ""
    assert "too many" in budget.spend("m", now=0)
    assert budget.spend("m", now=1) == ""


def test_a_model_that_crashed_two_tritons_is_not_resent_for_a_while():
    budget = Resends()
    budget.note_second_break("poison", now=10)
    assert "crashed two servers" in budget.spend("poison", now=11)
    assert budget.spend("other", now=11) == ""
    assert budget.spend("poison", now=10 + resends.SUSPENDED_S) == ""
