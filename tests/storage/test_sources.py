import errno

import pytest

from mesh.sources import is_allowed, located, pin_named, prefix_of
from sidecar.storage import SourceError
from sidecar.storage.errors import explained

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("/models/a b", ""),
        ("file:///models/a", ""),
        ("S3://bucket/a/", ""),
        ("s3://bucket/team@home/a", "key"),
        ("gs://bucket", ""),
        ("az://container/a.zip", ""),
        ("https://host:8443/a@1/m.onnx?download=true", ""),
        ("http://[::1]:80/a@1/m.onnx", ""),
        ("onnx/mnist.onnx", "localMinIO"),
    ],
)
def test_a_well_formed_source_is_accepted(source, key):
    location = located(source, key)
    assert location.host in source and location.path in source


@pytest.mark.parametrize(
    ("source", "key", "why"),
    [
        ("ftp://host/a", "", "ftp:// is not known"),
        ("models/a", "", "relative path"),
        ("", "", "relative path"),
        ("file://models/a", "", "absolute path"),
        ("s3:///a", "", "no bucket"),
        ("s3://bucket/a/../b", "", "'..'"),
        ("/models/a\n", "", "line break"),
        ("oci://team/model:1", "", "no registry"),
        ("oci://r.example", "", "no artifact or image"),
        ("oci://r.example/Model", "", "lower case"),
        ("oci://r.example/a/../b", "", "no artifact or image"),
        ("oci://r.example/a@sha256:12", "", "@sha256:DIGEST"),
        ("oci://me:hunter2@r.example/a", "", "credentials"),
        ("models:/iris", "ml", "models:/NAME@ALIAS"),
        ("models://me:hunter2@host/iris/1", "", "with one slash"),
        ("models:/iris/1/../2", "", "'..'"),
        ("models:/iris/1?token=hunter2", "", "credentials"),
        ("a", "../token", "storage_key"),
        ("https://me:hunter2@host/a.zip", "", "credentials"),
        ("s3://me:hunter2/more@bucket/a", "", "credentials"),
        ("https://host/a.zip?X-Amz-Signature=hunter2", "", "credentials"),
        ("az://container/a?sv=1&sig=hunter2", "", "credentials"),
        ("a.zip?token=hunter2", "web", "credentials"),
    ],
)
def test_a_bad_source_is_refused_without_being_quoted(source, key, why):
    with pytest.raises(ValueError, match=why) as caught:
        located(source, key)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "unpinned", "asked"),
    [
        ("oci://R.example:5000/team/a", "oci://r.example:5000/team/a", "latest"),
        ("oci://localhost/a:V1.0", "oci://localhost/a", "V1.0"),
        (f"oci://r.example/a:1@{DIGEST}", "oci://r.example/a", DIGEST),
        ("oci://index.docker.io/a", "oci://docker.io/library/a", "latest"),
        ("models:/my iris@champion", "models:/my iris", "@champion"),
        ("models:/iris@champion/model.onnx", "models:/iris", "@champion"),
        ("models:/iris/3/", "models:/iris", "3"),
    ],
)
def test_a_prefix_admits_every_tag_and_version_and_names_none(source, unpinned, asked):
    location = located(source, "")
    assert (location.unpinned, location.query) == (unpinned, asked)
    for prefix in (unpinned, unpinned.rpartition("/")[0] + "/"):
        assert is_allowed(unpinned, [prefix_of(prefix)])
    assert not is_allowed(f"{unpinned}-2", [prefix_of(unpinned)])
    if asked != "latest":
        with pytest.raises(ValueError, match="a prefix has no tag"):
            prefix_of(source)


def test_a_pin_is_named_as_its_store_names_it():
    sources = ("hf://a/b", "oci://r.example/a", "models:/a@b")
    assert [pin_named(source, "3") for source in sources] == ["commit 3", "digest 3", "version 3"]


def test_a_cause_is_one_line_without_userinfo_or_query():
    error = SourceError("GET https://me:hunter2@host/a?sig=hunter2&b=1 failed:\n  twice")
    assert str(error) == error.problem.cause == "GET https://host/a failed: twice"


def test_a_full_disk_is_explained():
    with pytest.raises(SourceError, match="disk is too full for s3://b/m"), explained("s3://b/m"):
        raise OSError(errno.ENOSPC, "No space left on device")
