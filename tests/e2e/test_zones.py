"""Nodes with `--label zone=NAME`."""

from tests.support.harness import metric

ACROSS = "triton_mesh_cross_zone_forwards_total"


def test_copies_spread_and_requests_stay_in_their_zone_until_it_has_no_copy(take, tmp_path):
    mesh = take(0)
    (zone_file := tmp_path / "zone").write_text("west\n")
    *east, west = mesh.start_nodes(
        *(mesh.prepare("--label=zone=east", "--memory=8Gi") for _ in range(2)),
        mesh.prepare(f"--zone-file={zone_file}", "--memory=1Gi"),
    )
    assert mesh.node_report(west).labels["zone"] == "west"
    mesh.deploy(mesh.controlled("zoned").spec(copies=2))
    holders = mesh.holders("zoned")
    assert west in holders
    [near], [entry] = (set(east) & set(holders)), mesh.others(*holders)

    assert {mesh.ask("zoned", via=entry).split()[0] for _ in range(20)} == {near.name}
    assert metric(entry, ACROSS) == 0

    near.kill()
    assert mesh.ask("zoned", via=entry).split()[0] == west.name
    assert metric(entry, ACROSS) == 1
