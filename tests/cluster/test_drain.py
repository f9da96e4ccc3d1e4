"""`kubectl drain` of the node that has the only copy of a model."""

import json

import pytest

from tests.cluster import models
from tests.cluster.kubernetes import NODES
from tests.cluster.release import NAME, name_of

LOAD_S = 25
CALLERS = "unary=echo", "rest=echo", "stream=tokens", "events=tokens"
NO_HOOK = [{"op": "remove", "path": "/spec/template/spec/containers/0/lifecycle"}]


def drained(release, *, hook=True, etcd_too=False):
    """The callers' tallies, once the other node answers."""
    doomed, safe = NODES
    listed = [models.write(release, "echo"), models.write(release, "tokens", "tokens")]
    release.kubectl("cordon", safe)
    release.install({"replicas": int(hook), "drain": {"timeoutSeconds": 110}})
    if not hook:
        release.kubectl("patch", "deployment", NAME, "--type=json", "-p", json.dumps(NO_HOOK))
        release.kubectl("scale", "deployment", NAME, "--replicas=1")
    [holder] = map(name_of, release.await_pods(1))
    release.apply(*listed)
    assert release.await_models("echo", "tokens") == {holder}

    release.kubectl("uncordon", safe)
    release.kubectl("cordon", doomed)
    release.kubectl("scale", "deployment", NAME, "--replicas=2")
    release.await_pods(2)
    for model in listed:
        models.set_load_time(release, model["name"], LOAD_S)
    with release.callers(*CALLERS) as callers:
        evicted = f"app.kubernetes.io/component in ({'node,etcd' if etcd_too else 'node'})"
        said = release.kubectl("drain", doomed, "--delete-emptydir-data", "--pod-selector", evicted)
        assert f"pod/{holder} evicted" in said
        assert (f"pod/{NAME}-etcd-0 evicted" in said) is etcd_too
        callers.await_more(lambda who: not who.startswith(holder))
        print(callers.summary())
        return callers.tallies().values()


@pytest.mark.parametrize("etcd_too", [False, True], ids=["alone", "with the bundled etcd"])
def test_callers_lose_nothing_and_do_not_wait_for_the_load(release, etcd_too):
    for tally in drained(release, etcd_too=etcd_too):
        assert tally["failures"] == []
        assert tally["longest_s"] < 2


def test_without_tritons_hook_they_wait(release):
    assert all(tally["longest_s"] > LOAD_S / 2 for tally in drained(release, hook=False))
