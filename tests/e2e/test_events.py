"""`events` has the whole story, the same on every node and after a restart of them all."""

import json
import signal

from triton_mesh.commands.local.process import wait_until


def story(via, *model, **options):
    with via.admin() as admin:
        return admin.events(*model, **options)


def acts(via, *model, **options):
    return [event.act for event in story(via, *model, **options)]


def test_the_story_of_models_and_nodes_survives_a_restart(launch):
    mesh = launch(1, "--lease-ttl=30s")
    planner, model = mesh.planner(), mesh.controlled("m")
    other = mesh.add("--lease-ttl=2s")
    mesh.apply(model.spec(copies=0, memory_bytes=2**40))
    mesh.await_state("m", "blocked")
    mesh.deploy(model.spec(copies=0))
    mesh.admin("delete", "m")
    with other.admin() as admin:
        admin.drain(wait=True)
        admin.drain(cancel=True)
    other.server.kill()
    wait_until(lambda: "server-down" in acts(other) and story(other) == story(planner))
    other.kill()
    wait_until(lambda: acts(planner, node=other.name)[-1] == "node-lost")
    before = story(planner)

    planner.sidecar.signal(signal.SIGTERM)
    assert planner.sidecar.wait(60) == 0
    planner.start_sidecar()
    planner.await_ready()
    assert story(planner)[: len(before)] == before

    told = json.loads(mesh.cli("events", "m", "--json").stdout)["events"]
    assert [event["act"] for event in told] == ["create", "block", "change", "recover", "delete"]
    assert told[2]["reason"] == "changed memory"
    assert "1.0 TiB" in told[1]["reason"]
    lives = {
        other: ("join", "drain", "drain-done", "drain-cancel", "server-down", "node-lost"),
        planner: ("join", "elect", "drain", "drain-done", "leave", "join"),
    }
    for node, life in lives.items():
        later = iter(acts(planner, node=node.name))
        assert all(act in later for act in life), story(planner)

    last = mesh.cli("events", "m", "--limit=1", "--since=1h").stdout.splitlines()
    assert [line.split()[1:3] for line in last] == [["MODEL", "ACT"], ["m", "delete"]]
    assert story(planner, "m", since=0.001) == []
    for unknown in (["never"], ["--node=never"]):
        refused = mesh.cli("events", *unknown)
        assert (refused.returncode, "named 'never'" in refused.stderr) == (1, True)
