"""Rewrites what torchcaffe 0.1 pickled, which names classes that are gone.

Those are unpickled as stand-ins, and the whole is pickled again: a stand-in for a module then
writes the record that `torchcaffe.restore` takes. All else in the file passes through as it is.
"""

import ast
import pickle
import shutil
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from google.protobuf import text_format
from torch import Tensor, nn

from torchcaffe import Filler, Layer, Param, errors, optimize, restore
from torchcaffe.core.names import claim_name
from torchcaffe.errors import CaffeError, FormatError, UnsupportedError
from torchcaffe.formats import schema
from torchcaffe.formats.files import FilePath, replacing
from torchcaffe.formats.schema import Message
from torchcaffe.graph import Graph, Node
from torchcaffe.graph.crop_offsets import has_implicit_offset
from torchcaffe.module.keys import module_keys
from torchcaffe.module.model import selection_of
from torchcaffe.module.pickling import Record, layer_key, take_buffers, users_extra

_FORMAT = 2  # of the records that are written here
_STARTS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, 6))
_BEFORE_ZIP = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_Reduced = tuple[Any, ...]


def is_pickle(path: FilePath) -> bool:
    """Whether `torch.save` or `pickle` wrote it. Nothing is unpickled."""
    if _head(path).startswith(b"PK\x03\x04") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    return _head(path).startswith(_STARTS)


def upgrade_pickle(source: FilePath, output: FilePath) -> None:
    """This runs whatever code the file names."""
    head = _head(source)
    is_torchs = not head.startswith(_STARTS) or _BEFORE_ZIP in head
    with replacing(output) as temporary:
        try:
            if _rewrite(source, temporary, is_torchs):
                _read(temporary, is_torchs, pickle.Unpickler)  # it must open
            else:
                shutil.copyfile(source, temporary)
        except CaffeError as error:
            raise type(error)(f"{source}: {error}") from None
        except (ImportError, AttributeError, text_format.ParseError) as error:
            raise FormatError(
                f"{source}: it needs code that is not here ({error}); put that on PYTHONPATH. If "
                "it is in a script, call converters.upgrade from that script"
            ) from error
        except OSError:
            raise
        except Exception as error:  # unpickling can raise anything
            raise FormatError(
                f"{source}: this pickle is damaged, or holds what cannot be pickled again "
                f"({type(error).__name__}: {error})"
            ) from error


def _head(path: FilePath) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(32)


def _rewrite(source: FilePath, output: Path, is_torchs: bool) -> bool:
    """False, with nothing written, if the file names nothing of 0.1's."""
    unpickler = type("Unpickler", (_Unpickler,), {"stand_ins": {}, "nets": []})
    contents = _read(source, is_torchs, unpickler)
    if not vars(unpickler)["stand_ins"]:
        return False
    with output.open("wb") as file:
        for content in contents:
            (torch.save if is_torchs else pickle.dump)(content, file)
    return True


def _read(path: FilePath, is_torchs: bool, unpickler: type[pickle.Unpickler]) -> list[Any]:
    with Path(path).open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.serialization.SourceChangeWarning)
        if is_torchs:
            module = SimpleNamespace(__name__="pickle", Unpickler=unpickler, load=pickle.load)
            place = None if torch.cuda.is_available() else "cpu"
            return [torch.load(file, place, module, weights_only=False)]
        contents = []
        while file.peek(1):  # `pickle.dump` may have been called several times
            contents.append(unpickler(file).load())
        return contents


class _Unpickler(pickle.Unpickler):
    """Each file has a subclass of its own, for these two."""

    stand_ins: ClassVar[dict[str, type]]
    nets: ClassVar[list["_Definition"]]  # the definitions that it holds

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("torchcaffe.") or module == errors.__name__:
            return super().find_class(module, name)
        path = f"{module.removeprefix('torchcaffe.')}.{name}"
        if path not in self.stand_ins:
            base = _STAND_INS.get(path, _Old)
            self.stand_ins[path] = type(name, (base,), {"old_path": path, "old_nets": self.nets})
        return _UNCHANGED.get(path) or self.stand_ins[path]


