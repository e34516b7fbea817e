"""Measure this loader beside its peers, print Markdown tables, and draw the README's chart."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import torchvision

from perf.arguments import image_run_parser
from perf.peers.contenders import BASELINE, CONTENDERS, our_match, peer_versions, why_missing
from perf.peers.recipes import RECIPES, Workload
from perf.peers.same_work import ALLOWED_ERROR, pixel_error
from threadloader.tools.bench import BenchError
from threadloader.tools.bench.compare import Result, compare, start_runners
from threadloader.tools.bench.report import describe_setup, ratio_with_range, results_table, table
from threadloader.tools.bench.rounds import ratios
from threadloader.tools.bench.workload import folder_or_generated, read_into_cache


def main() -> None:
    parser = image_run_parser("perf.peers", __doc__)
    parser.add_argument("--recipe", choices=RECIPES, help="only this one (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="length of one timing")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw into this .svg or .png")
    args = parser.parse_args()
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")

    results, errors = {}, {}
    with folder_or_generated(args.folder) as folder:
        workloads = [
            Workload(folder, recipe, args.workers, args.batch_size, "torchvision")
            for recipe in ([args.recipe] if args.recipe else RECIPES)
        ]
        read_into_cache(workloads[0])
        print(describe_setup(workloads[0]))
        print(f"- Peers: {', '.join([f'torchvision {torchvision.__version__}', *peer_versions()])}")
        print(f"- Medians of {args.rounds} alternating rounds of {args.seconds:g} s", flush=True)

        for workload in workloads:
            with start_runners(CONTENDERS[workload.recipe]) as runners:
                runners = without_missing(runners)
                results[workload.recipe] = compare(runners, workload, args.rounds, args.seconds)
                errors |= check_same_work(runners, workload, errors)
            print(f"\n{workload.recipe}: {RECIPES[workload.recipe]}\n")
            print(results_table(results[workload.recipe], BASELINE.name), flush=True)

    print(f"\n{lead_table(results, errors)}")
    if args.chart:
        from perf.peers.chart import draw_chart

        caption = f"Images a second with {args.workers} workers each; higher is better"
        usual = {recipe: row for recipe, row in results.items() if recipe != "squash"}
        draw_chart(usual or results, BASELINE.name, caption, args.chart)


def without_missing(runners):
    present = {}
    for name, runner in runners.items():
        if reason := why_missing(runner):
            print(f"- Skipped {name}: {reason}", flush=True)
        else:
            present[name] = runner
    return present


def check_same_work(runners, workload: Workload, checked: dict[str, float]) -> dict[str, float]:
    """The pixel error of each contender that has none yet, on a fixed recipe that it can run."""
    errors = {}
    for name in runners.keys() - checked.keys():
        recipe = "eval" if runners[name].contender in CONTENDERS["eval"] else "squash"
        errors[name] = error = runners[name].call(pixel_error, replace(workload, recipe=recipe))
        if error > ALLOWED_ERROR:
            raise BenchError(f"{name} is {error:.1f} levels from torchvision: not the same work")
    return errors


def lead_table(results: dict[str, dict[str, Result]], errors: dict[str, float]) -> str:
    def lead(name: str, row: dict[str, Result]) -> str:
        if name not in row:
            return ""
        ours = our_match(name)
        return "1" if name == ours else ratio_with_range(ratios(row[ours].rates, row[name].rates))

    rows = [
        [name, *(lead(name, row) for row in results.values()), f"{errors[name]:.2f}"]
        for name in dict.fromkeys(name for row in results.values() for name in row)
    ]
    header = ["loader", *(f"our lead, {recipe}" for recipe in results), "pixel error"]
    return table(header, rows)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
