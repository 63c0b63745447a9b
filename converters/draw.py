"""Draws a net with its shapes, through Graphviz."""

import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from torchcaffe.core.shapes import brief
from torchcaffe.errors import ConversionError, UsageError
from torchcaffe.formats.dot import dot_string
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing
from torchcaffe.graph import DefinitionLike, Graph, GraphBlob, Node
from torchcaffe.graph.dialects import settle
from torchcaffe.layers import Source
from torchcaffe.module.selection import Selection

from .weights import NetOptions

_FORMATS = {".dot": None, ".gv": None, ".svg": "svg", ".png": "png", ".pdf": "pdf"}
_MAX_PIXELS = 30_000  # Graphviz cannot draw a larger PNG


def draw(
    prototxt: DefinitionLike,
    output: FilePath,
    *,
    rankdir: str = "TB",
    fork_options: Iterable[str] = (),
    **options: Unpack[NetOptions],
) -> None:
    """Write a picture of a net, as .svg, .png, .pdf or .dot. Unsupported layers are drawn too."""
    suffix = Path(output).suffix.lower()
    if suffix not in _FORMATS:
        raise UsageError(f"{output}: the extension picks the format; use {', '.join(_FORMATS)}")
    if rankdir not in ("TB", "BT", "LR", "RL"):
        raise UsageError(f"rankdir must be TB, BT, LR or RL, not {rankdir!r}")
    selection = replace(
        Selection.of(settle(prototxt, None, fork_options)[0], **options), allow_python=False
    )
    refuse_overwriting(output, [selection.source])
    content = _dot(selection.resolve()[0], rankdir).encode()
    if picture_format := _FORMATS[suffix]:
        content = _render(content, picture_format, output)
    with replacing(output) as temporary:
        temporary.write_bytes(content)


def _dot(graph: Graph, rankdir: str) -> str:
    lines = [
        f"digraph net {{ rankdir={rankdir}; ranksep=0.3;",
        'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];',
        'edge [fontname="Helvetica", fontsize=9, color="#555555"];',
    ]
    makers: dict[GraphBlob, tuple[int, str]] = {}  # the box that last wrote it, and its caption
    for number, node in enumerate(graph.nodes):
        if node.inserted:
            makers.update(dict.fromkeys(node.tops, makers[node.bottoms[0]]))
            continue
        lines.append(
            f'n{number} [label={dot_string(*_caption(node))}, fillcolor="{_colour(node)}"];'
        )
        for maker, caption in (makers[bottom] for bottom in node.bottoms if bottom in makers):
            lines.append(f"n{maker} -> n{number} [label={caption}];")
        for index, top in enumerate(node.tops):
            shape = node.top_shapes[index] if node.ready else graph.input_shapes.get(top.name)
            makers[top] = number, dot_string(f" {top.name}", f" {brief(shape)}")
    for index, blob in enumerate(graph.outputs):
        maker, caption = makers[blob]
        lines.append(f'out{index} [label={caption}, shape=ellipse, fillcolor="white"];')
        lines.append(f"n{maker} -> out{index};")
    return "\n".join([*lines, "}\n"])


def _caption(node: Node) -> list[str]:
    settings = node.layer.describe() if node.ready else {}
    shown = [
        f"{name} {brief(value)}" if isinstance(value, tuple) else str(value)
        for name, value in settings.items()
        if name in ("pool", "operation", "kernel", "stride")
    ]
    return [node.name, " ".join([node.type, *shown])]


def _colour(node: Node) -> str:
    if node.problems:
        return "#f8c8c8"
    if isinstance(node.layer, Source):
        return "#e4e4e4"
    return "#ffe9b0" if node.layer.is_loss else "#c9def5" if node.params else "#dcf0d8"


def _render(dot: bytes, picture_format: str, output: FilePath) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise UsageError(
            f"{output}: pictures need Graphviz's `dot`; install it, or write a .dot file"
        )
    limit = [f"-Gsize={_MAX_PIXELS // 96}"] if picture_format == "png" else []
    command = [program, f"-T{picture_format}", *limit]
    done = subprocess.run(command, input=dot, capture_output=True, check=False)
    if done.returncode:
        raise ConversionError(f"{output}: Graphviz failed: {done.stderr.decode(errors='replace')}")
    return done.stdout
