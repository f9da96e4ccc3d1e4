"""Documents of `kind: Owner` in model files."""

import pytest

from mesh.owners import Owner
from sidecar.modelfile import ModelFileError, from_fields, owner, read
from sidecar.modelfile.writer import as_yaml, changed_limits, fields_of_owner

HEAD = "kind: Owner\nname: ads\n"
FULL = f"""{HEAD}memory: 8Gi
gpu_memory: 0
max_priority: 10
sources:
- s3://models/ads
storage_keys:
- ads
node_labels:
  pool: ads
private: true
share: 2
"""
ADS = Owner("ads", 8 * 2**30, 0, 10, ("s3://models/ads",), ("ads",), ("pool=ads",), True, 2.0)


@pytest.fixture
def reading(tmp_path):
    def reading(text, **options):
        (file := tmp_path / "f.yaml").write_text(text)
        return read([str(file)], **options)

    return reading


def test_every_field_is_read_and_written_back(reading):
    assert reading(FULL) == [ADS]
    assert as_yaml([fields_of_owner(ADS)]) == FULL
    assert as_yaml([fields_of_owner(Owner("ads"))]) == HEAD
    assert from_fields([ADS, {"kind": "Owner", "name": "b"}]) == [ADS, Owner("b")]


@pytest.mark.parametrize(
    "text",
    [
        f"name: ads\nsource: /m\n---\n{HEAD}",
        "- {name: ads, source: /m}\n- {kind: owner, name: ads}",
        '{"kind": "List", "items": [{"name": "ads", "source": "/m"}, '
        '{"kind": "Owner", "name": "ads"}]}',
    ],
)
def test_owners_come_first_and_may_share_a_models_name(reading, text):
    first, model = reading(text)
    assert (first, model.recipe.source) == (Owner("ads"), "/m")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("memroy: 1Gi", "memroy: unknown field. Did you mean memory?"),
        ("priority: 1", "priority: unknown field. Did you mean max_priority?"),
        ("source: /a", "source: unknown field. Did you mean sources?"),
        ("spec: {}", "spec: unknown field. Put name and the limits beside kind"),
        ("memory: 512m", "memory: '512m' is ambiguous"),
        ("gpu_memory: -1", "gpu_memory: '-1' is not a size"),
        ("max_priority: 1.5", "max_priority: '1.5' is not a whole number"),
        ("max_priority: 3000000000", "max_priority: 3000000000 is out of range"),
        *((f"share: {n}", f"share: {n} is out of range") for n in ("0", "-1", "nan", "inf")),
        ("private: maybe", "private: 'maybe' is neither"),
        *((f"{f}:", f"{f}: has no value") for f in ("sources", "private", "memory", "node_labels")),
        ("sources: []", "sources: is empty"),
        ("storage_keys: []", "storage_keys: is empty"),
        ("sources: ['']", "sources[0]: a prefix is an absolute path"),
        ("sources: [~]", "sources[0]: takes a single value"),
        ("sources: /a, /b", "sources: takes a list"),
        ("sources: [/a, models/ads]", "sources[1]: a prefix is an absolute path"),
        ("sources: [s3://a/*]", "sources[0]: a prefix takes no *"),
        ("sources: [s4://a]", "sources[0]: the source's scheme s4:// is not known"),
        ("sources: [oci://r.io/a:1]", "sources[0]: a prefix has no tag"),
        ("sources: ['https://me:hunter2@h/a']", "sources[0]: the source carries credentials"),
        ("sources: ['https://h/a?token=hunter2']", "sources[0]: the source carries credentials"),
        ("sources: ['https://h/a?x=hunter2']", "sources[0]: a prefix has no query"),
        ("storage_keys: [../ads]", "storage_keys[0]: '../ads' cannot be the name of a file"),
        ("node_labels: [pool]", "node_labels: takes keys with values"),
        ("node_labels: {a b: c}", "node_labels.a b: 'a b=c' is not a label"),
    ],
)
def test_a_mistake_is_named_with_its_line(reading, line, words):
    with pytest.raises(ModelFileError) as raised:
        reading(f"{HEAD}{line}\n")
    [mistake] = raised.value.mistakes
    assert f"f.yaml:3: {words}" in str(mistake)
    assert "hunter2" not in str(mistake)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kind: Owner", "1: name: is missing"),
        ("kind: Owner\nname: a/b", "2: name: 'a/b' cannot be an owner's name"),
        ("kind: Ownr\nname: ads", "1: kind: 'Ownr' is not a model. Did you mean Owner?"),
        ("name: m\nsource: /m\nprivate: true", "3: private: unknown field. A model has none"),
        (f"{HEAD}---\n{HEAD}", "5: name: 'ads' is also defined at"),
    ],
)
def test_a_mistake_in_what_a_document_is(reading, text, words):
    with pytest.raises(ModelFileError) as raised:
        reading(text)
    assert f"f.yaml:{words}" in str(raised.value)


def test_a_programs_owner_is_checked_like_a_file():
    with pytest.raises(ModelFileError, match="document 1: sources: is empty"):
        from_fields([Owner("ads", sources=[])])
    given = Owner("ads", "8Gi", sources="/a", node_labels={"pool": "ads"})
    assert from_fields([given]) == [
        Owner("ads", 8 * 2**30, sources=("/a",), node_labels=("pool=ads",))
    ]


def test_owners_alone_prune_nothing_unless_the_input_says_so(reading):
    with pytest.raises(ModelFileError, match="every model would be pruned"):
        reading(HEAD, for_pruning=True)
    assert reading(f"{HEAD}---\n[]", for_pruning=True) == [Owner("ads")]


def test_a_node_stores_prefixes_in_one_form_and_refuses_a_flawed_owner():
    stored = owner.checked(Owner("ads", sources=("file:///a//b/", "S3://models/ads/")))
    assert stored.sources == ("/a/b", "s3://models/ads")
    assert owner.checked(stored) == stored
    with pytest.raises(ValueError, match="share: 0 is out of range"):
        owner.checked(Owner("ads", share=0))


def test_a_diff_tells_no_memory_from_no_limit():
    changed = changed_limits(Owner("ads", share=2), Owner("ads", gpu_memory_bytes=0))
    assert list(changed) == [("gpu_memory", "", "0"), ("share", "2", "1")]
