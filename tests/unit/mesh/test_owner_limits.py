"""Which changes an owner's limits refuse, as far as a spec shows it."""

from dataclasses import replace

import pytest

from mesh import owner_limits
from mesh.owners import Owner
from mesh.spec import Admitted, Manager, Recipe, Spec, reloaded, retried, rolled_back
from mesh.state import Revision, Status, revision_id

ADS = Owner("ads")
PREFIXES = (
    *("s3://models/ads", "/mnt/ads", "pvc://claim/ads", "https://files.test/ads"),
    *("hf://ads", "oci://registry.test/ads", "models:/ads"),
)
FENCED = Owner("ads", sources=PREFIXES)
OVER = Spec("m", Recipe("s3://models/search/v2", "search"), owner="ads", priority=5)


def spec(source="s3://models/ads/m", key="", **fields):
    return Spec("m", Recipe(source, key), owner="ads", **fields)


def refusal(owner, after, before=None, status=None):
    return str(owner_limits.excess(owner, before, after, status) or "")


def revision(recipe):
    return Revision(revision_id(recipe, "digest"), recipe, "digest", ())


def test_a_record_binds_everybody_and_the_defaults_only_an_owners_token():
    assert owner_limits.binding(FENCED, "") is FENCED
    assert owner_limits.binding(None, "ads") == ADS
    assert owner_limits.binding(None, "") is None


def test_a_refusal_names_the_owner_the_limit_the_numbers_and_the_way_out():
    assert not refusal(Owner("ads", max_priority=10), spec(priority=10))
    assert refusal(Owner("ads", max_priority=10), spec(priority=11)) == (
        "priority 11 is above the max_priority of the owner ads, which is 10. "
        "Lower it, or have an admin raise max_priority in the Owner ads."
    )
    assert refusal(Owner("ads", storage_keys=("a", "b")), spec(key="c")) == (
        "the storage key c is not among the storage_keys of the owner ads (a, b). "
        "Use one of those, or have an admin add c to storage_keys in the Owner ads."
    )


@pytest.mark.parametrize("key", ["", "ads", "default", "default_s3", "default_mlflow"])
def test_by_default_an_owner_has_its_own_key_and_the_default_ones(key):
    assert not refusal(ADS, spec(key=key))


@pytest.mark.parametrize("key", ["search", "Ads", "ads2", "default_search"])
def test_by_default_an_owner_has_no_other_key(key):
    assert f"the storage key {key} is not" in refusal(ADS, spec(key=key))


@pytest.mark.parametrize(
    ("source", "key"),
    [("s3://b/m", "s3"), ("gs://b/m", "gcs"), ("az://b/m", "azure"), ("models:/m/1", "mlflow")],
)
def test_a_source_with_no_key_needs_the_default_one(source, key):
    owner = Owner("ads", storage_keys=("ads",))
    assert f"credentials of default_{key}, which is not" in refusal(owner, spec(source))
    assert not refusal(replace(owner, storage_keys=(f"default_{key}",)), spec(source))


@pytest.mark.parametrize(
    "source",
    [
        *("s3://models/ads", "S3://models//ads/./m/", "/mnt/ads/m", "file:///mnt/%61ds/m"),
        *("pvc://claim/ads/m", "https://FILES.test/%61ds/m.zip?v=1", "hf://ads/m@main/onnx"),
        *("oci://registry.test/ads/m:1", "models:/ads@live/onnx"),
    ],
)
def test_sources_admit_what_lies_under_a_prefix(source):
    assert not refusal(FENCED, spec(source))


@pytest.mark.parametrize(
    "source",
    [
        *("s3://models", "s3://models/ads2/m", "s3://models/ADS/m", "s3://models/%61ds/m"),
        *("gs://models/ads/m", "/mnt/ads/../search/m", "file:///mnt/ads/%2E%2E/search/m"),
        *("pvc://claim/search/m", "http://files.test/ads/m.zip", "https://files.test.test/ads/m"),
        *("https://files.test/ads/..;/search/m.zip", "https://files.test/ads/..%5Csearch/m.zip"),
        *("hf://ads2/m", "oci://registry.test/ads2:1", "models:/search/1"),
    ],
)
def test_sources_refuse_the_rest_also_as_a_schema(source):
    assert "outside the sources of the owner ads (s3://models/ads, " in refusal(
        FENCED, spec(source)
    )
    with_schema = replace(spec(), recipe=Recipe("s3://models/ads/m", schema=source))
    assert "outside the sources" in refusal(FENCED, with_schema)


