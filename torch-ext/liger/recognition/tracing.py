"""Runs a layer's own `forward` once on stand-ins, and builds the plan that does the same.

The layer runs as a sandboxed copy, whose children, RoPE function, attention function and KV cache only append
steps to the plan. `dataflow.py` handles the tensor operations in between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor, nn

from ..blocks.calls import (
    AttentionCall,
    Constant,
    DictRef,
    LayerAttribute,
    Method,
    Ref,
    RegistryLookup,
    ResultItem,
    Slot,
)
from ..blocks.norms import NormRecipe
from ..blocks.plan import ParameterSource, Plan, plan_of
from ..blocks.projection import Projection
from ..blocks.stages import (
    FeatureLayout,
    GatedActivation,
    Normalize,
    Project,
    Rotate,
    Scale,
    Split,
    SplitPart,
)
from ..core.torch_private import buffers_of, parameters_of, redirect_calls
from . import attention, glu
from .bytecode import globals_of, with_globals
from .dataflow import AnyLayerIndex, DataflowMonitor, OpaqueArgument, TracedValue
from .guards import LAYER_INDEX
from .op_monitor import NotRecognised
from .sandbox import Snapshot, autocast, sandbox_copy
from .signature import Description, Signature, TensorArgument

#: The attribute names that lead from the layer to one of its descendants.
Path = tuple[str, ...]
#: The globals through which transformers' attention modules find the function of their back end.
ATTENTION_REGISTRY, _EAGER_ATTENTION = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
#: The attribute in which transformers gives a layer its activation checkpointing function.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


class GatedMLP(NamedTuple):
    """A recognised gated MLP, all of whose projections can be stages."""

    recipe: glu.GLURecipe
    projections: tuple[Projection, ...]


class Inlined(NamedTuple):
    """A child whose `forward` is traced as a part of the layer's, such as attention."""

    training: bool


#: How a plan treats a child: as stages, or inlined. A string is the reason why it calls the child instead.
ChildRole = Union[NormRecipe, Projection, GatedMLP, Inlined, str]

#: The structure of a call's result, which is known only at run time. None is a bare tensor. A tuple of bools
#: is a tuple that starts with a tensor: it says for each further item whether that is present or None.
ResultForm = Union[None, tuple[bool, ...]]
_CHILD_FORMS: tuple[ResultForm, ...] = (None, (True,), (False,), (), (True, True), (True, True, True))
_ATTENTION_FORMS: tuple[ResultForm, ...] = ((True,), (False,))


class NeedsResultForm(BaseException):
    """The trace has reached a call for which it was given no `ResultForm`. The caller tries `options`."""

    def __init__(self, options: tuple[ResultForm, ...]) -> None:
        self.options = options


class Trace(NamedTuple):
    plan: Plan
    checkpointed: bool  # whether the whole layer runs inside its checkpoint function
    rotated: tuple[Path, ...]  # the attention modules whose RoPE runs on our op


