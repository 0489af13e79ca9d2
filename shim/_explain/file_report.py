"""Describe a saved file from its JSON alone.

No weight is read, nothing is unpickled or evaluated, and no class is looked up. So it is safe on a
stranger's file, and works on one that this torch cannot load.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass

from .._calls.program import record
from .._compat import Json
from .._errors import LoadError
from .._files import container, migration, structures
from .._files.container import Archive, File
from .._patching.changes import release_of
from .._specs.arguments.call import argument_paths
from .._specs.programs.inputs import stored_signature
from .interface import Interface, Range, Value, in_users_names, table

MOST_BYTES = 2**29  # of a graph
# In the order of their numbers in torch's schema, of which 14 to 27 are unused.
_DTYPES = dict(
    zip(
        [*range(1, 14), *range(28, 36)],
        """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
        bfloat16 uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
        uint32 uint64""".split(),  # noqa: SIM905
        strict=True,
    )
)
_INFIX = {"Add": " + ", "Mul": "*", "FloorDiv": "//", "Mod": " % ", "PythonMod": " % "}


@dataclass(frozen=True, repr=False)
class FileReport:
    """What `explain` returns for a saved file."""

    torch: str  # the release that wrote it
    schema: str
    format: int | None  # of the shim; None if the shim has left nothing in it
    shim: str | None
    needs_shim: bool
    loads_on: str  # with the shim
    loads_without_shim_on: str | None
    programs: dict[str, Interface]

    def as_data(self) -> Json:
        facts = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return facts | {"programs": {name: x.as_data() for name, x in self.programs.items()}}

    def __repr__(self) -> str:
        written = f"version {self.format}" + (f", by shim {self.shim}" if self.shim else "")
        on_stock = self.loads_without_shim_on
        facts = [
            ("saved by", f"torch {self.torch}, schema {self.schema}"),
            ("format", written if self.format else "torch's own, without a record"),
            ("needs the shim", "yes, for its classes" if self.needs_shim else "no"),
            ("loads on", f"torch {self.loads_on}"),
            ("without the shim", f"torch {on_stock}" if on_stock else "on none"),
        ]
        parts = [f"file\n{table(facts)}"]
        for name, each in self.programs.items():
            parts.append(f"\nprogram {name!r}\n{each}" if len(self.programs) > 1 else repr(each))
        return "\n".join(parts)


def of_file(f: File) -> FileReport:
    """Describe a saved file, or raise a `LoadError` that says what it is instead."""
    name = container.name_of(f)
    reason = container.why_it_is_no_program(f)
    if reason:
        raise LoadError(f"{name} {reason}")
    with container.opened(f) as archive:
        if not (archive and archive.graphs()):
            raise LoadError(f"{name} cannot be read, or holds no exported program")
        try:
            return _report(archive)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise LoadError(f"{name} is damaged, or of a later format: {error!r:.200}") from error


def _report(archive: Archive) -> FileReport:
    programs = {}
    needs_shim = False
    about = Json()
    for name, entry in archive.graphs().items():
        text = archive.read(entry, MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise ValueError(f"its graph is larger than {MOST_BYTES >> 20} MiB")
        graph = json.loads(text)
        kept = archive.record_of(name)
        signature = graph["graph_module"]["module_call_graph"][0]["signature"]
        needs_shim |= any(structures.needs_shim(signature[x]) for x in ("in_spec", "out_spec"))
        programs[name] = _interface(
            graph, record.from_file(kept) if kept else record.Record(None, None)
        )
        about = json.loads(kept) if kept else about
    writer = migration.writer_of(graph)
    schema = graph["schema_version"]
    release = ".".join(map(str, release_of(writer)))
    later = f"{release} and later"
    on_stock = release if release_of(writer) < (2, 6) else later
    is_recent = release_of(writer) > (2, 9)  # the archive has not changed since
    return FileReport(
        writer,
        f"{schema['major']}.{schema['minor']}",
        about.get("version", 1 if needs_shim else None),
        about.get("shim") and str(about["shim"]),
        needs_shim,
        f"{later}, and from 2.9 if its operators exist there" if is_recent else later,
        None if needs_shim else on_stock,
        programs,
    )


def _interface(graph: Json, kept: record.Record) -> Interface:
    module = graph["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    fields = _fields_of(module)
    args, kwargs = json.loads(signature["in_spec"])[1]["children_spec"]
    count = len(args["children_spec"])
    names = signature.get("forward_arg_names") or []
    known = kept.signature or stored_signature(names[:count])
    roots = argument_paths(known, count, tuple(json.loads(kwargs["context"])))
    trees = zip(args["children_spec"] + kwargs["children_spec"], roots, strict=True)
    input_paths = [path for tree, root in trees for path in _paths(tree, root, fields)]
    output_paths = list(_paths(json.loads(signature["out_spec"])[1], "output", fields))
    inputs = _values(module, "input", input_paths)
    outputs = _values(module, "output", output_paths)
    ranges = {symbol: _range(each) for symbol, each in graph["range_constraints"].items()}
    return in_users_names(inputs, outputs, ranges, kept)


def _values(module: Json, side: str, paths: list[str]) -> list[Value]:
    pairs = zip(paths, _arguments(module, side), strict=True)
    return [_value(path, argument, module["graph"]) for path, argument in pairs]


def _range(bounds: Json) -> Range:
    upper = bounds["max_val"]
    return bounds["min_val"], upper if upper and upper < 2**62 else None


def _fields_of(module: Json) -> dict[str, list[str]]:
    namedtuples = module.get("treespec_namedtuple_fields") or {}
    return {name: each["field_names"] for name, each in namedtuples.items()}


def _arguments(module: Json, side: str) -> Iterator[Json]:
    for spec in module["signature"][f"{side}_specs"]:
        user = spec.get(f"user_{side}")
        constant = spec.get("constant_input")
        if user:
            yield user["arg"]
        elif constant:
            yield constant["value"]


def _paths(node: Json, path: str, fields: dict[str, list[str]]) -> Iterator[str]:
    if node["type"] is None:
        yield path
        return
    children = node["children_spec"]
    context = node["context"]
    with contextlib.suppress(ValueError, TypeError):
        context = fields.get(context) or json.loads(context)
    if isinstance(context, dict):  # a defaultdict's, or a tuple in the shim's notation
        context = context.get("dict_context", context.get("tuple"))
    if isinstance(context, list) and len(context) == 2 and isinstance(context[0], list):
        context = context[0]  # a dataclass has its fields, then those that are None
    has_keys = isinstance(context, list) and len(context) == len(children)
    for place, child in enumerate(children):
        if has_keys and "dict" in node["type"].lower():
            step = f"[{context[place]!r}]"
        elif has_keys and all(isinstance(each, str) and each.isidentifier() for each in context):
            step = f".{context[place]}"
        else:
            step = f"[{place}]"
        yield from _paths(child, path + step, fields)


def _value(path: str, argument: Json, graph: Json) -> Value:
    ((kind, value),) = argument.items()
    if kind == "as_tensor":
        meta = graph["tensor_values"][value["name"]]
        dtype = _DTYPES.get(meta["dtype"], f"dtype {meta['dtype']}")
        return Value(path, dtype, list(map(_size, meta["sizes"])))
    if kind == "as_sym_int" and "as_name" in value:
        return Value(path, "int", [_size(graph["sym_int_values"][value["as_name"]])])
    return Value(path, "constant", value=repr(None if kind == "as_none" else value))


def _size(size: Json) -> int | str:
    if "as_int" in size:
        return int(size["as_int"])
    text = str(size["as_expr"]["expr_str"])[:10_000]
    with contextlib.suppress(SyntaxError, MemoryError):
        text = _as_text(ast.parse(text, mode="eval").body)
    return int(text) if text.isdigit() else text


def _as_text(node: ast.expr, *, inner: bool = False) -> str:
    """Turn `Mul(Integer(2), Symbol('s0'))` into `2*s0`, which a file up to 2.5 has already."""
    match node:
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=name)]):
            return str(name)
        case ast.Call(func=ast.Name(id="Integer"), args=[number]):
            return ast.unparse(number)
        case ast.Call(func=ast.Name(id=name), args=operands) if name in _INFIX:
            text = _INFIX[name].join(_as_text(each, inner=name != "Add") for each in operands)
            return f"({text})" if inner else text.replace("+ -", "- ")
        case ast.Call(func=ast.Name(id=name), args=operands):
            return f"{name}({', '.join(map(_as_text, operands))})"
    return ast.unparse(node).replace(" * ", "*")
