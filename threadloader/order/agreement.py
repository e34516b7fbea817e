"""Keeps ranks that share out one order on the same seed and the same epoch.

Each rank counts its own passes over the loader. A pass that only some of them make, such as a look
at a few batches on rank 0, must not count, or their orders would differ from then on.
"""

from torch.utils.data import RandomSampler

from ..settings import Settings
from .group import first_value, group_size, is_unanimous
from .layout import is_at_end, layout_of
from .progress import Progress, SeedRanks
from .sampler import samplers_in
from .sharding import ShardSampler


def shares_one_order(settings: Settings, seed_ranks: SeedRanks | None) -> bool:
    """Whether all ranks shuffle alike, by the seed and the epoch, and each keeps its share."""
    if settings.shard:
        return bool(getattr(settings.sampler, "shuffle", False))
    if not (settings.seeded and seed_ranks and seed_ranks.order == 0):
        return False
    samplers = samplers_in(settings.index_sampler)
    return any(type(each) is RandomSampler and each.generator is None for each in samplers)


def may_be_a_look(settings: Settings, progress: Progress) -> bool:
    """Whether the last pass was broken off, with no sign that the other ranks took part."""
    order = progress.order
    if order is None or group_size() == 1 or order.was_joint:
        return False
    return not is_at_end(order.checkpoint(), layout_of(settings))


def settle_last_pass(settings: Settings, progress: Progress) -> None:
    """Undoes the last pass unless all ranks have made it. Call it before the next one starts."""
    order, chosen = progress.order, _chosen_epoch(settings, progress)
    if order is None or group_size() == 1:
        return
    last = order.position
    if chosen is not None:
        undo = chosen == last.epoch and may_be_a_look(settings, progress)
    elif order.group_size == 1:  # it came before the process group
        undo = True
    else:
        subject = f"left/{_name(settings)}/{last.epoch}/{last.delivered}"
        undo = may_be_a_look(settings, progress) and not is_unanimous(subject)
    if undo:
        progress.undo_last_pass()


def require_agreement(settings: Settings, progress: Progress) -> None:
    """Raises if another rank is about to shuffle differently."""
    if group_size() == 1:
        return
    if not progress.has_compared_seeds:
        seed = first_value(f"seed/{_name(settings)}", settings.seed)
        if seed != str(settings.seed):
            raise ValueError(
                "the ranks share out one order, which needs one seed for all ranks, but this one "
                f"has seed={settings.seed} and another seed={seed}. Do not add the rank to it."
            )
        progress.has_compared_seeds = True
    if not progress.saved and _chosen_epoch(settings, progress) is None:
        ours = progress.epochs_begun
        theirs = first_value(f"epoch/{_name(settings)}/{settings.seed}", ours, once=True)
        if theirs != str(ours):
            raise RuntimeError(
                f"this rank is about to start epoch {ours} and another epoch {theirs}, so samples "
                "would be repeated and lost. Some rank has made a pass over the loader alone. "
                "Call loader.sampler.set_epoch(epoch) before each epoch, or under Accelerate "
                "loader.set_epoch(epoch)."
            )


def _chosen_epoch(settings: Settings, progress: Progress) -> int | None:
    """The next epoch's number, if the program or its framework has set it."""
    if isinstance(settings.sampler, ShardSampler) and settings.sampler.epoch_was_set:
        return settings.sampler.epoch
    return progress.epochs_begun if progress.epoch_was_set else None


def _name(settings: Settings) -> str:
    """What tells a loader from the program's others, alike on all ranks."""
    return f"{settings.dataset_length}/{settings.batch_size}"
