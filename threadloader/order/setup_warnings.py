"""Warns, as an epoch starts, of the set-ups that silently spoil an order or a resume."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch.utils.data import IterableDataset

from ..isolation.kinds import instance_dict, is_instance, package_of
from ..settings import Settings
from .layout import is_at_end, is_torchs_distributed, layout_of
from .order import Order
from .position import rank_and_world_size
from .progress import Progress
from .sharded_order import ShardedOrder

_MOST_BATCHES_IN_A_PEEK = 2  # as in Lightning's sanity check
_MOST_PARTS = 64  # a longer list is data, and not a pipeline's stages
_GENERATORS = ("Random", "SystemRandom", "RandomState", "default_rng")
_OPENERS = ("StreamingOpen", "FileCache")  # webdataset's stages between shards and samples
_CALL_PREPARATION = ("PUSH_NULL", "PRECALL")


def warn_of_setup(settings: Settings, order: Order, progress: Progress) -> None:
    if isinstance(order, ShardedOrder):
        _check_shares(order, progress)
    elif not settings.iterable:
        _check_set_epoch(settings, progress)
    elif settings.seeded and (remedy := unseeded_source_in(settings.dataset)):
        progress.warn_once(
            f"{type(settings.dataset).__qualname__} draws from a random source of its own, which "
            "the loader's seed= does not reach. Its order can differ from run to run, and a "
            f"replay cannot resume it in mid-epoch. {remedy}"
        )


def unseeded_source_in(stream: Any) -> str | None:
    """If a stream draws from a random source that no replay reaches, returns the remedy."""
    return next(filter(None, map(_remedy_for, _parts_of(stream, set()))), None)


def _check_shares(order: ShardedOrder, progress: Progress) -> None:
    if not order.shares.is_even:
        progress.warn_once(
            f"shard=True cannot give all {order.shares.ranks} ranks the same number of steps "
            "without repeating a sample, so some take one fewer. A collective call in each step, "
            "as in DistributedDataParallel, would hang at the last. Use its join(), "
            "drop_last=True, or a batch_size above 1 with at least one sample for each rank."
        )
    if order.shares.ranks == 1 < rank_and_world_size()[1]:
        progress.warn_once(
            "shard=True finds no process group although WORLD_SIZE is above 1, so this process "
            "loads the whole dataset. Call torch.distributed.init_process_group() first."
        )


def _check_set_epoch(settings: Settings, progress: Progress) -> None:
    sampler = getattr(settings.index_sampler, "sampler", settings.index_sampler)
    if progress.saved or not (is_torchs_distributed(sampler) and sampler.shuffle):
        return
    last = progress.position
    if last is None or last.sampler_epoch != sampler.epoch:
        return
    if last.delivered > _MOST_BATCHES_IN_A_PEEK or is_at_end(last, layout_of(settings)):
        progress.warn_once(
            "The DistributedSampler shuffles, but its epoch has not changed, so this epoch has "
            "the same order as the last. Call sampler.set_epoch(epoch) before each epoch, or "
            "pass shard=True and shuffle=True in place of the sampler."
        )


def _parts_of(stream: Any, seen: set[int]) -> Iterator[Any]:
    """Yields a stream, and the streams that it holds."""
    seen.add(id(stream))
    yield stream
    for value in list(instance_dict(stream).values()):
        is_short_list = type(value) in (list, tuple) and len(value) <= _MOST_PARTS
        for each in value if is_short_list else [value]:
            if issubclass(type(each), IterableDataset) and id(each) not in seen:
                yield from _parts_of(each, seen)


def _remedy_for(stream: Any) -> str | None:
    if is_instance(stream, "webdataset.pipeline", "DataPipeline"):
        if any(_is_unseeded_stage(stage, stream) for stage in getattr(stream, "pipeline", ())):
            return (
                "Pass seed= and detshuffle=True to WebDataset, and seed= to each .shuffle(). "
                "In place of resampled=True, use ResampledShards(deterministic=True)."
            )
    elif package_of(type(stream)) not in ("webdataset", "datasets", "torch"):
        methods = _methods_behind(type(stream), "__iter__", set())
        if any(map(_makes_unseeded_generator, methods)):
            return "Draw from random, numpy.random or torch, or keep the generator on the dataset."
    return None


def _is_unseeded_stage(stage: Any, pipeline: Any) -> bool:
    if is_instance(stage, "webdataset.shardlists", "ResampledShards"):
        return not getattr(stage, "deterministic", True)
    if getattr(getattr(stage, "f", None), "__name__", None) != "_shuffle":
        return False
    options = getattr(stage, "kw", {})
    if options.get("seed") is None:
        return options.get("rng") is None
    # WebDataset makes up a seed for its shards if it gets none, and does not record which it was.
    stages = pipeline.pipeline
    later = stages[stages.index(stage) :]
    return hasattr(pipeline, "seed") and any(type(each).__name__ in _OPENERS for each in later)


def _methods_behind(kind: type, name: str, seen: set[str]) -> Iterator[CodeType]:
    """Yields the code of a method, and of the methods that it names."""
    code = getattr(getattr(kind, name, None), "__code__", None)
    if isinstance(code, CodeType) and name not in seen:
        seen.add(name)
        yield code
        for each in code.co_names:
            yield from _methods_behind(kind, each, seen)


def _makes_unseeded_generator(code: CodeType) -> bool:
    """Finds `Random()`, `default_rng(time...)` and the like in code that speaks of no seed."""
    if any("seed" in name for name in (*code.co_names, *code.co_varnames)):
        return False
    steps = [each for each in dis.get_instructions(code) if each.opname not in _CALL_PREPARATION]
    for at, step in enumerate(steps[:-2]):
        if step.argval in _GENERATORS and step.opname != "LOAD_CONST":
            following = [each.argval for each in steps[at + 1 : at + 3]]
            if "time" in following or (steps[at + 1].opname, steps[at + 1].arg) == ("CALL", 0):
                return True
    return False
