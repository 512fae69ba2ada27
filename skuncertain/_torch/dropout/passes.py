"""The passes of MC dropout, from rows to logits."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays.answers import Task
from ..._arrays.rows import spread_rows
from ..._messages import attempt
from ..._steps.block import Block
from ..._typing import Array, Data, Net
from ..data.batches import Batches, MethodBatches
from ..inference.outputs import to_logits
from ..isolation.copies import ModuleCopy
from ..layer_names import Patterns
from ..tensors import Batch, comparable, map_tensors, new_empty
from .branches import flags_of
from .masks import Masks, MaskSpec, Uniforms
from .operators import FixedDropout
from .plan import MUTED_NOISE, Decisions, DropoutPlan, make_plan
from .prepared import calls_only_its_module
from .runner import ROW_BY_ROW, PassRunner

_MANY_CLASSES = 512  # from here on, a softmax in float64 would cost more than the net
_MOST_PREPARED = 32  # shapes of input, for each net
_PREPARED_ROWS = 16  # with more, the arithmetic outweighs the calls around it

HARMLESS = MUTED_NOISE, ROW_BY_ROW  # the caveats that leave the passes right


class Passes:
    """Runs the passes of MC dropout, for one net and one seed.

    Attributes
    ----------
    decisions : tuple
        Which parts of training mode are on: those given, and any that were found since.
    caveats : set of str
        What the user should know about the passes that have run.
    """

    def __init__(
        self,
        net: Net,
        output: str,
        source: str,
        seed: int,
        n_passes: int,
        decisions: Decisions | None,
        only: Patterns | None,
    ) -> None:
        self._net, self._method, self._only = net, source, only
        self._seed, self._n_passes = seed, n_passes
        self._output = output if source == "module" else source.removeprefix("predict_")
        self.decisions = decisions or ((), None)
        self.caveats: set[str] = set()

    def iter_logits(self, X: Data, task: Task | None = None) -> Iterator[Block]:
        """Yield logits of shape (n_passes, n_rows, width), with their softmax."""
        batches = self._batches(X)
        for table in self._iter_outputs(batches):
            raw, scores = batches.answers(table, task)
            is_wide = table.shape[2] >= _MANY_CLASSES and raw.dtype == torch.float32
            if is_wide and self._output == "logits" and raw.shape[-1] > 1:
                samples = _softmax(raw, task)
                if not samples[..., 0].isnan().any():  # else `to_logits` says why
                    yield Block(raw.cpu().numpy(), samples.cpu().numpy(), scores)
                    continue
            logits = to_logits(raw, self._output)
            # Use torch, since NumPy's exponential is several times slower in float64.
            samples = torch.from_numpy(logits)
            if samples.is_contiguous() and task is None:
                samples = samples.softmax(-1)
            else:
                samples = samples.movedim(-1, 1).softmax(1).movedim(1, -1)
            yield Block(logits, samples.numpy(), scores)

    def _iter_outputs(self, batches: Batches) -> Iterator[Tensor]:
        key, known = (
            self._prepared_key(batches),
            batches.cache.setdefault("prepared", {}),
        )
        if type(entry := known.get(key)) is tuple and entry[0].is_current():
            yield entry[0](batches.whole(output_shape=entry[1]))
            return
        plan, uniforms = self._current_plan(batches), self._uniforms(batches)
        with plan.copies.borrow(self._net) as copy:
            flags = flags_of(copy).reset(plan.is_on)
            runner = self._runner(batches, copy, plan, uniforms)

            def run(batch: Batch, rows: Array) -> Tensor:
                nonlocal plan, runner
                outputs = runner.run(batch, rows)
                while not plan.tried.issuperset(flags.asked):
                    # These rows took a branch that the plan has not seen.
                    tried = plan.tried.union(flags.asked)
                    new = self._plan(batches, rows)
                    plan = self._adopt(batches, new._replace(tried=new.tried | tried))
                    flags.reset(plan.is_on)
                    runner = self._runner(batches, copy, plan, uniforms)
                    outputs = runner.run(batch, rows)
                self.caveats |= runner.caveats
                if key is not None and not self.caveats and len(rows) == batches.n_rows:
                    _prepare(known, key, runner, batch, batches)
                return outputs

            yield from batches.map(run, runner.size)

    def _prepared_key(self, batches: Batches) -> Hashable:
        """Return what a recording depends on besides the module, if one may serve."""
        if batches.n_rows > _PREPARED_ROWS or type(self) is not Passes:
            return None
        if not (batches.is_sliced and calls_only_its_module(self._net)):
            return None
        return self._key, self._seed, self._n_passes, batches.size, batches.form

    def _runner(self, *args: Any) -> PassRunner:
        return PassRunner(*args)

    def plan_for(self, X: Data) -> DropoutPlan:
        """Return the plan, once it has seen each branch that the rows of X take."""
        for _ in self._iter_outputs(self._batches(X)):
            pass
        return self._current_plan(self._batches(X))

    def locate_draws(self, X: Data) -> list[tuple[str, ...]]:
        """Run one row, and name the layers around each draw, the innermost last."""
        batches, plan = self._batches(X), self.plan_for(X)
        masks, found = Masks(Uniforms(0, 2)), []
        stack: list[str] = []

        def draw(spec: MaskSpec) -> Tensor:
            found.append(tuple(stack))
            return masks.draw(spec, 0)

        def enter(name: str, *args: object) -> None:
            stack.append(name)

        def leave(*args: object) -> None:
            stack.pop()

        with plan.copies.borrow(self._net) as copy, ExitStack() as hooks:
            flags_of(copy).reset(plan.is_on)
            for name, layer in copy.modules["module_"].named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    before = partial(enter, name)
                    hooks.enter_context(layer.register_forward_pre_hook(before))
                    hooks.enter_context(layer.register_forward_hook(leave))
            with torch.inference_mode(), copy.protect_net(), FixedDropout(draw):
                batches.forward(copy, batches.take(np.arange(1)), 1)
        return found

    @property
    def _key(self) -> Hashable:
        return self._method, self._only, self.decisions

    def _batches(self, X: Data) -> Batches:
        net, method = self._net, self._method
        return Batches(net, X) if method == "module" else MethodBatches(net, X, method)

    def _uniforms(self, batches: Batches) -> Uniforms:
        """Keep the masks of a few seeds, since wrappers may share a frozen net."""
        if (make := batches.cache.get("uniforms")) is None:
            make = batches.cache["uniforms"] = lru_cache(maxsize=4)(Uniforms)
        return make(self._seed, self._n_passes).for_one_call()

    def _current_plan(self, batches: Batches) -> DropoutPlan:
        return self._adopt(batches, batches.cache.get(self._key) or self._plan(batches))

    def _plan(self, batches: Batches, rows: Array | None = None) -> DropoutPlan:
        rows = spread_rows(batches.n_rows, 3) if rows is None else rows
        parts = batches.split(rows)

        def forward(copy: ModuleCopy) -> Tensor:
            output = torch.cat(
                [batches.forward(copy, *part).flatten() for part in parts]
            )
            return comparable(output, self._output)

        return make_plan(self._net, forward, self.decisions, self._only)

    def _adopt(self, batches: Batches, plan: DropoutPlan) -> DropoutPlan:
        """Cache a plan under the previous decisions, and again under its own."""
        batches.cache[self._key] = plan
        self.decisions = tuple(sorted(plan.verdicts.items())), plan.flags_only
        batches.cache[self._key] = plan
        self.caveats.update(plan.caveats)
        return plan


def _prepare(
    known: dict, key: Hashable, runner: PassRunner, batch: Batch, of: Batches
) -> None:
    """Record the passes when rows of one shape come for the second time."""
    if len(known) > _MOST_PREPARED:
        known.clear()
    if key not in known:
        known[key] = map_tensors(torch.clone, list(batch))
    elif isinstance(first := known[key], list):
        known[key] = None  # it is tried only once
        with attempt("preparing the passes"):
            prepared = runner.prepare(batch, tuple(first), of.n_rows)
            known[key] = prepared, of.output_shape


def _softmax(logits: Tensor, task: Task | None) -> Tensor:
    """Take the softmax. For classes on axis 1, compute it by hand, pass by pass."""
    if task is None or task.class_axis != 1:
        out: Any = {"out": new_empty(logits, logits.shape)}
        return torch.softmax(logits, -1, **out)
    samples = new_empty(logits, logits.movedim(-1, 2).shape)
    for one_pass, out in zip(logits.movedim(-1, 2), samples, strict=True):
        torch.sub(one_pass, one_pass.amax(1, True), out=out).exp_()
        out /= out.sum(1, True)  # torch's softmax is slow on any axis but the last
    return samples.movedim(2, -1)
