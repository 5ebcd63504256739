"""Whether code is what its package's files define, and what that code reads.

A function is compared with the code in its module's file, so it does not matter whether it was
replaced before or after this package was imported.
"""

import dis
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .._host import Watch
from .._runtime.errors import DeclinedError, Reason
from . import compat

_PACKAGES = ("transformers", "torch", "torch_pypto", "peft", *sys.stdlib_module_names)
# Their decorators leave a result as it is. `kernels` holds what it substitutes on each instance.
_DECORATORS = ("transformers.", "torch.utils._contextlib", "kernels.")
# The functions that are followed into what they call. The others are only checked themselves.
_FOLLOWED = (
    "transformers.models.",
    "transformers.activations",
    "transformers.cache_utils",
    "transformers.integrations.eager_paged",
    "transformers.integrations.moe",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
    "torch.nn.modules.",
    "peft.tuners.lora.layer",
    "peft.tuners.tuners_utils",
    "torch_pypto._hf.quantization.modules",
)
# The homes of things that are callable without being functions.
_OPAQUE = ("typing", "torch._ops", "torch._library.custom_ops")
_CALLING = ("__call__", "_call_impl", "_wrapped_call_impl", "__getattr__", "__getattribute__")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@cache
def _defined(module: str) -> dict[str, list[CodeType]]:
    """The functions and classes in a module's file, by their qualified names."""
    loader: Any = getattr(getattr(sys.modules.get(module), "__spec__", None), "loader", None)
    is_known = _is_trusted(module) or module.startswith(_DECORATORS)
    whole = loader.get_code(module) if is_known and hasattr(loader, "get_code") else None
    found: dict[str, list[CodeType]] = {}
    for code in _nested(whole) if whole else ():
        found.setdefault(code.co_qualname, []).append(code)
    return found


@cache
def _loads(code: CodeType) -> set[tuple[str, ...]]:
    """Each global and the attributes taken from it in turn. The first parameter is "self"."""
    first, chains = code.co_varnames[0] if code.co_argcount else None, list[list[str]]()
    for each in _nested(code):
        chain: list[str] = []
        for step in dis.get_instructions(each):
            # One instruction may store and load, or load twice. The last name is what counts.
            name = (
                step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
            )
            is_local = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(name)
            elif step.opname == "LOAD_GLOBAL" or (is_local and name == first):
                chains.append(chain := ["self" if is_local else name])
            elif step.opname != "EXTENDED_ARG":
                chain = []
    return set(map(tuple, chains))


def _home(function: FunctionType) -> str:
    """Unlike `__module__`, this is not copied by `functools.wraps`."""
    return function.__globals__.get("__name__", "")


def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0].lstrip("_") in _PACKAGES or module in _PACKAGES


def _inner(function: FunctionType) -> FunctionType | None:
    """What a decorator's wrapper calls."""
    inner = getattr(function, "__wrapped__", None)
    return inner if _home(function).startswith(_DECORATORS) else None


def has_own_forward(module: nn.Module) -> bool:
    """Whether its `forward` is its class's. Undoing a wrapper often leaves that on the instance."""
    forward = vars(module).get("forward")
    return forward is None or forward == type(module).forward.__get__(module)


def kernel_function(module: nn.Module) -> Any:
    """The function that `kernels` has made this module of, unless a kernel has taken its place."""
    forward = type(module).forward
    is_wrapper = isinstance(forward, FunctionType) and _home(forward).startswith("kernels.")
    is_hooked = module._forward_hooks or module._forward_pre_hooks
    if not is_wrapper or is_hooked or not has_own_forward(module):
        return None
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else None


