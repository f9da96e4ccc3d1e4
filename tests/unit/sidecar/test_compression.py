import gzip
import random
import zlib

import pytest
from tritonclient.grpc import service_pb2

from sidecar.calls.compression import inflated, is_compressed
from sidecar.calls.errors import CallError
from sidecar.pb import admin_pb2

BODIES = {"empty": b"", "a bomb": bytes(5_000_000), "noise": random.Random(1).randbytes(600_000)}


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
@pytest.mark.parametrize("body", BODIES)
def test_a_body_comes_whole_and_in_small_pieces(compress, body):
    packed = compress(BODIES[body])
    pieces = list(inflated(packed))
    assert is_compressed(packed)
    assert b"".join(pieces) == BODIES[body]
    assert max(map(len, pieces)) <= 256 * 1024


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("spoil", [lambda b: b[:-3], lambda b: b + b"x", lambda b: b[1:]])
def test_what_is_not_one_whole_stream_is_refused(body, spoil):
    with pytest.raises(CallError):
        list(inflated(spoil(gzip.compress(BODIES[body]))))


def test_no_request_has_the_field_that_looks_like_zlib():
    for file in (service_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR):
        methods = [m for service in file.services_by_name.values() for m in service.methods]
        assert [m.name for m in methods if 15 in m.input_type.fields_by_number] == []