def test_a_stored_source_that_is_no_longer_valid_is_left_to_the_node():
    before = spec("relative/path")
    assert not refusal(FENCED, reloaded(before), before)


def test_sources_leave_only_engine_arguments_that_name_no_file():
    def given(engine):
        return replace(spec(), recipe=Recipe("hf://ads/m", engine=engine))

    assert not refusal(FENCED, given('{"dtype":"half"}'))
    assert "engine.tokenizer could name files" in refusal(FENCED, given('{"tokenizer":"/x"}'))
    assert not refusal(ADS, given('{"tokenizer":"/x"}'))


def test_a_label_may_narrow_the_owners_nodes_but_not_contradict_them():
    owner, elsewhere = Owner("ads", node_labels=("pool=ads",)), spec(node_labels=("pool=web",))
    assert not refusal(owner, spec(node_labels=("gpu=a100", "pool=ads")))
    assert "both its label pool=web and pool=ads" in refusal(owner, elsewhere)
    assert not refusal(owner, replace(elsewhere, min_copies=2), elsewhere)


@pytest.mark.parametrize(
    "after",
    [
        replace(OVER, min_copies=3),
        replace(OVER, priority=4),
        replace(OVER, unloaded=True),
        replace(OVER, recipe=replace(OVER.recipe, format="onnx")),
        retried(OVER),
        spec(priority=5),
    ],
)
def test_a_model_that_is_over_a_later_limit_can_still_be_changed(after):
    assert not refusal(FENCED, after, OVER)


@pytest.mark.parametrize(
    ("after", "limit"),
    [
        (replace(OVER, priority=6), "max_priority"),
        (spec("s3://models/ads/m", "search"), "storage_keys"),
        (spec("s3://models/search/v2", "ads"), "sources"),
        (replace(OVER, recipe=replace(OVER.recipe, helpers=("other",))), "storage_keys"),
        (reloaded(OVER), "storage_keys"),
    ],
)
def test_it_gets_nothing_more(after, limit):
    assert f"the {limit} of the owner ads" in refusal(FENCED, after, OVER)


def test_a_rollback_may_return_to_what_serves_or_to_earlier_files_of_the_same_source():
    old = revision(replace(OVER.recipe, source="s3://models/search/v1"))
    back = rolled_back(OVER, old.recipe, old.id)
    assert not refusal(FENCED, back, OVER, Status("m", serving=old, target=revision(OVER.recipe)))
    taken_over = Status("m", target=revision(OVER.recipe), proven=True, previous=old)
    assert "storage_keys" in refusal(FENCED, back, OVER, taken_over)
    assert not refusal(FENCED, rolled_back(reloaded(OVER), OVER.recipe, "id"), reloaded(OVER))


@pytest.mark.parametrize("earlier", ["search", ""])
def test_a_takeover_is_judged_whole(earlier):
    status = Status("m", target=revision(OVER.recipe), proven=True)
    before = replace(OVER, owner=earlier)
    assert "max_priority" in refusal(ADS, OVER, before, status)
    assert "storage_keys" in refusal(ADS, replace(OVER, priority=0), before, status)


def test_a_controller_gives_an_owner_to_its_model_whatever_the_limits():
    managed = replace(OVER, manager=Manager("Predictor ads/m"))
    assert not refusal(FENCED, managed, replace(managed, owner=""))
    assert refusal(FENCED, managed, replace(managed, owner="search"))
    assert refusal(FENCED, managed, replace(OVER, owner=""))


def test_only_a_revision_that_is_in_use_counts_as_admitted():
    ours = revision(OVER.recipe)
    serving = Status("m", serving=ours)
    assert owner_limits.admitted(OVER, serving, OVER.recipe) == Admitted("digest")
    assert not owner_limits.admitted(OVER, serving, reloaded(OVER).recipe)
    assert not owner_limits.admitted(OVER, Status("m", previous=ours), OVER.recipe)
