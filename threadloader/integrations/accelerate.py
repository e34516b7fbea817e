"""Accelerate rebuilds every loader as torch's own, which forks. These patches put ours back.

Each acts only on a loader of ours, and leaves the work to Accelerate's own code.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..epochs.agreement import may_be_a_look
from ..epochs.control import EpochControl, SeedRanks
from ..epochs.sampler import samplers_in
from ..epochs.sharding import ShardSampler
from ..epochs.state import automatic_resume
from ..isolation.kinds import is_instance
from ..isolation.patching import divert, once
from ..settings import Settings
from .base import ControlledLoader, options_and_control
from .names import has_names

_MODULE = "accelerate.data_loader"

Loader = ControlledLoader[Any]
Original = Callable[..., Any]  # calls Accelerate's own function; keywords replace its arguments
Arguments = dict[str, Any]  # the arguments that it was given, by name

_ADAPTER = ("DataLoaderAdapter.__init__:base_dataloader", "DataLoaderAdapter._update_state_dict")
_SHARDING = ("get_sampler", "SeedableRandomSampler", "BatchSamplerShard", "IterableDatasetShard")


class AccelerateHook:
    """Applies the patches late, for a loader that was built before Accelerate was imported."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Applies the patches when it is read.

        `Accelerator.prepare` reads this just before it rebuilds a loader, and calls no hook.
        """
        patch_accelerate()
        prepare = getattr(sys.modules.get(_MODULE), "prepare_data_loader", None)
        is_unpatched = prepare is not None and not hasattr(prepare, "__wrapped__")
        if is_unpatched and isinstance(getattr(self, "sampler", None), ShardSampler):
            raise RuntimeError(
                "this version of Accelerate would divide a loader with shard=True again. Use 0.34 "
                "or later, or do not pass the loader to prepare()."
            )
        return False


def patch_accelerate() -> None:
    """Applies the patches, if Accelerate has been imported."""
    if _MODULE in sys.modules:
        _apply_patches()


@once
def _apply_patches() -> None:
    module = sys.modules[_MODULE]
    forks = "it rebuilds the loader as torch's own, which forks and has none of our options"
    if not has_names(module, ["prepare_data_loader", *_ADAPTER, *_SHARDING], forks):
        return  # the other patches would never meet a loader of ours
    _wrap(module.prepare_data_loader, _prepare)
    names = ["skip_first_batches", "SkipBatchSampler", "BatchSamplerShard.__init__:batch_sampler"]
    if has_names(module, names, f"when it skips batches, {forks}"):
        _wrap(module.skip_first_batches, _skip_first_batches)
    for kind in ("DataLoaderShard", "DataLoaderDispatcher"):
        names = [f"{kind}.set_epoch", f"{kind}.__init__:iteration"]
        if has_names(module, names, "set_epoch() does not select the epoch of seed="):
            _wrap(getattr(module, kind).set_epoch, _set_epoch)
    names = ["DataLoaderDispatcher._fetch_batches", "DataLoaderAdapter.state_dict:dl_state_dict"]
    if has_names(module, names, "with dispatch_batches, a state counts batches too early"):
        _wrap_method(module.DataLoaderDispatcher, "_fetch_batches", _fetch_batches)
    if has_names(module, ["DataLoaderAdapter.load_state_dict"], "strict= cannot be passed"):
        _wrap_method(module.DataLoaderAdapter, "load_state_dict", _load_state_dict)
    package = sys.modules["accelerate"]
    if has_names(package, ["Accelerator.load_state"], "it refuses a state that does not fit"):
        _wrap_method(package.Accelerator, "load_state", _load_state)
    if has_names(package, ["Accelerator.gather_for_metrics"], "it needs batches of one size"):
        _wrap_method(package.Accelerator, "gather_for_metrics", _gather_for_metrics)


def _wrap_method(kind: type, name: str, patch: Callable[..., Any]) -> None:
    """Makes a method call `patch`, with the original before its own arguments."""
    method = getattr(kind, name)
    divert(method, lambda: partial(patch, inspect.unwrap(method)))


def _wrap(function: Any, patch: Callable[[Original, Loader, Arguments], Any]) -> None:
    """Makes `function` call `patch` if its first argument is, or holds, a loader of ours."""
    signature = inspect.signature(function)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        loader = _loader_in(next(iter(arguments.values())))
        if not isinstance(loader, ControlledLoader):
            return inspect.unwrap(function)(*args, **kwargs)
        return patch(partial(inspect.unwrap(function), **arguments), loader, arguments)

    divert(function, lambda: dispatch)


def _loader_in(prepared: Any) -> Any:
    return getattr(_adapter_in(prepared), "base_dataloader", prepared)


def _adapter_in(prepared: Any) -> Any:
    on_xla = is_instance(prepared, _MODULE, "MpDeviceLoaderWrapper")
    return prepared.dataloader if on_xla else prepared


def _put_back(prepared: Any, loader: Loader) -> Any:
    """Returns `prepared` with `loader` in the place of the one that Accelerate made."""
    adapter = _adapter_in(prepared)
    if not hasattr(adapter, "base_dataloader"):
        return loader
    adapter.base_dataloader = loader
    adapter._update_state_dict()
    return prepared


def _prepare(run: Original, source: Loader, arguments: Arguments) -> Any:
    settings, history = Settings.of(source), source._epoch_control.history
    if may_be_a_look(settings, history):  # the other ranks may not have counted it
        history.undo_last_pass()
    prepare = _prepare_sharded if settings.shard else _prepare_plain
    if not arguments.get("use_stateful_dataloader"):
        return prepare(run, source, arguments)
    # It would build torchdata's loader and ask for its state, which starts that one's processes.
    prepared = prepare(partial(run, use_stateful_dataloader=False), source, arguments)
    _adapter_in(prepared).use_stateful_dataloader = True
    return prepared


def _prepare_plain(run: Original, source: Loader, arguments: Arguments) -> Any:
    module = sys.modules[_MODULE]
    sampler = module.get_sampler(source)
    had_no_generator = getattr(sampler, "generator", True) is None
    prepared = run()
    loader = source._with_arguments_of(_loader_in(prepared))
    _refuse_to_dispatch_with_skip(_adapter_in(prepared), loader)
    loader.in_order = source.in_order
    ranks = _seed_ranks(source, loader, arguments.get("torch_device_mesh"))
    loader._epoch_control = EpochControl(copy.copy(source._epoch_control.history), ranks)
    loader._share_cache_of(source)
    _keep_skipping(loader, source._epoch_control.batches_to_skip)
    if Settings.of(loader).seeded and had_no_generator:
        # Accelerate gives it one that is seeded from the program's stream, and so not from seed=.
        sampler.generator = None
    seedable = module.get_sampler(loader)
    if isinstance(seedable, module.SeedableRandomSampler) and seedable.generator is None:
        # It would make one during its first epoch, and a later state would not fit a new loader.
        seedable.generator = torch.Generator(torch.get_default_device())
    return _put_back(prepared, loader)


def _prepare_sharded(run: Original, source: Loader, arguments: Arguments) -> Any:
    """Has Accelerate treat the loader as that of a single process."""
    mesh = arguments.get("torch_device_mesh")
    shared = [name for name in ("tp", "cp", "sp") if name in getattr(mesh, "mesh_dim_names", ())]
    clashes = [
        f"{name}=True" for name in ("split_batches", "dispatch_batches") if arguments.get(name)
    ]
    clashes += [f"a device mesh with {name!r}" for name in shared if mesh and mesh[name].size() > 1]
    if clashes:
        raise ValueError(
            f"shard=True gives each rank batches of its own, which contradicts {clashes[0]} in "
            "Accelerate. Leave out one of them."
        )
    alone = {"num_processes": 1, "process_index": 0}
    prepared = run(**alone, **({} if mesh is None else {"torch_device_mesh": None}))
    loader, control = source._with_arguments_of(source), source._epoch_control
    loader._epoch_control = copy.copy(control)
    loader._share_cache_of(source)
    return _put_back(prepared, loader)


def _keep_skipping(loader: Loader, count: int) -> None:
    """Carries over a skip_first_batches() from before, which counts the batches of all ranks."""
    module = sys.modules[_MODULE]
    if count and isinstance(shard := loader._index_sampler, module.BatchSamplerShard):
        shard.batch_sampler = module.SkipBatchSampler(shard.batch_sampler, count)
    else:
        loader._epoch_control.batches_to_skip = count


def seed_ranks_of(loader: Any) -> SeedRanks | None:
    """Returns the ranks that go into the seeds, if Accelerate divides the loader.

    It has all ranks go through one sequence, of which each keeps its share.
    """
    if (shard := _shard_of(loader)) is not None:
        return SeedRanks(order=0, samples=shard.process_index)
    reads_whole_stream = is_instance(loader.dataset, _MODULE, "IterableDatasetShard")
    return SeedRanks(order=0, samples=0) if reads_whole_stream else None


def _shard_of(loader: Any) -> Any:
    samplers = samplers_in(loader._index_sampler)
    return next(
        (each for each in samplers if is_instance(each, _MODULE, "BatchSamplerShard")), None
    )


def _seed_ranks(source: Loader, loader: Loader, device_mesh: object) -> SeedRanks | None:
    is_tensor_parallel = device_mesh is not None and loader.dataset is source.dataset
    return seed_ranks_of(loader) or (SeedRanks(order=0, samples=0) if is_tensor_parallel else None)


def _refuse_to_dispatch_with_skip(adapter: Any, loader: Any) -> None:
    if is_instance(adapter, _MODULE, "DataLoaderDispatcher") and adapter.state.num_processes > 1:
        options, _ = options_and_control(loader)
        if options and options.on_error == "skip":
            raise ValueError(
                'on_error="skip" makes batches of different sizes, from which Accelerate would '
                "drop good samples when it dispatches them. Pass it dispatch_batches=False."
            )


def _skip_first_batches(run: Original, source: Loader, arguments: Arguments) -> Any:
    prepared, settings, control = run(), Settings.of(source), source._epoch_control
    if settings.shard or settings.seeded and not settings.iterable:
        # Accelerate's sampler would renumber the remaining batches, and so change their draws.
        template, skip = source, control.batches_to_skip + arguments.get("num_batches", 0)
    else:
        template, skip = _loader_in(prepared), 0
    loader = source._with_arguments_of(template)
    loader.in_order = source.in_order
    loader._epoch_control = replace(control, batches_to_skip=skip)  # with the source's history
    return _put_back(prepared, loader)


def _set_epoch(run: Original, loader: Loader, arguments: Arguments) -> Any:
    # The adapter also calls it itself, with a count that a `break` leaves standing.
    if arguments["epoch"] != arguments["self"].iteration:
        loader._epoch_control.set_next_epoch(arguments["epoch"])
    run()
    if isinstance(loader.sampler, ShardSampler):
        loader.sampler.epoch_was_set = False


def _fetch_batches(original: Original, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps the dispatcher's read-ahead out of the state.

    The dispatcher reads one batch ahead for each rank, which the state must not count.
    """
    loader = _loader_in(dispatcher)
    _refuse_to_dispatch_with_skip(dispatcher, loader)  # under install(), prepare() came too early
    if not isinstance(loader, ControlledLoader):
        return original(dispatcher, *args, **kwargs)
    state = loader.state_dict()
    fetched = original(dispatcher, *args, **kwargs)
    dispatcher.dl_state_dict = state
    return fetched


