"""Owners' records are applied, listed, exported and deleted like models."""

from tests.support import teams
from triton_mesh import Owner


def test_every_node_gets_an_owners_record(take, tmp_path):
    mesh = take(2, *teams.team_flags(tmp_path, "recorded"))
    owner = Owner("recorded", memory_bytes=0, sources=("s3://models/a",), private=True)
    mesh.apply_owners(owner)
    with teams.client(mesh.nodes[1], teams.token_of("recorded")) as own:
        assert owner in [each.owner for each in own.owners()]
