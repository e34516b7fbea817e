"""Accelerate rebuilds every loader as torch's own, which forks. These patches put ours back.

Each acts only on a loader of ours, and leaves the work to Accelerate's own code.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..engine.history import EpochControl
from ..isolation.kinds import is_instance
from ..loader import DataLoader
from ..order.agreement import may_be_a_look
from ..order.progress import SeedRanks
from ..order.sampler import samplers_in
from ..order.sharding import ShardSampler
from ..order.state import automatic_resume
from ..patching import Loss, When, divert, patch
from ..settings import Settings
from .takeover import options_and_control

_MODULE, _MAIN = "accelerate.data_loader", "accelerate.accelerator"

Loader = DataLoader[Any]
Original = Callable[..., Any]  # calls Accelerate's own function; keywords replace its arguments
Arguments = dict[str, Any]  # the arguments that it was given, by name

_FORKS = "it rebuilds the loader as torch's own, which forks and has none of our options"


def _warns(*names: str, without: str, needs: Sequence[str] = (), module: str = _MODULE) -> Any:
    return patch(module, When.LOADER, names, needs=needs, loss=Loss.FEATURE, without=without)


@patch(
    _MODULE,
    When.LOADER,
    [],
    needs=[
        *("DataLoaderAdapter.__init__:base_dataloader", "DataLoaderAdapter._update_state_dict"),
        *("get_sampler", "SeedableRandomSampler", "BatchSamplerShard", "IterableDatasetShard"),
    ],
    loss=Loss.FEATURE,
    without=f"{_FORKS}. One with seed= or shard=True is refused",
)
def _can_put_back(_: Any) -> None:
    """The loader inside Accelerate's adapter is replaced by ours. With `seed=`, the generator that
    Accelerate gives a sampler is removed, and a seedable sampler is given its own early."""


@_warns("prepare_data_loader", without=_FORKS)
def _keep_our_loader(module: Any) -> None:
    """It rebuilds any loader as torch's or torchdata's."""
    _wrap(module.prepare_data_loader, _prepare)


@_warns(
    "skip_first_batches",
    needs=["SkipBatchSampler", "BatchSamplerShard.__init__:batch_sampler"],
    without=_FORKS,
)
def _keep_our_loader_when_skipping(module: Any) -> None:
    """It rebuilds any loader as torch's or torchdata's."""
    _wrap(module.skip_first_batches, _skip_first_batches)


@patch(
    _MODULE,
    When.LOADER,
    ["DataLoaderShard.set_epoch", "DataLoaderDispatcher.set_epoch"],
    needs=["DataLoaderShard.__init__:iteration", "DataLoaderDispatcher.__init__:iteration"],
    without="set_epoch() would not select the epoch",
    matters_to=lambda settings: settings.seeded or settings.shard,
)
def _follow_set_epoch(module: Any) -> None:
    """`seed=` follows the epoch that you set."""
    _wrap(module.DataLoaderShard.set_epoch, _set_epoch)
    _wrap(module.DataLoaderDispatcher.set_epoch, _set_epoch)


@patch(
    _MODULE,
    When.LOADER,
    ["DataLoaderDispatcher._fetch_batches"],
    needs=["DataLoaderAdapter.state_dict:dl_state_dict"],
    without="a stream's state would count batches too early",
    matters_to=lambda settings: settings.iterable and _can_put_back.is_applied,
)
def _leave_out_read_ahead(module: Any) -> None:
    """It reads a batch ahead for each rank, which the state must not count."""
    _wrap_method(module.DataLoaderDispatcher, "_fetch_batches", _fetch_batches)


@_warns("DataLoaderAdapter.load_state_dict", without="strict= cannot be passed")
def _pass_strict_on(module: Any) -> None:
    """It passes `strict=` on."""
    _wrap_method(module.DataLoaderAdapter, "load_state_dict", _load_state_dict)


@_warns("Accelerator.load_state", without="a state that does not fit is refused", module=_MAIN)
def _resume_leniently(module: Any) -> None:
    """It implies `strict=False`."""
    _wrap_method(module.Accelerator, "load_state", _load_state)


@patch(
    _MAIN,
    When.LOADER,
    ["Accelerator.gather_for_metrics"],
    without="it would cut off the wrong samples",
    matters_to=lambda settings: settings.shard or settings.on_error == "skip",
)
def _gather_uneven_batches(module: Any) -> None:
    """Under `shard=True` and `on_error="skip"`, batches differ in size."""
    _wrap_method(module.Accelerator, "gather_for_metrics", _gather_for_metrics)


def _wrap_method(kind: type, name: str, action: Callable[..., Any]) -> None:
    """Makes a method call `action`, with the original before its own arguments."""
    method = getattr(kind, name)
    divert(method, lambda: partial(action, inspect.unwrap(method)))


def _wrap(function: Any, action: Callable[[Original, Loader, Arguments], Any]) -> None:
    """Makes `function` call `action` if its first argument is, or holds, a loader of ours."""
    signature = inspect.signature(function)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        loader = _loader_in(next(iter(arguments.values())))
        if not isinstance(loader, DataLoader):
            return inspect.unwrap(function)(*args, **kwargs)
        return action(partial(inspect.unwrap(function), **arguments), loader, arguments)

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
    if _can_put_back.problem:
        if settings.seeded or settings.shard:
            _can_put_back.require()
        return run()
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
        loader._epoch_control.history.set_next_epoch(arguments["epoch"])
    run()
    if isinstance(loader.sampler, ShardSampler):
        loader.sampler.epoch_was_set = False


def _fetch_batches(original: Original, dispatcher: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps the dispatcher's read-ahead out of the state.

    The dispatcher reads one batch ahead for each rank, which the state must not count.
    """
    loader = _loader_in(dispatcher)
    _refuse_to_dispatch_with_skip(dispatcher, loader)  # under install(), prepare() came too early
    if not isinstance(loader, DataLoader):
        return original(dispatcher, *args, **kwargs)
    state = loader.state_dict()
    fetched = original(dispatcher, *args, **kwargs)
    dispatcher.dl_state_dict = state
    return fetched


def _load_state_dict(original: Original, adapter: Any, state_dict: Any, **options: Any) -> None:
    """Accelerate's `load_state_dict`, with our `strict=` passed on."""
    if options and isinstance(loader := _loader_in(adapter), DataLoader):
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
