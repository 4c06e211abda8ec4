"""The protocol's messages.

They live in a descriptor pool of their own, because each line of the official SDK puts its own `a2a.proto` into the
default pool. The classes are made at run time, so a type checker sees them as `Any`.
"""

import json
from functools import lru_cache
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, empty_pb2, json_format, struct_pb2, timestamp_pb2
from google.protobuf.message_factory import GetMessageClass

from ._public_json import checked, is_printed_whole

Proto: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]


def _load() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    for module in (empty_pb2, struct_pb2, timestamp_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    schema = resources.files("a2ad").joinpath("schema.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(schema).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


_pool = _load()


def _message(name: str) -> Any:
    return GetMessageClass(_pool.FindMessageTypeByName(name))


Struct = _message("google.protobuf.Struct")
Value = _message("google.protobuf.Value")
AgentCard = _message("lf.a2a.v1.AgentCard")
Message = _message("lf.a2a.v1.Message")
StreamResponse = _message("lf.a2a.v1.StreamResponse")
Task = _message("lf.a2a.v1.Task")
Answer = _message("a2ad.worker.v1.Answer")
FromServer = _message("a2ad.worker.v1.FromServer")
FromWorker = _message("a2ad.worker.v1.FromWorker")
Report = _message("a2ad.worker.v1.Report")
StepReply = _message("a2ad.worker.v1.StepReply")
TurnRequest = _message("a2ad.worker.v1.Turn")
Wait = _message("a2ad.worker.v1.Wait")

ROLE_USER = 1
WOKEN_BY_CHILDREN, WOKEN_BY_TIMER, WOKEN_BY_TIMEOUT = 1, 2, 3
ANY_CHILD, ALL_CHILDREN = 1, 2
SUBMITTED, WORKING, COMPLETED, FAILED, CANCELED, INPUT_REQUIRED, REJECTED, AUTH_REQUIRED = range(1, 9)
ENDED = frozenset({COMPLETED, FAILED, CANCELED, REJECTED})
ASKING = frozenset({INPUT_REQUIRED, AUTH_REQUIRED})
ENDS_TURN = ENDED | {INPUT_REQUIRED}


def state_name(state: int) -> str:
    return str(_pool.FindEnumTypeByName("lf.a2a.v1.TaskState").values_by_number[state].name)


def stop_reason_name(reason: int) -> str:
    known = _pool.FindEnumTypeByName("a2ad.worker.v1.StopReason").values_by_number
    return str(known[reason if reason in known else 0].name).removeprefix("STOP_REASON_").lower()


def to_plain(message: Proto) -> Any:
    """Returns a message in its JSON form."""
    return _as_printed(json_format.MessageToDict(message))


def _as_printed(value: Any) -> Any:
    """Gives JSON the form in which the server prints it.

    Protobuf holds every number as a float, but a client that sent 3 expects the agent to see 3. It also lists keys in
    an order that differs between processes, but a rerun must go through them as the first attempt did.
    """
    if isinstance(value, dict):
        return {key: _as_printed(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_as_printed(item) for item in value]
    return int(value) if isinstance(value, float) and is_printed_whole(value) else value


# What an error calls a value of each class, and how many of its levels may lie around free-form data.
_ROOTS = {Value: ("data", 0), Struct: ("metadata", 0), Message: ("message", 3), AgentCard: ("card", 4)}


def from_plain(kind: Any, value: Any) -> Proto:
    """Reads a message of the class `kind` from its JSON form."""
    name, envelope_depth = _ROOTS[kind]
    text = json.dumps(checked(value, name, envelope_depth))
    try:
        return json_format.Parse(text, kind())
    except json_format.ParseError as error:
        raise ValueError(f"this is not a valid {kind.DESCRIPTOR.name}: {' '.join(str(error).split())}") from None


def text_of(parts: Proto, separator: str = "\n") -> str:
    return separator.join([part.text for part in parts if part.HasField("text")])


def data_of(parts: Proto) -> list[Any]:
    return [to_plain(part.data) for part in parts if part.HasField("data")]


def field(number: int, content: bytes) -> bytes:
    """Encodes a field that holds a serialized message, which saves parsing that message only to wrap it."""
    return _field_head(number, len(content)) + content


@lru_cache(maxsize=4096)
def _field_head(number: int, size: int) -> bytes:
    head = [number << 3 | 2]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)
