from sidecar.protocols.pb import admin_pb2 as _admin_pb2
from sidecar.protocols.pb import consumption_pb2 as _consumption_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExplainRequest(_message.Message):
    __slots__ = ("model", "reader")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    model: str
    reader: _admin_pb2.Reader
    def __init__(self, model: _Optional[str] = ..., reader: _Optional[_Union[_admin_pb2.Reader, _Mapping]] = ...) -> None: ...

class DownloadsResponse(_message.Message):
    __slots__ = ("downloads",)
    DOWNLOADS_FIELD_NUMBER: _ClassVar[int]
    downloads: _containers.RepeatedCompositeFieldContainer[_admin_pb2.DownloadReport]
    def __init__(self, downloads: _Optional[_Iterable[_Union[_admin_pb2.DownloadReport, _Mapping]]] = ...) -> None: ...

class TalliesResponse(_message.Message):
    __slots__ = ("tallies", "origin", "taken_at", "inherited")
    TALLIES_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    TAKEN_AT_FIELD_NUMBER: _ClassVar[int]
    INHERITED_FIELD_NUMBER: _ClassVar[int]
    tallies: _containers.RepeatedCompositeFieldContainer[Tally]
    origin: str
    taken_at: float
    inherited: _containers.RepeatedCompositeFieldContainer[TalliesResponse]
    def __init__(self, tallies: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., origin: _Optional[str] = ..., taken_at: _Optional[float] = ..., inherited: _Optional[_Iterable[_Union[TalliesResponse, _Mapping]]] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("model", "revision", "errors", "total_s", "counts", "mistakes", "ago", "shadow")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_S_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    MISTAKES_FIELD_NUMBER: _ClassVar[int]
    AGO_FIELD_NUMBER: _ClassVar[int]
    SHADOW_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    errors: int
    total_s: float
    counts: _containers.ScalarMap[int, int]
    mistakes: int
    ago: int
    shadow: bool
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., errors: _Optional[int] = ..., total_s: _Optional[float] = ..., counts: _Optional[_Mapping[int, int]] = ..., mistakes: _Optional[int] = ..., ago: _Optional[int] = ..., shadow: _Optional[bool] = ...) -> None: ...
