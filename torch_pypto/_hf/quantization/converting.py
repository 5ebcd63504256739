"""Quantises a checkpoint into another, a projection at a time, without building the model."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.activations import ACT2CLS

from ..._ops.weights import FLOAT, INT4, Weight
from ..architecture import skeleton_of
from . import experts, importance, rounding, writing
from .arranging import arrange
from .loading import Source
from .modules import QuantizedExperts
from .quantizing import check_is_finite, checked_twin, choose
from .readers import Checkpoint, Scheme, open_checkpoint
from .readers.files import read_json
from .readers.projections import ALL
from .shard_files import Shards
from .towers import as_the_model_has_it

_LARGEST_SHARD = 2 * 10**9  # bytes
_CHUNK_ELEMENTS = 1 << 22  # that are read at once
_HEAD = "lm_head.weight"
_GENERATION_CONFIG = "generation_config.json"
_NO_CODES = SimpleNamespace(read=lambda *_: ())  # the reader of a checkpoint in floating point


def _skeleton(name: str, trust_remote_code: bool) -> Any:
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    vars(config.get_text_config()).pop("expert_dtype", None)
    if (activation := getattr(config.get_text_config(), "hidden_act", "silu")) not in ACT2CLS:
        raise ValueError(f"{name} has hidden_act {activation!r}, unknown to transformers")
    return skeleton_of(config, trust_remote_code=trust_remote_code)


def _plain(source: Source, skeleton: Any) -> Checkpoint:
    """As transformers reads it: a decoder's tensors may lack their prefix, and others are left."""
    source.download()
    config = source.find("config.json")
    assert config is not None
    checkpoint = open_checkpoint(config.parent, Scheme(_NO_CODES, {}, read_json(config)))
    checkpoint = as_the_model_has_it(checkpoint, skeleton)
    known = {*skeleton.state_dict(), *(f"{name}.weight" for name in writing.matrices(skeleton))}
    tensors = {}
    for name, stored in checkpoint.tensors.items():
        tensors[f"model.{name}" if f"model.{name}" in known else name] = stored
    if others := tensors.keys() - known:
        text = f"{len(others)} tensors, such as {min(others)}, are no part of the model"
        warnings.warn(f"{text} and are left out", stacklevel=1)
    return checkpoint._replace(tensors={n: x for n, x in tensors.items() if n in known})


