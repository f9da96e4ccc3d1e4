"""A node with owners' tokens wants its key from its peers, and the last release sends none."""

from tests.support import release
from tests.support.stateful import request, transcript
from triton_mesh import Mesh


def test_requests_pass_both_ways_between_the_releases(launch, tmp_path):
    (owners := tmp_path / "owners").mkdir()
    (owners / "ads").write_text("ads-token")
    mesh = launch(0, "--admin-token=root", f"--owner-tokens={owners}")
    nodes = {name: mesh.prepare(f"--label=is={name}") for name in ("new", "old")}
    nodes["old"].program = release.installed(release.LAST)
    mesh.start_nodes(*nodes.values())
    with Mesh(nodes["new"].address, token="root") as root:
        root.store([mesh.controlled(name).spec(node_labels=(f"is={name}",)) for name in nodes])
    for name, holder in nodes.items():
        mesh.await_state(name, "ready")
        [other] = mesh.others(holder)
        assert mesh.ask(name, via=other).startswith(holder.name)
        assert [row[2] for row in transcript(other.address, [request(name, 7)])] == [7]
