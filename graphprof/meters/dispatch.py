"""See every op that torch executes on one thread. torch's private dispatch names live here and in `kernels`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphprof.meters.costs import rules, traffic
from graphprof.meters.costs.kernels import composite_exceptions, has_kernel
from graphprof.patching.process import Shared, Undo, when_imported

_C: Any = torch._C
_Key = _C.DispatchKey
push_mode, pop_mode = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack


def _key_set(names: str) -> torch.DispatchKeySet:
    return reduce(lambda a, b: a | b, (_C.DispatchKeySet(_C._parse_dispatch_key(n)) for n in names.split()))


_ONCE_ONLY = ("AutocastCPU", "AutocastCUDA", "AutocastMPS", "AutocastXPU", "ADInplaceOrView")
_KERNEL_KEYS = _key_set(" ".join(_ONCE_ONLY) + " Conjugate Negative ZeroTensor")
# Reached through cdist and pinverse, which turn autocast off where a mode cannot see it.
_FULL_PRECISION = ("_euclidean_dist", "linalg_pinv")
# Frequent kernels that call nothing which _KERNEL_KEYS would alter, so they skip restoring them.
_SELF_CONTAINED = rules.names("""addmm mm bmm convolution cat _to_copy copy_ empty embedding mean _softmax
    native_batch_norm native_layer_norm max_pool2d_with_indices""")
_CONTROL_FLOW = rules.names("""cond while_loop while_loop_stack_output map_impl scan associative_scan
    invoke_subgraph hints_wrapper strict_mode""")
_UNINITIALIZED = rules.names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_SELF_COMPILING = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")


class Op:
    """What is known of one overload. FLOPs are twice the first result of `rule` plus the second."""

    __slots__ = (
        "_composite", "_func", "_own_kernels", "_restored", "_run",
        "allocates", "is_attention", "is_free", "is_view", "leaves_unwritten", "name", "operands", "rule",
        "traffic", "writes",
    )  # fmt: skip
    name: str
    is_view: bool
    allocates: bool
    is_attention: bool
    is_free: bool
    leaves_unwritten: bool  # It only allocates.
    operands: int | None  # How many of the first arguments may hold tensors that it uses.
    rule: rules.Rule | None
    traffic: traffic.Traffic | None  # Gives the bytes that a call moved.
    writes: list[tuple[int, str]]  # The position and name of each argument that it may change.

    def __init__(self, func: Any) -> None:
        self._func = func
        self._run = getattr(func, "_op", func)
        self._composite = False
        self._own_kernels: list[torch.DispatchKey] = []
        self._restored: Any = None
        if isinstance(func, torch._ops.HigherOrderOperator):
            self.name, self.is_view, self.allocates = f"higher_order.{func.name()}", False, True
            self.operands, self.writes = None, []
        else:
            self.name = rules.short_name(func._schema.name)
            # torch.tensor() builds its result out of sight and announces it through lift_fresh.
            fresh = self.name == "lift_fresh"
            self.is_view = not fresh and (func.is_view or rules.only_looks(self.name))
            places = [at + 1 for at, arg in enumerate(func._schema.arguments) if "Tensor" in str(arg.type)]
            self.operands = 1 if self.is_view else max(places, default=0)
            self.writes = [
                (at, arg.name)
                for at, arg in enumerate(func._schema.arguments)
                # The schemas of batch norm do not admit that it updates its statistics.
                if (arg.alias_info and arg.alias_info.is_write) or arg.name in ("running_mean", "running_var")
            ]
            aliases = any(result.alias_info for result in func._schema.returns)
            self.allocates = fresh or not (self.is_view or aliases or not func._schema.returns)
            self._read_kernels()
        self.leaves_unwritten = self.name in _UNINITIALIZED
        self.is_attention = rules.is_attention(self.name)
        self.traffic = None if self.is_view else traffic.find(self.name, getattr(func, "_schema", None))
        self._find_rule()

    def __repr__(self) -> str:
        return f"Op({self.name})"

    def _read_kernels(self) -> None:
        if (exceptions := composite_exceptions(self._func)) is not None:
            self._composite, self._own_kernels = True, list(map(_C._parse_dispatch_key, exceptions))
        elif self.is_view or self.name in _SELF_CONTAINED or torch.Tag.pointwise in self._func.tags:
            return
        # An op's own autocast or view kernel has run by now, and it turns its key off for what follows.
        spent = [key for key in _ONCE_ONLY if has_kernel(self._func, key) or self.name in _FULL_PRECISION]
        self._restored = _KERNEL_KEYS - _key_set(" ".join(spent)) if spent else _KERNEL_KEYS

    def _find_rule(self) -> None:
        self.is_free, self.rule = rules.find(self.name, getattr(self._func, "_schema", None), self.is_view)

    def _decomposes(self, args: tuple[object, ...]) -> bool:
        for arg in args if self._own_kernels else ():
            if isinstance(arg, torch.Tensor):
                keys = _C._dispatch_keys(arg)
                return not any(map(keys.has, self._own_kernels))
        return True


OnOp = Callable[[Op, tuple[object, ...], dict[str, object], object], None]
_OPS: dict[int, Op] = {}  # By id, as an overload hashes in Python. The Op keeps its overload alive.
before_write: list[Callable[[Any], None]] = []  # Each is given every argument that a watched op is about to change.


def op_of(func: Any) -> Op:
    return _OPS.get(id(func)) or _OPS.setdefault(id(func), Op(func))


def _refresh_rules() -> None:
    for op in list(_OPS.values()):
        op._find_rule()


rules.listeners.append(_refresh_rules)


def _is_faking() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


class Watcher(TorchDispatchMode):
    """Pushed on the thread's stack directly, because `with mode:` saves and restores process globals."""

    supports_higher_order_operators = True

    def __init__(self, on_op: OnOp) -> None:
        super().__init__()
        self.on_op = on_op
        self.began_faking = _is_faking()
        self.enclosing_keys: Any = None  # The keys excluded in the composite op now being decomposed.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports dynamo, which takes seconds, and wraps every op.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or dynamo would refuse the compiles that _ThreadStance lets through.

    def when_unwatched(self) -> TorchDispatchMode | None:
        """What takes its place inside `unwatched`."""
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = _OPS.get(id(func)) or op_of(func)  # This saves a call for each op.
        kwargs = kwargs or {}
        if types:
            if _is_faking() and not self.began_faking:
                return func(*args, **kwargs)  # torch is inferring shapes; nothing is computed.
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                return NotImplemented  # The wrapper unpacks itself, and its real ops come back here.
        for at, name in op.writes:
            for listener in before_write:
                listener(args[at] if at < len(args) else kwargs.get(name))
        if op._restored is not None:
            excluded = self._excluded_keys(op)
            if op._composite and op._decomposes(args):
                return self._decompose(func, excluded, args, kwargs)
            with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
                out = op._run(*args, **kwargs)
        elif op._run is func and func.name() in _CONTROL_FLOW:
            return func(*(partial(self._watched, a) if callable(a) else a for a in args), **kwargs)
        else:
            out = op._run(*args, **kwargs)
        self.on_op(op, args, kwargs, out)
        return out

    def _excluded_keys(self, op: Op) -> torch.DispatchKeySet:
        """torch turns autocast and lazy conjugation off in a mode, but an op's inner ops need them."""
        before = self.enclosing_keys
        if before is None:
            with _C._RestorePythonTLSSnapshot():
                before = _C._dispatch_tls_local_exclude_set()
        return _C._dispatch_tls_local_exclude_set() - (op._restored - before)

    def _decompose(self, func: Any, excluded: torch.DispatchKeySet, args: Any, kwargs: Any) -> Any:
        """Run the C++ kernel that autograd would have run; `func.decompose` prefers Python look-alikes."""
        enclosing, self.enclosing_keys = self.enclosing_keys, excluded
        push_mode(self)
        try:
            with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
                return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            pop_mode(None)
            self.enclosing_keys = enclosing

    def _watched(self, body: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        push_mode(self)
        try:
            return body(*args, **kwargs)
        finally:
            pop_mode(None)


def _take_modes() -> list[TorchDispatchMode]:
    """Empty this thread's mode stack; the bottom comes first."""
    return [pop_mode(None) for _ in range(_C._len_torch_dispatch_stack())][::-1]


class _ThreadStance:
    """Stands in for dynamo's process-wide stance, and reads "force_eager" on watching threads only."""

    def __init__(self, real: object) -> None:
        self.real = real

    def __getattr__(self, name: str) -> object:
        if name == "stance" and threading.get_ident() in _watched_threads:
            # torch.cond and its kin compile their bodies to find the weights that need gradients.
            caller = sys._getframe(1)
            for _ in range(2):
                caller = caller.f_back or caller
            if not (torch.is_grad_enabled() and caller.f_globals.get("__name__", "").startswith(_SELF_COMPILING)):
                return "force_eager"
        return getattr(self.real, name)


def _replace_stance(eval_frame: ModuleType) -> Undo:
    state = vars(eval_frame)
    ours = state["_stance"] = _ThreadStance(state["_stance"])
    return lambda: state.update({"_stance": ours.real} if state["_stance"] is ours else {})


# Fused kernels would hide their ops. A model that compiles lazily imports dynamo during the watch.
_eager_when_watched = Shared(lambda: [when_imported("torch._dynamo.eval_frame", _replace_stance)])
_watched_threads: list[int] = []
_before_watching = threading.local()


def _apply_settings(fuses: bool, has_backward_threads: bool) -> None:
    _C._set_graph_executor_optimize(fuses)
    _C._set_multithreading_enabled(has_backward_threads)


@contextmanager
def watch_ops(on_op: OnOp) -> Iterator[None]:
    """Call `on_op(op, args, kwargs, out)` after each leaf op that this thread executes."""
    watcher, thread = Watcher(on_op), threading.get_ident()
    # TorchScript fuses ops after a few runs, and autograd runs a device's backward pass on a thread that is in no
    # call. The thread's last watch restores both settings, since its asyncio tasks may leave theirs in any order.
    if thread not in _watched_threads:
        _before_watching.settings = _C._get_graph_executor_optimize(), _C._is_multithreading_enabled()
        _apply_settings(False, False)
    release = _eager_when_watched.use()
    _watched_threads.append(thread)
    push_mode(watcher)
    try:
        yield
    finally:
        for mode in _take_modes():
            if mode is not watcher:
                push_mode(mode)
        _watched_threads.remove(thread)
        release()
        if thread not in _watched_threads:
            _apply_settings(*getattr(_before_watching, "settings", (True, True)))


def is_watched() -> bool:
    """It is not inside an op, nor inside `unwatched`."""
    return any(type(_C._get_dispatch_stack_at(at)) is Watcher for at in range(_C._len_torch_dispatch_stack()))


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the ops inside from every watch on this thread."""
    modes = _take_modes()
    for mode in modes:
        if kept := mode.when_unwatched() if isinstance(mode, Watcher) else mode:
            push_mode(kept)
    try:
        yield
    finally:
        _take_modes()
        for mode in modes:
            push_mode(mode)
