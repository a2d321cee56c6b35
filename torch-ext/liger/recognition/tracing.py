"""Runs a layer's own `forward` once on stand-ins, and writes down the plan that does the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor, nn

from ..blocks.calls import AttentionCall, Constant, Item, Lookup, Member, Method, Named, Ref, Slot
from ..blocks.norms import NormRecipe
from ..blocks.plan import Plan, Source, plan_of
from ..blocks.projection import Projection
from ..blocks.stages import Columns, Features, Gate, Normalize, Project, Rotate, Scale, Split
from ..core.torch_private import buffers_of, call_instead, parameters_of
from . import attention, glu
from .dataflow import AnyIndex, Dataflow, Opaque, Value
from .guards import LAYER_INDEX
from .recorder import Unaccounted
from .signature import Signature
from .specimen import Snapshot, autocast, globals_of, specimen, with_globals

Path = tuple[str, ...]
#: The names under which transformers' attention modules find the function of the chosen back end.
REGISTRY, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


class GatedMLP(NamedTuple):
    recipe: glu.Recipe
    projections: tuple[Projection, ...]


class Inlined(NamedTuple):
    """A child whose `forward` is traced as a part of the layer's, as attention's is."""

    training: bool


#: What a child is to the plan. A string is the reason that it is called as it is.
Part = Union[NormRecipe, Projection, GatedMLP, Inlined, str]

#: What a call may return, which only the run knows: a tensor, or a tuple of a tensor and these further items.
Form = Union[None, tuple[bool, ...]]  # for each further item, whether it is something else than None
_CHILD_FORMS: tuple[Form, ...] = (None, (True,), (False,), (), (True, True), (True, True, True))
_ATTENTION_FORMS: tuple[Form, ...] = ((True,), (False,))


class NeedsForm(BaseException):
    """The trace has reached a call whose result it has not been told."""

    def __init__(self, options: tuple[Form, ...]) -> None:
        self.options = options


class Trace(NamedTuple):
    plan: Plan
    checkpointed: bool  # whether the layer passes its work to its checkpoint function
    rotated: tuple[Path, ...]  # the attention modules whose rotation is ours


class Tracer:
    """`named` are the names in the layer's code: deeper children by other names are out of its reach."""

    def __init__(
        self,
        parts: Mapping[Path, Part],
        named: Collection[str],
        signature: Signature,
        tokens: tuple[int, ...],
        forms: tuple[Form, ...],
        any_index: bool,
    ) -> None:
        self.any_index = any_index
        self.parts, self.named, self.signature, self.tokens = parts, named, signature, tokens
        self.forms = iter(forms)
        self.inside: Path = ()  # the inlined child that is running, or in which the trace has failed
        self.sources: dict[Path, Source] = {}
        self.seed: int | None = None
        self.rotated: list[Path] = []
        self.checkpointed: tuple[int, int] | None = None  # the range of steps

    def trace(self, layer: nn.Module) -> Trace:
        with autocast(self.signature.autocast), torch.set_grad_enabled(self.signature.grad_enabled):
            self.flow = flow = Dataflow(self.tokens, self.signature.device)
            values = self._stand_ins(self.signature.arguments)
            count = len(values) - len(self.signature.keywords)
            twin = self._specimen(layer, ())
            snapshot = Snapshot(twin)
            with flow:
                output = twin.forward(*values[:count], **dict(zip(self.signature.keywords, values[count:])))
            steps, result = len(flow.steps), flow.ref(output)
        del values, output
        snapshot.check()
        if flow.alive():
            raise Unaccounted("it keeps a value that it has computed")
        if self.checkpointed not in (None, (0, steps)):
            raise Unaccounted("it checkpoints a part of itself")
        plan = plan_of(flow.steps, list(self.sources.values()), self.seed, result)
        return Trace(plan, self.checkpointed is not None, tuple(self.rotated))

    def _stand_ins(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(self._stand_in, arguments))

    def _stand_in(self, argument: tuple[Any, ...]) -> Any:
        kind, flow = argument[0], self.flow
        if kind in ("constant", "tuple"):
            return argument[1] if kind == "constant" else self._stand_ins(argument[1])
        slot = flow.new_slot()
        if kind == "object":
            update = (
                {"update": self._step(self._update_cache, slot)}
                if hasattr(argument[1], "get_seq_length")
                else {}
            )
            return Opaque(Slot(slot), argument[1], **update)
        if slot == 0:
            return flow.tensor(Value(0, Features((self.signature.width,)), argument))
        return flow.track(torch.empty((1,) * argument[1], device="cpu"), Value(slot, None, argument))

    def _step(self, function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        def single_step(*args: Any, **kwargs: Any) -> Any:
            with self.flow.paused():
                return function(*first, *args, **kwargs)

        return single_step

    def _specimen(self, module: nn.Module, path: Path) -> nn.Module:
        part = self.parts.get(path)
        traced = not path or isinstance(part, Inlined)

        def child(name: str, inner: nn.Module) -> nn.Module | None:
            return self._specimen(inner, (*path, name)) if traced or name in self.named else None

        twin = specimen(module, child)
        self.flow.members[id(twin)] = Member(path)
        for name, tensor in {**parameters_of(twin), **buffers_of(twin)}.items():
            if tensor is not None:
                self.flow.members[id(tensor)] = Member((*path, name))
        if self.any_index and type(vars(twin).get(LAYER_INDEX)) is int:
            vars(twin)[LAYER_INDEX] = AnyIndex(Member((*path, LAYER_INDEX)), int)
        vars(twin)[CHECKPOINT_FUNCTION] = functools.partial(self._checkpoint, path)
        if path and type(module).__call__ is not nn.Module.__call__:
            raise Unaccounted(f"its {'.'.join(path)} has a __call__ of its own")
        if isinstance(part, Inlined):
            call_instead(twin, functools.partial(self._inline, path, twin))
        elif path:
            call_instead(twin, self._step(self._child, path))
        return twin

    def _checkpoint(self, path: Path, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        positional = len(self.signature.arguments) - len(self.signature.keywords)
        if path or options or self.checkpointed or len(args) != positional:
            raise Unaccounted("it checkpoints a part of itself")
        start, result = len(self.flow.steps), function(*args)
        self.checkpointed = start, len(self.flow.steps)
        return result

    def _inline(self, path: Path, twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer, self.inside = self.inside, path
        stock, rotaries = type(twin).forward, attention.rotaries(twin)
        if isinstance(rotaries, str):
            raise Unaccounted(rotaries)
        scope = globals_of(stock)
        ours: dict[str, Any] = {name: self._step(self._rotate, rotary) for name, rotary in rotaries.items()}
        if _EAGER in scope:
            ours[_EAGER] = self._step(self._attend, Constant(scope[_EAGER]))
        if REGISTRY in scope:
            ours[REGISTRY] = _Registry(
                scope[REGISTRY],
                {id(ours.get(_EAGER)): scope.get(_EAGER)},
                functools.partial(self._step, self._attend),
            )
        result = with_globals(stock, ours)(twin, *args, **kwargs)
        self.inside = outer
        return result

    def _result(self, options: tuple[Form, ...], result: int, first: Tensor) -> Any:
        form = next(self.forms, False)
        if form is False:
            raise NeedsForm(options)
        if form is None:
            return first
        further = [Item(result, index) if present else None for index, present in enumerate(form, 1)]  # type: ignore[arg-type]
        return (first, *(item and self.flow.track(torch.empty(1, device="cpu"), item) for item in further))

    def _child(self, path: Path, /, *args: Any, **kwargs: Any) -> Any:
        flow, part, (x, *rest) = self.flow, self.parts.get(path), (*args, *kwargs.values())
        if isinstance(part, NormRecipe) and not rest:
            placed = flow.place(x, any_order=True)
            weight, bias = self._slots(path, None)
            flow.steps.append(Normalize(placed.slot, y := flow.new_slot(), weight, bias, part))
            return flow.like(y, x, placed)
        if isinstance(part, (Projection, GatedMLP)) and not rest:
            placed = flow.place(x)
            if isinstance(part, Projection):
                y, width = self._project(path, part, placed.slot), part.out_features
            else:
                y, width = self._gated_mlp(path, part, placed.slot), part.projections[-1].out_features
            if placed.features is None:
                return flow.unknown(y, x.new_empty((*x.shape[:-1], width)))
            return flow.tensor(Value(y, placed.features._replace(sizes=(*placed.features.sizes[:-1], width))))
        given = flow.value(x).slot
        made = flow.call(Member(path), args, kwargs)
        return self._result(_CHILD_FORMS, made.result, flow.unknown(made.tensors[0], x, given))

    def _slots(self, path: Path, projection: Projection | None) -> tuple[int, ...]:
        if path not in self.sources:
            count = 2 if projection is None else projection.tensor_count
            self.sources[path] = Source(path, projection, tuple(self.flow.new_slot() for _ in range(count)))
        return self.sources[path].slots

    def _project(self, path: Path, projection: Projection, x: int) -> int:
        if projection.draws and self.seed is None:
            self.seed = self.flow.new_slot()
        y, seed = self.flow.new_slot(), self.seed if projection.draws else None
        self.flow.steps.append(Project(x, (y,), (projection,), self._slots(path, projection), seed))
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
        if len(sides) == 1 and recipe.gate_factor != 1:
            width, halves = mlp.projections[0].out_features, [flow.new_slot(), flow.new_slot()]
            flow.steps.append(
                Split(
                    sides[0],
                    width,
                    (Columns(0, width // 2, halves[0]), Columns(width // 2, width, halves[1])),
                )
            )
            sides = halves
        gate, up = self._scaled(sides[0], recipe.gate_factor), sides[1] if len(sides) == 2 else None
        flow.steps.append(Gate(gate, up, product := flow.new_slot(), recipe.activation))
        return self._scaled(self._project(*down, product), recipe.output_factor)

    def _rotate(self, rotary: attention.Rotary, /, *args: Any, **kwargs: Any) -> Any:
        flow, (call, rotation) = self.flow, rotary.recipe
        given = {**dict(zip(call.names, args)), **kwargs}
        xs = [given[name] for name in call.inputs]
        self.rotated.append(self.inside)
        tables = [flow.value(given[name]) for name in ("cos", "sin") if call.table is None]
        usual = (
            len(xs) == len(tables) == 2
            and given.get("unsqueeze_dim", call.heads) == 1
            and given.get("position_ids") is None
            and rotation.pairs != "neighbours to halves"
            and all(t.argument is not None and t.argument[1] == 3 and not t.argument[3] for t in tables)
            and all(
                flow.value(x).features and x.dim() == 4 and (x.shape[0], x.shape[2]) == self.tokens
                for x in xs
            )
        )
        if usual:
            placed: list[Any] = [flow.place(x, any_order=True) for x in xs]
            ys = flow.new_slot(), flow.new_slot()
            flow.steps.append(
                Rotate(placed[0].slot, placed[1].slot, tables[0].slot, tables[1].slot, ys, rotation)
            )
            return tuple(
                flow.tensor(Value(y, p.features._replace(heads_first=True))) for y, p in zip(ys, placed)
            )
        slots = flow.call(Constant(rotary), args, kwargs, len(xs)).tensors
        results = tuple(flow.shaped_as(slot, x) for slot, x in zip(slots, xs))
        return results if len(xs) == 2 else results[0]

    def _update_cache(self, cache: int, keys: Tensor, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        def options(value: Any) -> Any:  # a cache only reads the dictionary that it is given
            if type(value) is not dict:
                return value
            return Opaque(Named(tuple(map(self.flow.ref, value.values())), tuple(value)))

        given = (keys, values, *map(options, args)), {name: options(value) for name, value in kwargs.items()}
        slots = self.flow.call(Method(cache, "update"), *given, 2).tensors
        return tuple(self.flow.unknown(slot, x) for slot, x in zip(slots, (keys, values)))

    def _attend(self, function: Ref, /, *args: Any, **kwargs: Any) -> Any:
        """Every back end takes (batch, heads, tokens, head size), and gives the tokens before the heads."""
        flow, (_, q, k, v, *_) = self.flow, args
        if q.dim() != 4 or (q.shape[0], q.shape[2]) != self.tokens:
            raise Unaccounted("its queries are not those of the layer's tokens")
        made = flow.call(function, args, kwargs)
        sizes = {x.shape[-1] for x in (q, k, v)}
        flow.steps[-1] = AttentionCall(**vars(made), head_size=sizes.pop() if len(sizes) == 1 else None)
        rows = flow.tensor(Value(flow.as_tokens(made.tensors[0]), Features((q.shape[1] * v.shape[-1],))))
        heads = flow.track(rows.unflatten(-1, (q.shape[1], -1)), flow.value(rows))
        return self._result(_ATTENTION_FORMS, made.result, heads)


class _Registry:
    """Stands in for the registry of attention functions. The plan repeats the lookup in each call."""

    def __init__(self, real: Any, real_defaults: dict[int, Any], stand_in: Callable[[Ref], Any]) -> None:
        self._real, self._real_defaults, self._stand_in = real, real_defaults, stand_in

    def _lookup(self, method: str, *args: Any) -> Any:
        return self._stand_in(
            Lookup(self._real, method, tuple(self._real_defaults.get(id(a), a) for a in args))
        )

    get_interface = functools.partialmethod(_lookup, "get_interface")
    get = functools.partialmethod(_lookup, "get")
    __getitem__ = functools.partialmethod(_lookup, "__getitem__")