class Conversion:
    """Making one checks all that can be checked without reading the weights."""

    def __init__(
        self,
        name: str,
        target: Path,
        *,
        bits: int,
        skip: Iterable[str],
        lm_head: bool,
        dtype: torch.dtype | None,
        trust_remote_code: bool,
    ) -> None:
        self._format, self._skeleton = (
            rounding.format_with(bits),
            _skeleton(name, trust_remote_code),
        )
        skeleton, config = self._skeleton, self._skeleton.config
        self._formats = {
            f"{owner}.{weight}": self._format
            for owner, module in choose(skeleton, skip, lm_head).items()
            for weight in checked_twin(owner, module, self._format).WEIGHTS
        }
        self._dtype: torch.dtype = dtype or config.dtype or torch.bfloat16
        self._check_has_room(target)  # before a download, too

        source = Source(name, {})
        coded = source.open()
        self._checkpoint = (
            as_the_model_has_it(coded, skeleton) if coded else _plain(source, skeleton)
        )
        self._floats, quantized, biased = arrange(self._checkpoint, skeleton, None)
        self._checkpoint.check_scales()
        if biased:
            raise writing.added_bias(f"{biased[0]}.bias")
        held = {f"{n}.{weight}": x for n, each in quantized.items() for weight, x in each.items()}
        self._floats |= {name: each.matrix() for name, each in held.items()}
        self._kept = {
            name: each
            for name, each in held.items()
            if each.first.format is self._format and not each.has_order
        }
        self._formats |= dict.fromkeys(self._kept, self._format)
        names = {module: name for name, module in skeleton.named_modules()}
        embedding = f"{names[skeleton.get_input_embeddings()]}.weight"
        if config.tie_word_embeddings:
            if _HEAD in self._floats:  # which is then the only one of the two
                self._floats[embedding] = self._floats.pop(_HEAD)
            if lm_head:
                self._floats[_HEAD], config.tie_word_embeddings = self._floats[embedding], False
        self._dtype = config.dtype = dtype or config.dtype or self._floats[embedding].dtype
        self._check_has_room(target)

    @property
    def projections(self) -> int:
        """How many modules are quantised. A layer's experts are one."""
        return len({name.rpartition(".")[0] for name in self._formats})

    def _float_dtype(self, name: str) -> torch.dtype:
        kinds = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
        parts = (part for kind in kinds for part in getattr(self._skeleton, kind, None) or ())
        return torch.float32 if any(part in name for part in parts) else self._dtype

    def _dtype_of(self, name: str) -> torch.dtype:
        """What transformers keeps in fp32 is stored as it was."""
        stored = self._floats[name].dtype
        is_cast = stored.is_floating_point and self._float_dtype(name) == self._dtype
        return self._dtype if is_cast else stored

    def size(self) -> int:
        """About how many bytes the weights will take."""
        total = 0
        for name, like in self._skeleton.state_dict().items():
            if name in self._formats:
                tensors = rounding.blank(like, self._format, self._dtype)[1:-1]
                total += sum(each.nbytes for each in tensors if each is not None)
            elif name != _HEAD or not self._skeleton.config.tie_word_embeddings:
                dtype = self._float_dtype(name) if like.is_floating_point() else like.dtype
                total += like.numel() * dtype.itemsize
        return total

    def _check_has_room(self, target: Path) -> None:
        if (free := shutil.disk_usage(target).free) < (needed := self.size()):
            raise OSError(
                f"{target} needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free"
            )

    def _read(self, name: str, rows: slice) -> Tensor:
        """Codes stay in fp32, so that they are rounded only once."""
        lazy = self._floats[name]
        part = lazy.read(rows, *[ALL] * (len(lazy.shape) - 1))
        is_decoded = name in self._formats and bool(self._checkpoint.projections)
        return part if is_decoded else part.to(self._dtype_of(name))

    def _encoded(self, name: str, rows: slice, inputs: Tensor | None) -> Weight:
        part = self._read(name, rows)
        if name not in self._formats:
            return Weight(FLOAT, part)
        check_is_finite(name.rpartition(".")[0], part)
        return rounding.encode(part, self._format, self._dtype, inputs)

    def _whole(self, name: str, inputs: Tensor | None) -> Weight:
        rows, *rest = self._floats[name].shape
        step = max(_CHUNK_ELEMENTS // torch.Size(rest).numel(), 1)
        first = self._encoded(name, slice(0, step), inputs)
        whole = first.map(lambda tensor: tensor.new_empty(rows, *tensor.shape[1:]))
        for start in range(0, rows, step):
            place = slice(start, start + step)
            part = self._encoded(name, place, inputs) if start else first
            for into, tensor in zip(whole[1:-1], part[1:-1], strict=True):
                if into is not None and tensor is not None:
                    into[place] = tensor
        return whole

    def _weights(self, name: str, inputs: Tensor | None) -> Iterator[tuple[str, Weight]]:
        """By the name of a tensor in floating point, with each expert's apart."""
        owner, _, last = name.rpartition(".")
        is_stack = last in QuantizedExperts.WEIGHTS
        stack = experts.stacks(owner, self._floats[name].shape[0])[last] if is_stack else []
        for index, names in enumerate([[f"{x}.weight" for x in ns] for ns in stack] or [[name]]):
            if name in self._kept:
                parts = self._kept[name].experts[index]
                yield from zip(names, (part.read() for part in parts), strict=True)
            elif is_stack:
                one = self._encoded(name, slice(index, index + 1), inputs)
                yield from writing.split(names, one.map(lambda tensor: tensor[0]))
            else:
                yield name, self._whole(name, inputs)

    def _shard_limit(self) -> int:
        """A machine that can load the source has room for one of its shards."""
        files = self._checkpoint.folder.glob("*.safetensors")
        return min(max(path.stat().st_size for path in files), _LARGEST_SHARD)

    @torch.no_grad()
    def write(self, folder: Path, progress: Callable[[int], object]) -> None:
        """`progress` is told how many more bytes are done."""
        skeleton, inputs, schemes = self._skeleton, {}, {}
        if self._format is INT4:
            inputs = importance.estimate(
                skeleton, lambda n, x: self._read(f"{n}.weight", x).float()
            )
        shards = Shards(folder, self._shard_limit())
        for name in (name for name in skeleton.state_dict() if name in self._floats):
            for each, weight in self._weights(name, inputs.get(name)):
                before, module = shards.bytes, each.removesuffix(".weight")
                if weight.format is FLOAT:
                    shards.add({each: weight.values})
                else:
                    schemes[module] = writing.scheme_of(weight)
                    shards.add(writing.stored(module, weight))
                progress(shards.bytes - before)
        shards.finish()

        skeleton.config.architectures = [type(skeleton).__name__]
        skeleton.config.save_pretrained(folder)
        writing.describe(folder, schemes, writing.matrices(skeleton))
        if (given := self._checkpoint.folder / _GENERATION_CONFIG).exists():
            shutil.copyfile(given, folder / _GENERATION_CONFIG)
        else:
            skeleton.generation_config.save_pretrained(folder)