def _blank(kind: type, input_names: Sequence[str]) -> object:
    return object.__new__(kind)


class _Old:
    """An object of 0.1's, with its attributes; or a tuple, list or call, with its `items`."""

    old_path: ClassVar[str]
    old_nets: ClassVar[list["_Definition"]]
    items: list[Any]

    def __new__(cls, *items: Any) -> Any:
        made = super().__new__(cls)
        made.items = list(items)
        return made

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __reduce__(self) -> _Reduced:
        raise UnsupportedError(
            f"it holds a torchcaffe.{self.old_path}, but only modules, their layers and optimized "
            "copies can be upgraded; save it again without that, in torchcaffe 0.1.0"
        )


class _Definition(_Old):
    def __init__(self, text: str, *fields: Any) -> None:
        self.message: Message = None
        self.old_nets.append(self)

    def net(self) -> Message:
        """Parsed late, as the user's classes bring their blocks with them."""
        if self.message is None:
            self.message = text_format.Parse(self.items[0], schema.text().NetParameter())
        return self.message


class _OldModule(nn.Module):
    old_nets: ClassVar[list[_Definition]]
    old_own: ClassVar[str]  # the attributes that were 0.1's, not torch's or the user's

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def forward(self, *inputs: Any) -> Any:
        """For whoever holds the bound method."""
        raise UnsupportedError("its own code calls a module of 0.1's while it is unpickled")

    def old_state(self) -> Record:
        own = self.old_own.split()
        return {name: value for name, value in vars(self).items() if name not in own}


class _Layer(_OldModule):
    old_own = "layer name _label _spec _fixed_training _in_place _late _params _checked _state"

    def __reduce__(self) -> _Reduced:
        state, spec = self.old_state(), self.old_spec()
        record = _layer_record(
            self["_label"].rpartition(": layer ")[0],
            spec,
            self["_checked"][0],
            [getattr(self, name) for name, _ in self["_params"]],
        )
        record |= {
            "training": self["_fixed_training"],
            "carried": tuple(self["_state"]),
            "extra": self.old_extra(),
        }
        if "_like" in state["_buffers"]:
            record |= take_buffers(state)
        if not record["extra"].keys() & {"instance", "params"}:
            self._require_same_settings(restore(record))
        return restore, (record,), state

    def old_spec(self) -> Message:
        """0.1 kept only BVLC's fields for a layer that is no fork's. Its net has the others."""
        spec = schema.text().LayerParameter.FromString(self["_spec"])
        spec.DiscardUnknownFields()
        nets = [old.net() for old in self.old_nets if self["_label"].startswith(old.items[1])]
        for stated in (x for net in nets for x in net.layer if x.name == spec.name):
            whole = schema.to_text(stated)
            for field in ("bottom", "loss_weight", "blobs"):  # a Split changes the first two
                whole.ClearField(field)
            whole.MergeFrom(type(whole)(bottom=spec.bottom, loss_weight=spec.loss_weight))
            whole.phase = spec.phase
            if schema.to_bvlc(whole).SerializePartialToString() == self["_spec"]:
                spec = whole
                break
        if isinstance(self["layer"], _Old):
            _settle(spec)
        return spec

    def old_extra(self) -> Record:
        layer = self["layer"]
        if isinstance(layer, Layer):
            params = [
                Param(n, shape, learned=n not in self["_buffers"]) for n, shape in self["_params"]
            ]
            return users_extra(layer, params)
        if "instance" in vars(layer):
            return {
                "instance": {n: x for n, x in vars(layer["instance"]).items() if not _is_old(x)}
            }
        if "_matrix" in vars(layer):
            return {"kept": {"matrix": layer["_matrix"]}}
        return {"kept": {}} if layer.old_path.endswith(".PythonProposal") else {}

    def _require_same_settings(self, made: Any) -> None:
        """A layer of ours is made again from its definition, which must say all that it knew."""
        now = made.layer.describe()
        changed = [
            name
            for name, value in vars(self["layer"]).items()
            if type(value) in (bool, int, float, str) and now.get(name, value) not in (value,)
            if value == value  # not NaN
        ]
        if changed or [(p.name, p.shape) for p in made.site.params] != self["_params"]:
            raise UnsupportedError(
                f"{self['_label']}: its {', '.join(changed) or 'shapes'} cannot be told from its "
                "definition; in torchcaffe 0.1.0, save the state_dict of the whole model instead"
            )


