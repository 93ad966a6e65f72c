"""A heap profile in pprof's format: a gzipped protocol buffer."""

import gzip
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from memtrace.report import frames
from memtrace.report.model import Frame, Report
from memtrace.report.wording import printable

# The part of pprof's profile.proto that is used: by message, each field's number and type.
_MESSAGES = {
    "ValueType": {"type": (1, "int64"), "unit": (2, "int64")},
    "Sample": {"location_id": (1, "uint64[]"), "value": (2, "int64[]")},
    "Mapping": {"id": (1, "uint64"), "filename": (5, "int64"), "has_functions": (7, "bool")},
    "Line": {"function_id": (1, "uint64"), "line": (2, "int64")},
    "Location": {
        "id": (1, "uint64"),
        "mapping_id": (2, "uint64"),
        "address": (3, "uint64"),
        "line": (4, "Line[]"),
    },
    "Function": {
        "id": (1, "uint64"),
        "name": (2, "int64"),
        "system_name": (3, "int64"),
        "filename": (4, "int64"),
    },
    "Profile": {
        "sample_type": (1, "ValueType[]"),
        "sample": (2, "Sample[]"),
        "mapping": (3, "Mapping[]"),
        "location": (4, "Location[]"),
        "function": (5, "Function[]"),
        "string_table": (6, "string[]"),
        "period_type": (11, "ValueType"),
        "period": (12, "int64"),
        "comment": (13, "int64[]"),
        "default_sample_type": (14, "int64"),
    },
}
# The first four are those of Go's heap profiles, which collectors know.
_SAMPLE_TYPES = (
    ("alloc_objects", "count", "allocations"),
    ("alloc_space", "bytes", "allocated_bytes"),
    ("inuse_objects", "count", "live_count"),
    ("inuse_space", "bytes", "live_bytes"),
    ("peak_space", "bytes", "peak_bytes"),
    ("leaked_space", "bytes", "leaked_bytes"),
)


@cache
def _profile_class() -> Any:
    field_class = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, spelling) in fields.items():
            kind = spelling.removesuffix("[]")
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_OPTIONAL if kind == spelling else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_class.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Profile"))


def render(report: Report) -> bytes:
    profile = _profile_class()()

    @cache
    def string(text: str) -> int:
        profile.string_table.append(printable(text))
        return len(profile.string_table) - 1

    @cache
    def mapping(module: str) -> int:
        # With has_functions, pprof does not look for the binary.
        number = len(profile.mapping) + 1
        profile.mapping.add(id=number, filename=string(module), has_functions=True)
        return number

    @cache
    def function(name: str, symbol: str, file: str) -> int:
        number = len(profile.function) + 1
        profile.function.add(
            id=number, name=string(name), system_name=string(symbol), filename=string(file)
        )
        return number

    @cache
    def location(frame: Frame) -> int:
        number = len(profile.location) + 1
        place = profile.location.add(
            id=number, mapping_id=mapping(frame.module or ""), address=frame.offset or 0
        )
        name = function(frames.short_name(frame), frame.symbol or "", frame.file or "")
        place.line.add(function_id=name, line=frame.line or 0)
        return number

    string("")
    if report.processes:
        mapping(report.processes[0].program)  # the first mapping names the profile
    for name, unit, _ in _SAMPLE_TYPES:
        profile.sample_type.add(type=string(name), unit=string(unit))
    profile.default_sample_type = string("inuse_space")
    profile.period_type.type, profile.period_type.unit = string("space"), string("bytes")
    profile.period = report.summary.sample_bytes or 1
    profile.comment.extend([string(f"incomplete: {gap}") for gap in report.gaps])
    for site in report.sites:
        values = [getattr(site, attribute) for _, _, attribute in _SAMPLE_TYPES]
        profile.sample.add(location_id=list(map(location, site.stack)), value=values)
    return gzip.compress(profile.SerializeToString(), compresslevel=3, mtime=0)
