"""A node never knows a private owner's models without its record, whatever etcd and its disk do."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from mesh import privacy
from mesh.fleet import Touched, key_of
from mesh.lineage import Bookmark, Landmark
from mesh.owners import ANYONE, Owner, OwnerDeletion
from mesh.spec import Recipe, Spec
from mesh.state import Event
from sidecar.protocols.pb import etcd_pb2 as pb
from sidecar.protocols.pb import records_pb2
from sidecar.records import codec, repair
from sidecar.records.follower import Follower
from sidecar.records.keys import Keys
from sidecar.records.saved import SavedFile
from sidecar.records.saver import Saver
from sidecar.records.view import View

KEYS = Keys("test")
PRIVATE, MODEL = Owner("ads", private=True), Spec("m", Recipe("/m"), owner="ads")
OWNER = KEYS.path(key_of(PRIVATE))
BOOKMARK = Bookmark(b"aa", 5, Landmark(b"key", 5), 1, 0.0)


def rows(*records, at=1.0):
    return {KEYS.path(key_of(each)): codec.encode(each, written_at=at) for each in records}


class Store:
    """It lists one key to a page, so that the view is seen in every state between."""

    def __init__(self, values, revision=1):
        self.values, self.revision = values, revision

    async def get(self, key):
        return SimpleNamespace(value=self.values[key]) if key in self.values else None

    async def pages(self, start, end):
        yield self.revision, []
        for key in sorted(key for key in self.values if start <= key < end):
            kv = pb.KeyValue(key=key, value=self.values[key], mod_revision=self.revision)
            yield self.revision, [kv]


def watched_view():
    view = View()

    def check(_):
        assert "m" not in view.fleet.specs or not privacy.may_see(view.fleet, ANYONE, "m")

    view.subscribe(Touched, check)
    return view


def listed(view, store):
    asyncio.run(Follower(store, KEYS, view)._list())
    return view


def recalled(file, store):
    view = watched_view()
    asyncio.run(Follower(store, KEYS, view, file).verify())
    return view


def saved(view, folder):
    view.bookmark, file = BOOKMARK, SavedFile(folder / "specs.sqlite")
    asyncio.run(Saver(KEYS, view, file)._save())
    return file


@pytest.mark.parametrize("after", [Owner("ads"), OwnerDeletion("ads", 2.0)])
def test_a_list_learns_of_privacy_first_and_of_its_end_last(after):
    view = listed(watched_view(), Store(rows(MODEL, PRIVATE)))
    assert view.fleet.specs == {"m": MODEL}
    listed(view, Store(rows(after), revision=2))
    assert (view.fleet.specs, view.fleet.owner("ads").private) == ({}, False)


def test_the_disk_gives_back_an_owner_before_its_models_and_a_wiped_etcd_takes_neither(tmp_path):
    file = saved(listed(View(), Store(rows(MODEL, PRIVATE, at=7.0))), tmp_path)
    view = listed(recalled(file, Store({})), Store({}))
    assert (view.fleet.specs, view.fleet.owners) == ({"m": MODEL}, {"ads": PRIVATE})
    assert view.lasting_records().of_owners.changed_at("ads") == 7.0


def test_a_node_that_restarts_names_no_copy_until_etcd_or_its_disk_shows_it_to_be_public(tmp_path):
    def seen():
        events = [Event(1, name, "load", "") for name in ("m", "open")]
        shown = [each.model for each in events if privacy.shown(view.fleet, ANYONE, each)]
        assert shown == privacy.visible(view.fleet, ANYONE, ["m", "open"])
        return shown

    records = rows(MODEL, PRIVATE, Spec("open", Recipe("/open")))
    file, view = saved(listed(View(), Store(records)), tmp_path), View()
    follower = Follower(Store(rows(MODEL)), KEYS, view, file)
    assert seen() == []
    asyncio.run(follower._recall_public())
    assert seen() == ["open"]
    asyncio.run(follower._list())
    assert seen() == ["m", "open"]


@pytest.mark.parametrize("has_owner", [True, False])
def test_a_repair_that_left_an_owner_out_is_still_a_loss(tmp_path, has_owner):
    file = saved(listed(View(), Store(rows(MODEL, PRIVATE))), tmp_path)
    heir = rows(MODEL, *[PRIVATE] * has_owner) | {KEYS.identity: b"bb aa"}
    assert (recalled(file, Store(heir)).loss is None) == has_owner


@pytest.mark.parametrize(
    "value", [b"\xff", b"", records_pb2.Record(format=2, owner={"name": "ads"}).SerializeToString()]
)
def test_a_record_that_cannot_be_read_is_private_also_after_a_loss(tmp_path, value):
    view = listed(View(), Store(rows(Owner("ads"))))
    listed(view, Store(rows(MODEL) | {OWNER: value}, revision=2))
    assert not privacy.may_see(view.fleet, ANYONE, "m")
    assert view.fleet.owner("ads").memory_bytes == 0

    view = recalled(saved(view, tmp_path), Store({}))
    assert view.fleet.specs == {"m": MODEL}
    assert view.stored.encode(key_of(PRIVATE), view.fleet.owners["ads"]).startswith(value)
    ours, snapshot = view.lasting_records().of_owners, Store(rows(Owner("ads")))
    assert asyncio.run(repair.lacks_owners(snapshot, KEYS, ours))
    assert not asyncio.run(repair.lacks_owners(Store({OWNER: value}), KEYS, ours))


@pytest.mark.parametrize("deleted", [False, True])
def test_a_record_that_cannot_be_read_never_wins_over_the_admins_later_change(tmp_path, deleted):
    view = listed(View(), Store(rows(MODEL) | {OWNER: b"\xff"}))
    seen_at = view.lasting_records().of_owners.changed_at("ads")
    listed(view, Store(rows(MODEL) | {OWNER: b"\xff"}, revision=2))
    file, at = saved(view, tmp_path), math.nextafter(seen_at, math.inf)
    heir = rows(MODEL, OwnerDeletion("ads", at) if deleted else PRIVATE, at=at)
    assert recalled(file, Store(heir | {KEYS.identity: b"bb aa"})).loss is None
    assert recalled(file, Store({})).lasting_records().of_owners.changed_at("ads") == seen_at