def _load_state_dict(original: Original, adapter: Any, state_dict: Any, **options: Any) -> None:
    """Accelerate's `load_state_dict`, with our `strict=` passed on."""
    if options and isinstance(loader := _loader_in(adapter), ControlledLoader):
        loader.load_state_dict(state_dict, **options)
    else:
        original(adapter, state_dict, **options)


def _load_state(original: Original, *args: Any, **kwargs: Any) -> Any:
    with automatic_resume():
        return original(*args, **kwargs)


def _gather_for_metrics(
    original: Original, accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    """Gathers the ranks' results, whatever their sizes.

    They differ under shard=True and on_error="skip", and Accelerate would cut off the wrong ones.
    """
    adapter = accelerator.gradient_state.active_dataloader
    options, control = options_and_control(_loader_in(adapter))
    if not (options and control and (options.shard or options.on_error == "skip")):
        return original(accelerator, input_data, use_gather_object)
    real = _count_before_padding(adapter, control)
    utils = sys.modules["accelerate.utils"]

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)[:real]
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        shares = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(sizes))
        return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])

    try:
        utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return utils.gather_object(input_data if real is None else input_data[:real])
    return utils.recursively_apply(gather, input_data)


def _count_before_padding(adapter: Any, control: EpochControl) -> int | None:
    """Counts the samples of this rank's last batch that do not repeat the first ones."""
    shard, order = _shard_of(_loader_in(adapter)), control.history.order
    if shard is None or order is None or not adapter.end_of_dataloader or adapter.remainder <= 0:
        return None
    size = adapter.total_batch_size // shard.num_processes
    real = min(max(adapter.remainder - shard.process_index * size, 0), size)
    return real - sum(offset < real for offset in order.recent[-1].skipped)
