"""The text of `explain()`."""

from ..cache.cache import Cache
from ..images.local import ASKED, BY_KERNEL, DECODED, RAN, STEPS, Report
from ..images.planning import describe
from ..images.replaced import replaced_function
from ..settings import Settings
from .cache_advice import describe_cache
from .route import Route, choose_route

_MOST_NAMED = 3


def explain(settings: Settings, report: Report, cache: Cache, turns: str | None) -> str:
    """Describes the route and gives advice. `report` counts the latest epoch's images."""
    route = choose_route(settings)
    is_native = route.makes_whole_batches
    decoded = [f"{count:,} by {name}" for name, count in _tally(report, DECODED)]
    asked = [f"{name} ({count:,})" for name, count in _tally(report, ASKED)[:_MOST_NAMED]]
    ran = [] if is_native else sorted(name for name, _ in _tally(report, RAN))
    lines = [
        ("route", f"{route.name} (native)" if is_native else "python"),
        ("why", route.why),
        *(("steps", steps) for steps in _steps(route, report)),
        ("turns", turns and f"workers load one sample at a time, since {turns}"),
        ("images", decoded and f"decoded so far in the latest epoch: {', '.join(decoded)}"),
        ("kernel", ", ".join(ran)),
        ("pillow", asked and f"needed the pixels for {', '.join(asked)}"),
        ("cache", describe_cache(settings, route, report, cache)),
        ("faster", "; ".join(_advice(settings, route, report))),
    ]
    return "\n".join(f"{label + ':':<8}{text}" for label, text in lines if text)


def _tally(report: Report, subject: str) -> list[tuple[str, int]]:
    return [(name, n) for (kind, name), n in report.most_common() if kind == subject and name and n]


def _steps(route: Route, report: Report) -> dict[str, None]:
    """The plans of a known dataset, or else those that the latest epoch has used."""
    planned = [describe(known.runs) for known in route.known]
    return dict.fromkeys(
        planned if any(planned) else [text for kind, text in report if kind == STEPS]
    )


def _advice(settings: Settings, route: Route, report: Report) -> list[str]:
    advice = [route.faster] if route.faster else []
    if sum(count for _, count in _tally(report, DECODED)) > 2 * report[BY_KERNEL]:
        advice.append("the kernel decodes plain JPEGs and PNGs, and baseline JPEGs fastest")
    if route.name == "python" and (replaced := replaced_function()):
        advice.append(f"leave {replaced} as it is: the kernel cannot stand in for a replacement")
    if not settings.threaded and route.name != "arrays":
        advice.append('workers, with num_workers="auto"')
    return advice or ["more workers, while there are free cores or the storage is slow"]