class Code:
    """All that can run from some functions, or from methods of the class `kind`.

    `attributes` are those that it reads of its instance, with "config.x" for that of its config.
    `words` are its parameters and strings: a keyword argument that is none of them is not read.
    `replaced` names something in it that is not its package's own.
    """

    def __init__(self, kind: type | None) -> None:
        self.kind, self.watch = kind, Watch()
        self.attributes, self.methods, self.words = set[str](), set[str](), set[str]()
        self.replaced: str | None = None
        self._seen: set[Any] = set()
        for base in () if kind is None else kind.__mro__[:-1]:
            self.watch.contents(base)

    def check(self) -> "Code":
        if self.replaced is not None:
            raise DeclinedError(
                Reason.MODULE,
                f"{self.replaced} was replaced, and the ops compute only the original: "
                "undo that, or keep it unfused",
            )
        return self

    def _refuse(self, name: str) -> None:
        self.replaced = self.replaced or name

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def add_class(self, kind: type, methods: tuple[str, ...]) -> None:
        for name in (*methods, *(_CALLING if issubclass(kind, nn.Module) else ())):
            self._add_attribute(name)

    def _add_attribute(self, name: str) -> None:
        assert self.kind is not None
        owner = next((base for base in self.kind.__mro__ if name in vars(base)), None)
        member = None if owner is None else vars(owner)[name]
        member = member.fget if isinstance(member, property) else member
        member = getattr(member, "__func__", member)
        if owner is object or not self._is_new("self", name):
            return
        if owner is None or not (callable(member) or hasattr(member, "__get__")):
            if name not in _CALLING:
                self.attributes.add(name)
            return
        self.methods.add(name)
        label = f"{self.kind.__name__}.{name}"
        # A subclass that adds nothing may be given a wrapper of the method that it inherits.
        homes = [(base.__module__, f"{base.__qualname__}.{name}") for base in owner.__mro__]
        homes = [home for home in homes if home[1] in _defined(home[0])]
        if owner is nn.Module and name == "__call__":
            homes = [(owner.__module__, "Module._wrapped_call_impl")]
        elif not homes and name == "_apply_gate":  # a decorator gives it to experts that have none
            homes = [("transformers.integrations.moe", "_default_apply_gate")]
        if not homes:
            return self._refuse(label)
        self.add_function(member, *homes[0], label, is_method=owner is not nn.Module)

    def add_function(
        self, function: Any, home: str | None, name: str, label: str, is_method: bool = False
    ) -> None:
        """It must be the function `name` of the module `home`, or of any that is trusted."""
        while True:
            if not isinstance(function, FunctionType):
                return self._refuse(label)
            if _home(function).startswith("torch_npu."):  # its ports of torch's own functions
                return None
            code, inner = function.__code__, _inner(function)
            self.watch.function(function)
            if code not in _defined(_home(function)).get(code.co_qualname, ()):
                return self._refuse(label)
            if code.co_qualname == name or inner is None:
                break
            function = inner
        if code.co_qualname != name or _home(function) != (home or _home(function)):
            return self._refuse(label)
        if not _is_trusted(_home(function)):
            return self._refuse(label)
        is_calling = name.startswith("Module.")
        if _home(function).startswith(_FOLLOWED) and not is_calling and self._is_new(function):
            self._follow(function, is_method)

    def _follow(self, function: FunctionType, is_method: bool) -> None:
        code = function.__code__
        self.words.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        for each in _nested(code):
            self.words.update(word for word in each.co_consts if isinstance(word, str))
        for first, *rest in sorted(_loads(code)):
            if first != "self":
                self._add_global(function.__globals__, first, rest)
            elif is_method and rest:
                self._add_attribute(rest[0])
                if rest[0] == "config" and rest[1:]:
                    self.attributes.add(f"config.{rest[1]}")

    def _add_global(self, scope: dict[str, Any], name: str, rest: list[str]) -> None:
        value, home = scope.get(name), scope["__name__"]
        label = f"{home.rpartition('.')[2]}.{name}"
        if is_new := self._is_new(home, name):
            self.watch.entry(scope, name)
        if value is warnings:  # its functions are often wrapped, and change no result
            return
        if isinstance(value, ModuleType):
            if rest and _is_trusted(value.__name__) and type(value).__module__ not in _OPAQUE:
                self._add_global(vars(value), rest[0], rest[1:])
        elif is_new and (callable(value) or (name in _defined(home) and value is not None)):
            self._add_callable(value, home, name, label)

    def _add_callable(self, value: Any, scope: str, name: str, label: str) -> None:
        if isinstance(value, nn.Module):
            self.watch.module(value)
            value = kernel_function(value)
        while type(value).__name__ == "_lru_cache_wrapper":
            value = value.__wrapped__
        is_local = name in _defined(scope)
        if isinstance(value, FunctionType) and scope.startswith("transformers."):
            own = compat.ALIASES.get(name, name)
            self.add_function(value, scope if is_local else None, own, label)
        elif isinstance(value, FunctionType):  # torch makes some of its functions in others
            home, qualified = _home(value), value.__code__.co_qualname
            if value.__name__ != name and not home.startswith("torch_npu."):
                self._refuse(label)
            self.add_function(value, home, qualified, label)
        else:
            origin = getattr(value, "__module__", None) or type(value).__module__
            names = name, label.replace(".", "_")  # torch.linalg's carry its name
            is_builtin = isinstance(value, BuiltinFunctionType) and value.__name__ in names
            is_type = isinstance(value, type) or type(value).__module__ in _OPAQUE
            if not _is_trusted(origin) or not (is_type or (is_builtin and not is_local)):
                self._refuse(label)


_known: dict[Any, Code] = {}


def of_class(kind: type, *methods: str) -> Code:
    """What runs when these methods are called."""
    code = _known.get((kind, methods))
    if code is None or not code.watch.is_unchanged:
        code = Code(kind)
        code.add_class(kind, methods)
        if _is_trusted(kind.__module__):  # others may be made and dropped without end
            _known[kind, methods] = code
    return code


def of_function(function: Any, home: str, name: str, label: str, kind: type | None = None) -> Code:
    """What runs when `function` is called. With a `kind`, its first argument is one of those."""
    key = home, name, label, kind, function if isinstance(function, FunctionType) else None
    code = _known.get(key)
    if code is None or not code.watch.is_unchanged:
        code = Code(kind)
        code.add_function(function, home, name, label, is_method=kind is not None)
        if code.replaced is None:
            _known[key] = code
    return code