class Tracer:
    """Makes one trace of a layer.

    - `roles` says how to treat each child.
    - `names_in_code` are the names that the layer's code uses. It cannot reach a deeper child of another
      name.
    - `tokens` are the leading dimensions of the hidden states.
    - `forms` says what each call returns, in the order of the calls.
    - `any_index` hides `layer_idx`, so that the plan serves every layer.
    """

    def __init__(
        self,
        roles: Mapping[Path, ChildRole],
        names_in_code: Collection[str],
        signature: Signature,
        tokens: tuple[int, ...],
        forms: tuple[ResultForm, ...],
        any_index: bool,
    ) -> None:
        self.any_index = any_index
        self.roles, self.names_in_code, self.signature, self.tokens = roles, names_in_code, signature, tokens
        self.forms = iter(forms)
        self.inside: Path = ()  # the inlined child that is running, or in which the trace has failed
        self.sources: dict[Path, ParameterSource] = {}
        self.seed: int | None = None  # the slot of the seed for the adapters' dropout
        self.rotated: list[Path] = []
        self.checkpointed: tuple[int, int] | None = None  # the range of steps inside the checkpoint function

    def trace(self, layer: nn.Module) -> Trace:
        with autocast(self.signature.autocast), torch.set_grad_enabled(self.signature.grad_enabled):
            self.flow = flow = DataflowMonitor(self.tokens, self.signature.device)
            values = self._stand_ins(self.signature.arguments)
            count = len(values) - len(self.signature.keywords)
            sandboxed = self._sandbox_tree(layer, ())
            snapshot = Snapshot(sandboxed)
            with flow:
                output = sandboxed.forward(
                    *values[:count], **dict(zip(self.signature.keywords, values[count:]))
                )
            steps, result = len(flow.steps), flow.ref(output)
        del values, output
        snapshot.check()
        if flow.alive():
            raise NotRecognised("it keeps a value that it has computed")
        if self.checkpointed not in (None, (0, steps)):
            raise NotRecognised("it checkpoints a part of itself")
        plan = plan_of(flow.steps, list(self.sources.values()), self.seed, result)
        return Trace(plan, self.checkpointed is not None, tuple(self.rotated))

    def _stand_ins(self, arguments: tuple[Description, ...]) -> tuple[object, ...]:
        return tuple(map(self._stand_in, arguments))

    def _stand_in(self, argument: Description) -> object:
        kind, flow = argument[0], self.flow
        if kind in ("constant", "tuple"):
            return argument[1] if kind == "constant" else self._stand_ins(argument[1])
        slot = flow.new_slot()
        if kind == "object":  # of a KV cache, the layer may call `update`
            update = (
                {"update": self._unmonitored(self._update_cache, slot)}
                if hasattr(argument[1], "get_seq_length")
                else {}
            )
            return OpaqueArgument(Slot(slot), argument[1], **update)
        tensor = TensorArgument(*argument)
        if slot == 0:
            return flow.stand_in(TracedValue(0, FeatureLayout((self.signature.width,)), tensor))
        return flow.track(torch.empty((1,) * tensor.rank, device="cpu"), TracedValue(slot, None, tensor))

    def _unmonitored(self, function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        """A stand-in for the layer's code to call: `function(*first, ...)`, with the monitor paused."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.flow.paused():
                return function(*first, *args, **kwargs)

        return run

    def _sandbox_tree(self, module: nn.Module, path: Path) -> nn.Module:
        """A sandboxed copy of the module, in which calling a child inlines it or appends its steps."""
        role = self.roles.get(path)
        traced = not path or isinstance(role, Inlined)

        def child(name: str, inner: nn.Module) -> nn.Module | None:
            return self._sandbox_tree(inner, (*path, name)) if traced or name in self.names_in_code else None

        sandboxed = sandbox_copy(module, child)
        self.flow.members[id(sandboxed)] = LayerAttribute(path)
        for name, tensor in {**parameters_of(sandboxed), **buffers_of(sandboxed)}.items():
            if tensor is not None:
                self.flow.members[id(tensor)] = LayerAttribute((*path, name))
        if self.any_index and type(vars(sandboxed).get(LAYER_INDEX)) is int:
            vars(sandboxed)[LAYER_INDEX] = AnyLayerIndex(LayerAttribute((*path, LAYER_INDEX)), int)
        vars(sandboxed)[CHECKPOINT_FUNCTION] = functools.partial(self._checkpoint, path)
        if path and type(module).__call__ is not nn.Module.__call__:
            raise NotRecognised(f"its {'.'.join(path)} has a __call__ of its own")
        if isinstance(role, Inlined):
            redirect_calls(sandboxed, functools.partial(self._inline, path, sandboxed))
        elif path:
            redirect_calls(sandboxed, self._unmonitored(self._call_child, path))
        return sandboxed

    def _checkpoint(self, path: Path, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Stands in for the checkpoint function, and notes which steps it covers."""
        positional = len(self.signature.arguments) - len(self.signature.keywords)
        if path or options or self.checkpointed or len(args) != positional:
            raise NotRecognised("it checkpoints a part of itself")
        start, result = len(self.flow.steps), function(*args)
        self.checkpointed = start, len(self.flow.steps)
        return result

    def _inline(self, path: Path, sandboxed: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Trace a child's own `forward`, with stand-ins for its RoPE and attention functions."""
        outer, self.inside = self.inside, path
        stock, rotaries = type(sandboxed).forward, attention.rotary_stand_ins(sandboxed)
        if isinstance(rotaries, str):
            raise NotRecognised(rotaries)
        scope = globals_of(stock)
        replacements: dict[str, Any] = {
            name: self._unmonitored(self._rotate, rotary) for name, rotary in rotaries.items()
        }
        if _EAGER_ATTENTION in scope:
            replacements[_EAGER_ATTENTION] = self._unmonitored(
                self._attend, Constant(scope[_EAGER_ATTENTION])
            )
        if ATTENTION_REGISTRY in scope:
            replacements[ATTENTION_REGISTRY] = _RegistryStandIn(
                scope[ATTENTION_REGISTRY],
                {id(replacements.get(_EAGER_ATTENTION)): scope.get(_EAGER_ATTENTION)},
                functools.partial(self._unmonitored, self._attend),
            )
        result = with_globals(stock, replacements)(sandboxed, *args, **kwargs)
        self.inside = outer
        return result

    def _next_result(self, options: tuple[ResultForm, ...], result: int, first: Tensor) -> Any:
        """A call's result in the next of `forms`: `first` alone, or a tuple that starts with it."""
        form = next(self.forms, False)
        if form is False:
            raise NeedsResultForm(options)
        if form is None:
            return first
        further = [ResultItem(result, index) if present else None for index, present in enumerate(form, 1)]  # type: ignore[arg-type]
        return (first, *(item and self.flow.track(torch.empty(1, device="cpu"), item) for item in further))

    def _call_child(self, path: Path, /, *args: Any, **kwargs: Any) -> Any:
        """Append the stages of a norm, a projection or a gated MLP; for any other child, a call."""
        flow, role, (x, *rest) = self.flow, self.roles.get(path), (*args, *kwargs.values())
        if isinstance(role, NormRecipe) and not rest:
            placed = flow.materialise(x, any_order=True)
            weight, bias = self._parameter_slots(path, None)
            flow.steps.append(Normalize(placed.slot, y := flow.new_slot(), weight, bias, role))
            return flow.stand_in_like(y, x, placed)
        if isinstance(role, (Projection, GatedMLP)) and not rest:
            placed = flow.materialise(x)
            if isinstance(role, Projection):
                y, width = self._project(path, role, placed.slot), role.out_features
            else:
                y, width = self._gated_mlp(path, role, placed.slot), role.projections[-1].out_features
            if placed.features is None:
                return flow.unshaped_stand_in(y, x.new_empty((*x.shape[:-1], width)))
            return flow.stand_in(
                TracedValue(y, placed.features._replace(sizes=(*placed.features.sizes[:-1], width)))
            )
        given = flow.traced_value(x).slot
        call = flow.call(LayerAttribute(path), args, kwargs)
        return self._next_result(_CHILD_FORMS, call.result, flow.unshaped_stand_in(call.tensors[0], x, given))

    def _parameter_slots(self, path: Path, projection: Projection | None) -> tuple[int, ...]:
        """The slots for a child's tensors, which are filled from the module in each call."""
        if path not in self.sources:
            count = 2 if projection is None else projection.tensor_count
            self.sources[path] = ParameterSource(
                path, projection, tuple(self.flow.new_slot() for _ in range(count))
            )
        return self.sources[path].slots

    def _project(self, path: Path, projection: Projection, x: int) -> int:
        if projection.has_dropout and self.seed is None:
            self.seed = self.flow.new_slot()
        y, seed = self.flow.new_slot(), self.seed if projection.has_dropout else None
        self.flow.steps.append(Project(x, (y,), (projection,), self._parameter_slots(path, projection), seed))
        return y

    def _scaled(self, x: int, factor: float) -> int:
        if factor == 1:
            return x
        self.flow.steps.append(Scale(x, y := self.flow.new_slot(), factor))
        return y

    def _gated_mlp(self, path: Path, mlp: GatedMLP, x: int) -> int:
        flow, recipe = self.flow, mlp.recipe
        *inner, down = [((*path, name), p) for name, p in zip(recipe.projections, mlp.projections)]
        sides = [self._project(*member, x) for member in inner]
        if len(sides) == 1 and recipe.gate_factor != 1:  # the gate must be split off to be scaled
            width, halves = mlp.projections[0].out_features, [flow.new_slot(), flow.new_slot()]
            columns = SplitPart(0, width // 2, halves[0]), SplitPart(width // 2, width, halves[1])
            flow.steps.append(Split(sides[0], width, columns))
            sides = halves
        gate, up = self._scaled(sides[0], recipe.gate_factor), sides[1] if len(sides) == 2 else None
        flow.steps.append(GatedActivation(gate, up, product := flow.new_slot(), recipe.activation))
        return self._scaled(self._project(*down, product), recipe.output_factor)

    def _rotate(self, rotary: attention.RotaryStandIn, /, *args: Any, **kwargs: Any) -> Any:
        """RoPE is a stage in the usual layout, for q and k together. Otherwise it is a call of our op."""
        flow, (parameters, rotation) = self.flow, rotary.recipe
        given = {**dict(zip(parameters.names, args)), **kwargs}
        xs = [given[name] for name in parameters.inputs]
        self.rotated.append(self.inside)
        tables = [flow.traced_value(given[name]) for name in ("cos", "sin") if parameters.table is None]
        fits_stage = (
            len(xs) == len(tables) == 2
            and given.get("unsqueeze_dim", parameters.heads) == 1
            and given.get("position_ids") is None
            and rotation.pairs != "neighbours to halves"
            and all(
                t.argument is not None and t.argument.rank == 3 and not t.argument.requires_grad
                for t in tables
            )
            and all(
                flow.traced_value(x).features and x.dim() == 4 and (x.shape[0], x.shape[2]) == self.tokens
                for x in xs
            )
        )
        if fits_stage:
            placed: list[Any] = [flow.materialise(x, any_order=True) for x in xs]
            ys = flow.new_slot(), flow.new_slot()
            flow.steps.append(
                Rotate(placed[0].slot, placed[1].slot, tables[0].slot, tables[1].slot, ys, rotation)
            )
            return tuple(
                flow.stand_in(TracedValue(y, p.features._replace(heads_first=True)))
                for y, p in zip(ys, placed)
            )
        slots = flow.call(Constant(rotary), args, kwargs, len(xs)).tensors
        results = tuple(flow.result_like(slot, x) for slot, x in zip(slots, xs))
        return results if len(xs) == 2 else results[0]

    def _update_cache(self, cache: int, keys: Tensor, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        def passed_on(value: object) -> object:  # `cache_kwargs`, which a cache only reads
            if type(value) is not dict:
                return value
            return OpaqueArgument(DictRef(tuple(map(self.flow.ref, value.values())), tuple(value)))

        given = (
            (keys, values, *map(passed_on, args)),
            {name: passed_on(value) for name, value in kwargs.items()},
        )
        slots = self.flow.call(Method(cache, "update"), *given, 2).tensors
        return tuple(self.flow.unshaped_stand_in(slot, x) for slot, x in zip(slots, (keys, values)))

    def _attend(self, function: Ref, /, *args: Any, **kwargs: Any) -> Any:
        """Call the attention function. It takes (batch, heads, tokens, dim), and returns the tokens first."""
        flow, (_, q, k, v, *_) = self.flow, args
        if q.dim() != 4 or (q.shape[0], q.shape[2]) != self.tokens:
            raise NotRecognised("its queries are not those of the layer's tokens")
        call = flow.call(function, args, kwargs)
        sizes = {x.shape[-1] for x in (q, k, v)}
        flow.steps[-1] = AttentionCall(**vars(call), head_size=sizes.pop() if len(sizes) == 1 else None)
        rows = flow.stand_in(
            TracedValue(flow.as_tokens(call.tensors[0]), FeatureLayout((q.shape[1] * v.shape[-1],)))
        )
        heads = flow.track(rows.unflatten(-1, (q.shape[1], -1)), flow.traced_value(rows))
        return self._next_result(_ATTENTION_FORMS, call.result, heads)


class _RegistryStandIn:
    """Stands in for transformers' registry of attention functions. The plan repeats each lookup."""

    def __init__(self, real: Any, real_defaults: dict[int, Any], stand_in: Callable[[Ref], Any]) -> None:
        self._real, self._real_defaults, self._stand_in = real, real_defaults, stand_in

    def _lookup(self, method: str, *args: Any) -> Any:
        return self._stand_in(
            RegistryLookup(self._real, method, tuple(self._real_defaults.get(id(a), a) for a in args))
        )

    get_interface = functools.partialmethod(_lookup, "get_interface")
    get = functools.partialmethod(_lookup, "get")
    __getitem__ = functools.partialmethod(_lookup, "__getitem__")
