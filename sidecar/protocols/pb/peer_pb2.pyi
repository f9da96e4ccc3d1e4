from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChatSettingsRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ChatSettingsResponse(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: bytes
    def __init__(self, json: _Optional[bytes] = ...) -> None: ...

class TokenizeRequest(_message.Message):
    __slots__ = ("model", "task", "given", "add_special_tokens")
    class Task(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COUNT: _ClassVar[TokenizeRequest.Task]
        ENCODE: _ClassVar[TokenizeRequest.Task]
        DECODE: _ClassVar[TokenizeRequest.Task]
        SPELL: _ClassVar[TokenizeRequest.Task]
    COUNT: TokenizeRequest.Task
    ENCODE: TokenizeRequest.Task
    DECODE: TokenizeRequest.Task
    SPELL: TokenizeRequest.Task
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    model: str
    task: TokenizeRequest.Task
    given: bytes
    add_special_tokens: bool
    def __init__(self, model: _Optional[str] = ..., task: _Optional[_Union[TokenizeRequest.Task, str]] = ..., given: _Optional[bytes] = ..., add_special_tokens: _Optional[bool] = ...) -> None: ...

class TokenizeResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: bytes
    def __init__(self, result: _Optional[bytes] = ...) -> None: ...

class ForgetRequest(_message.Message):
    __slots__ = ("model", "number", "name", "age_s")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    model: str
    number: int
    name: str
    age_s: float
    def __init__(self, model: _Optional[str] = ..., number: _Optional[int] = ..., name: _Optional[str] = ..., age_s: _Optional[float] = ...) -> None: ...

class ForgetResponse(_message.Message):
    __slots__ = ("holders",)
    class Holder(_message.Message):
        __slots__ = ("node", "address", "revision")
        NODE_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        REVISION_FIELD_NUMBER: _ClassVar[int]
        node: str
        address: str
        revision: str
        def __init__(self, node: _Optional[str] = ..., address: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[ForgetResponse.Holder]
    def __init__(self, holders: _Optional[_Iterable[_Union[ForgetResponse.Holder, _Mapping]]] = ...) -> None: ...

class HttpRequest(_message.Message):
    __slots__ = ("model", "version", "content_type", "outline", "body")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    content_type: str
    outline: bytes
    body: bytes
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., content_type: _Optional[str] = ..., outline: _Optional[bytes] = ..., body: _Optional[bytes] = ...) -> None: ...

class HttpResponse(_message.Message):
    __slots__ = ("error", "status", "headers", "body")
    class Header(_message.Message):
        __slots__ = ("name", "value")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        value: str
        def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    error: str
    status: int
    headers: _containers.RepeatedCompositeFieldContainer[HttpResponse.Header]
    body: bytes
    def __init__(self, error: _Optional[str] = ..., status: _Optional[int] = ..., headers: _Optional[_Iterable[_Union[HttpResponse.Header, _Mapping]]] = ..., body: _Optional[bytes] = ...) -> None: ...
