from sidecar.protocols.pb import admin_pb2 as _admin_pb2
from sidecar.protocols.pb import records_pb2 as _records_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Proposal(_message.Message):
    __slots__ = ("specs", "findings", "pruned", "warm", "reader", "owners")
    SPECS_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    PRUNED_FIELD_NUMBER: _ClassVar[int]
    WARM_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    specs: _containers.RepeatedCompositeFieldContainer[_records_pb2.Spec]
    findings: _containers.RepeatedCompositeFieldContainer[_records_pb2.Finding]
    pruned: _containers.RepeatedScalarFieldContainer[str]
    warm: bool
    reader: _admin_pb2.Reader
    owners: _containers.RepeatedCompositeFieldContainer[_records_pb2.Owner]
    def __init__(self, specs: _Optional[_Iterable[_Union[_records_pb2.Spec, _Mapping]]] = ..., findings: _Optional[_Iterable[_Union[_records_pb2.Finding, _Mapping]]] = ..., pruned: _Optional[_Iterable[str]] = ..., warm: _Optional[bool] = ..., reader: _Optional[_Union[_admin_pb2.Reader, _Mapping]] = ..., owners: _Optional[_Iterable[_Union[_records_pb2.Owner, _Mapping]]] = ...) -> None: ...

class ModelForecasts(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[_admin_pb2.ModelForecast]
    def __init__(self, models: _Optional[_Iterable[_Union[_admin_pb2.ModelForecast, _Mapping]]] = ...) -> None: ...