def _is_old(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_old, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Old)


def _settle(spec: Message) -> None:
    """Says what 0.1 did, where a definition that leaves it open is refused today."""
    if has_implicit_offset(spec):
        spec.crop_param.SetInParent()
    elif spec.type == "SmoothL1Loss":
        spec.ClearField("loss_param")
        spec.loss_param.normalization = "BATCH_SIZE"
    elif spec.type == "Upsample" and len(spec.bottom) == 1:
        spec.upsample_param.scale = spec.upsample_param.scale or 1


def _layer_record(
    source: str, spec: Message, bottom_shapes: Sequence[Any], tensors: Sequence[Tensor]
) -> Record:
    return {
        "format": _FORMAT,
        "source": source,
        "layer": text_format.MessageToString(spec),
        "bottom_shapes": [tuple(shape) for shape in bottom_shapes],
        "tensor_shapes": [tuple(tensor.shape) for tensor in tensors],
        "training": None,
        "carried": (),
        "extra": {},
    }


def _model_record(source: str, net: Message, extras: dict[Any, Record]) -> Record:
    return {
        "format": _FORMAT,
        "definition": text_format.MessageToString(net),
        "source": source,
        "text": "",
        "origins": [None] * len(net.layer),
        "unknown": [],
        "outputs": None,
        "input_shapes": {},
        "phase": "test",
        "level": 0,
        "stages": [],
        "allow_python": False,
        "files": [],
        "extras": extras,
    }


class _Model(_OldModule):
    old_own = "_source _sizes _selection _files _input_slots _output_slots _steps"

    def __reduce__(self) -> _Reduced:
        selection = vars(self["_selection"])
        definition = selection["definition"]
        _, source, text, origins, unknown = definition.items
        layers = [module for module in self.modules() if isinstance(module, _Layer)]
        extras = {layer_key(x.old_spec()): extra for x in layers if (extra := x.old_extra())}
        net = schema.to_text(definition.net())
        for spec in net.layer:
            if "class" not in extras.get(layer_key(spec), ()):
                _settle(spec)
        options = ("outputs", "input_shapes", "phase", "level", "stages", "allow_python")
        record = _model_record(source, net, extras) | {
            "text": text,
            "origins": origins,
            "unknown": [(x["line"], x["layer"], x["path"], x["text"]) for x in unknown],
            "files": [str(file) for file in self["_files"]],
            **{name: selection[name] for name in options},
        }
        return restore, (record,), self.old_state()


class _Optimized(_OldModule):
    old_own = """
        _source _sizes _inputs _outputs _steps _has_finite_weights _after_step _head _compiled
        _modules _buffers _non_persistent_buffers_set
    """

    def __reduce__(self) -> _Reduced:
        draft = _Draft(self)
        make = partial(optimize, compile="_compiled" in vars(self), dtype=draft.narrow)
        return make, (draft.model(),), self.old_state()


@dataclass
class _Pickled:
    """Unpickles as the module of that record, in eval mode."""

    record: Record
    state: Record

    def __reduce__(self) -> _Reduced:
        return restore, (self.record,), {**self.state, "training": False}


