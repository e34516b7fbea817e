"""The text of `explain()`."""

from ..cache.cache import Cache
from ..images.local import ASKED, BY_KERNEL, DECODED, RAN, Report
from ..images.pipeline import describe, make_stages
from ..images.replaced import replaced_function
from ..settings import Settings
from .cache_advice import describe_cache
from .choice import RouteChoice, choose_route
from .samples import NativeSamplesRoute

_MOST_NAMED = 3


def explain(settings: Settings, report: Report, cache: Cache, turns: str | None) -> str:
    """Describes the route and gives advice. `report` counts the latest epoch's images."""
    choice = choose_route(settings)
    is_native = choice.native_catalog and choice.route is not NativeSamplesRoute
    decoded = [f"{count:,} by {name}" for name, count in _tally(report, DECODED)]
    asked = [f"{name} ({count:,})" for name, count in _tally(report, ASKED)[:_MOST_NAMED]]
    ran = [] if is_native else sorted(name for name, _ in _tally(report, RAN))
    lines = [
        ("route", f"{choice.name} (native)" if is_native else "python"),
        ("why", choice.why),
        *(("steps", steps) for steps in _steps(choice)),
        ("turns", turns and f"workers load one sample at a time, since {turns}"),
        ("images", decoded and f"decoded so far in the latest epoch: {', '.join(decoded)}"),
        ("kernel", ", ".join(ran)),
        ("pillow", asked and f"needed the pixels for {', '.join(asked)}"),
        ("cache", describe_cache(settings, choice, report, cache)),
        ("faster", "; ".join(_advice(settings, choice, report))),
    ]
    return "\n".join(f"{label + ':':<8}{text}" for label, text in lines if text)


def _tally(report: Report, subject: str) -> list[tuple[str, int]]:
    return [(name, n) for (kind, name), n in report.most_common() if kind == subject and name and n]


def _steps(choice: RouteChoice) -> dict[str, None]:
    """One line for each different transform of a known dataset."""
    lines = []
    for inner in choice.catalog.recognised() if choice.native_catalog else ():
        stages = inner.stages
        if stages and choice.route is NativeSamplesRoute:
            stages = make_stages([inner.dataset.transform], stages[0].mode, exact=True)
        lines.append(describe(stages))
    return dict.fromkeys(lines)


def _advice(settings: Settings, choice: RouteChoice, report: Report) -> list[str]:
    advice = [choice.faster] if choice.faster else []
    if sum(count for _, count in _tally(report, DECODED)) > 2 * report[BY_KERNEL]:
        advice.append("the kernel decodes only plain baseline JPEGs, and only what the crop keeps")
    if choice.name == "python" and (replaced := replaced_function()):
        advice.append(f"leave {replaced} as it is: the kernel cannot stand in for a replacement")
    if not settings.threaded and choice.name != "arrays":
        advice.append('workers, with num_workers="auto"')
    return advice or ["more workers, while there are free cores or the storage is slow"]
