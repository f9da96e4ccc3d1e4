from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredSheet(_message.Message):
    __slots__ = ("format", "columns", "mark")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    format: int
    columns: bytes
    mark: int
    def __init__(self, format: _Optional[int] = ..., columns: _Optional[bytes] = ..., mark: _Optional[int] = ...) -> None: ...

class SheetColumns(_message.Message):
    __slots__ = ("callers", "models", "owners", "private_callers", "amounts")
    CALLERS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_CALLERS_FIELD_NUMBER: _ClassVar[int]
    AMOUNTS_FIELD_NUMBER: _ClassVar[int]
    callers: _containers.RepeatedScalarFieldContainer[str]
    models: _containers.RepeatedScalarFieldContainer[str]
    owners: _containers.RepeatedScalarFieldContainer[str]
    private_callers: _containers.RepeatedScalarFieldContainer[bool]
    amounts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, callers: _Optional[_Iterable[str]] = ..., models: _Optional[_Iterable[str]] = ..., owners: _Optional[_Iterable[str]] = ..., private_callers: _Optional[_Iterable[bool]] = ..., amounts: _Optional[_Iterable[int]] = ...) -> None: ...

class BatchCursor(_message.Message):
    __slots__ = ("number", "day")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DAY_FIELD_NUMBER: _ClassVar[int]
    number: int
    day: str
    def __init__(self, number: _Optional[int] = ..., day: _Optional[str] = ...) -> None: ...

class UnwrittenBatches(_message.Message):
    __slots__ = ("batches",)
    class Batch(_message.Message):
        __slots__ = ("number", "day", "sheet", "outbox")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        DAY_FIELD_NUMBER: _ClassVar[int]
        SHEET_FIELD_NUMBER: _ClassVar[int]
        OUTBOX_FIELD_NUMBER: _ClassVar[int]
        number: int
        day: str
        sheet: bytes
        outbox: str
        def __init__(self, number: _Optional[int] = ..., day: _Optional[str] = ..., sheet: _Optional[bytes] = ..., outbox: _Optional[str] = ...) -> None: ...
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    batches: _containers.RepeatedCompositeFieldContainer[UnwrittenBatches.Batch]
    def __init__(self, batches: _Optional[_Iterable[_Union[UnwrittenBatches.Batch, _Mapping]]] = ...) -> None: ...