class _Draft:
    """The net that an optimized copy's kernels compute. The copy itself kept no definition."""

    def __init__(self, old: _Optimized) -> None:
        self._old, self._like = old, old["_buffers"]["_like"]
        self._net = schema.text().NetParameter()
        self._extras: dict[Any, Record] = {}
        self._children: dict[str, Any] = {}  # by key: a module, or a new layer's tensors
        self.narrow: torch.dtype | None = None

        self._taken = {*old["input_names"], *old["output_names"]}
        self._blobs = dict(zip(old["_inputs"], old["input_names"], strict=True))
        for name in old["input_names"]:
            shape = self._net.layer.add(type="Input", top=[name]).input_param.shape.add()
            shape.dim.extend(old["input_shapes"][name])
        for name, kernel, inputs, outputs, *_ in (step.items for step in old["_steps"]):
            tops = self._add_kernel(name, kernel, [self._blobs[v] for v in inputs], len(outputs))
            self._blobs.update(zip(outputs, tops, strict=True))

    def model(self) -> _Pickled:
        old, outputs = self._old, []
        results = [self._blobs[value] for value in old["_outputs"]]
        if unread := [
            x.name for x in _resolved(self._record())[0].outputs if x.name not in results
        ]:
            self._add("silence", "Silence", unread, 0)
        for name, blob in zip(old["output_names"], results, strict=True):
            spec = self._add(f"{name}_output", "Split", [blob])
            if name not in old["input_names"]:
                spec.top[0] = name
            outputs.append(spec.top[0])
        record = self._record()
        if outputs != sorted(outputs, key=str.encode):  # which is their order otherwise
            record["outputs"] = outputs
        graph, keys = _resolved(record)
        children = {key: self._child(node, key) for node in graph.nodes if (key := keys.get(node))}
        return _Pickled(record, {"_modules": children, "output_names": old["output_names"]})

    def _child(self, node: Node, key: str) -> Any:
        child = self._children[key]
        if isinstance(child, nn.Module):
            return child
        tensors = {
            param.name: nn.Parameter(
                x.to(self._like.dtype).reshape(param.shape).contiguous(), False
            )
            for param, x in zip(node.param_specs, child, strict=True)
        }
        source, values = self._old["_source"], list(tensors.values())
        record = _layer_record(source, node.message, node.bottom_shapes, values)
        return _Pickled(record, {"_parameters": tensors, "_buffers": {}})

    def _record(self) -> Record:
        return _model_record(self._old["_source"], self._net, self._extras)

    def _add(
        self,
        name: str,
        kind: str,
        bottoms: Sequence[str],
        top_count: int = 1,
        child: Any = (),
        **settings: Any,
    ) -> Message:
        spec = self._net.layer.add(name=name, type=kind, bottom=bottoms, **settings)
        while (key := module_keys([node := Node(spec, None)])[node]) in self._children:
            spec.name += "_"
        spec.top.extend(claim_name(spec.name, self._taken) for _ in range(top_count))
        self._children[key] = child
        return spec

    def _add_kernel(self, name: str, kernel: Any, bottoms: list[str], count: int) -> Sequence[str]:
        kind, inner = type(kernel).__name__, kernel["_modules"]
        if kind in ("MaxPool", "Remembered"):
            return self._add_kernel(name, *inner.values(), bottoms, count)  # type: ignore[call-arg]
        if kind == "Product":
            return self._add_product(name, kernel, bottoms)
        if kind == "Affine":
            terms = torch.broadcast_tensors(*kernel["_buffers"].values())
            axes = {"axis": 1} if terms[0].numel() > 1 else {"axis": 0, "num_axes": 0}
            settings = {"bias_term": True, **axes}
            return self._add(name, "Scale", bottoms, 1, terms, scale_param=settings).top
        if kind == "Overwritten":
            return self._add_reshaped(name, *bottoms)
        if isinstance(inner["module"], _Layer):
            return self._add_layer(inner["module"], bottoms, count)
        return self._add_users_module(name, inner["module"], bottoms, count)

    def _add_product(self, name: str, kernel: _Old, bottoms: list[str]) -> Sequence[str]:
        layer, tensors = kernel["layer"], [x for x in kernel["_buffers"].values() if x is not None]
        if tensors[0].dtype != self._like.dtype:
            self.narrow = tensors[0].dtype
        kind, block = "InnerProduct", "inner_product_param"
        settings = {"num_output": layer["num_output"], "bias_term": len(tensors) > 1}
        if "geometry" in vars(layer):
            kind = "Deconvolution" if type(layer).__name__ == "Deconvolution" else "Convolution"
            fields = ("kernel_size", "stride", "pad", "dilation")
            settings |= dict(
                zip(fields, layer["geometry"].items, strict=True), group=layer["group"]
            )
            block = "convolution_param"
        tops = self._add(name, kind, bottoms[:1], 1, tensors, **{block: settings}).top
        if kernel["residual"]:
            label = kernel["residual"]["_label"].rpartition(": layer ")[2]
            own_name = ast.literal_eval(label.removesuffix(" (Eltwise)"))
            tops = self._add(own_name, "Eltwise", [*tops, bottoms[1]]).top
        if activation := kernel["activation"]:
            kind, slope = (
                type(activation).__name__,
                {"negative_slope": activation["negative_slope"]},
            )
            settings = {f"{kind.lower()}_param": slope}
            tops = self._add(f"{name}_{kind.lower()}", kind, tops, **settings).top
        return tops

    def _add_reshaped(self, name: str, like: str, values: str) -> Sequence[str]:
        """Those values in that blob's shape: they are added, in place, to a flat view of zeros."""
        zeros = self._add(f"{name}_view", "Power", [like], power_param={"scale": 0}).top
        flat = [
            self._add(f"{name}_flat", "Reshape", [x], reshape_param={"shape": {"dim": [-1]}}).top[0]
            for x in (zeros[0], values)
        ]
        self._add(f"{name}_write", "Bias", flat, 0, bias_param={"axis": 0}).top.append(flat[0])
        return zeros

    def _add_layer(self, module: _Layer, bottoms: list[str], count: int) -> Sequence[str]:
        own, extra = module.old_spec(), module.old_extra()
        # A Python layer may rely on working in place, so it gets copies to work in.
        in_place = module["_in_place"] if "instance" in extra else ()
        for index in in_place:
            bottoms[index] = self._add(f"{own.name}_copy", "Power", [bottoms[index]]).top[0]
        spec = self._add(own.name, own.type, bottoms, count, module)
        for index in in_place:
            spec.top[index] = bottoms[index]
        for field in "name bottom top param include exclude loss_weight propagate_down".split():  # noqa: SIM905
            own.ClearField(field)
        spec.MergeFrom(own)
        if extra:
            self._extras[layer_key(spec)] = extra
        return spec.top

    def _add_users_module(
        self, name: str, module: nn.Module, bottoms: list[str], count: int
    ) -> Sequence[str]:
        """Only running it tells its tops' shapes. A copy runs, as that may change it."""
        shapes = {blob.name: blob.shape for blob in _resolved(self._record())[0].blobs}
        with torch.no_grad():
            tops = pickle.loads(pickle.dumps(module))(
                *(self._like.new_zeros(shapes[x]) for x in bottoms)
            )
        spec = self._add(name, type(module).__name__, bottoms, count, module)
        found = [tuple(top.shape) for top in ([tops] if isinstance(tops, Tensor) else tops)]
        self._extras[layer_key(spec)] = {"top_shapes": found}
        return spec.top


def _resolved(record: Record) -> tuple[Graph, dict[Node, str]]:
    model: Any = restore(record)
    return selection_of(model).resolve()


_UNCHANGED = {"fillers.Filler": Filler, "layers.base.Param": Param, "module.calling._blank": _blank}
_STAND_INS = {
    "formats.prototxt._unpickle": _Definition,
    "module.layer.LayerModule": _Layer,
    "module.model.CaffeModule": _Model,
    "inference.model.OptimizedModule": _Optimized,
    "inference.compiled.CompiledModule": _Optimized,
}
