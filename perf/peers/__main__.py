"""Measure this loader beside its peers, print Markdown tables, and draw the README's chart."""

import importlib.util
import sys
from pathlib import Path

import torchvision

from perf.arguments import image_run_parser
from perf.peers.contenders import BASELINE, CONTENDERS, peer_versions, why_missing
from perf.peers.same_work import ALLOWED_ERROR, eval_pixel_error
from threadloader.bench import BenchError
from threadloader.bench.compare import THREADLOADER, Result, compare, start_runners
from threadloader.bench.report import describe_setup, ratio_with_range, results_table, table
from threadloader.bench.rounds import ratios
from threadloader.bench.workload import RECIPES, Workload, folder_or_generated, read_into_cache


def main() -> None:
    parser = image_run_parser("perf.peers", __doc__)
    parser.add_argument("--recipe", choices=RECIPES, help="only this one (default: both)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="length of one timing")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw into this .svg or .png")
    args = parser.parse_args()
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")

    results, errors = {}, {}
    contenders = CONTENDERS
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
            with start_runners(contenders) as runners:
                runners = without_missing(runners)
                contenders = [runner.contender for runner in runners.values()]
                results[workload.recipe] = compare(runners, workload, args.rounds, args.seconds)
                errors = errors or check_same_work(runners, workload)
            print(f"\n{workload.recipe}: {RECIPES[workload.recipe]}\n")
            print(results_table(results[workload.recipe], BASELINE.name), flush=True)

    print(f"\n{lead_table(results, errors)}")
    if args.chart:
        from perf.peers.chart import draw_chart

        caption = f"Images a second with {args.workers} workers each; higher is better"
        draw_chart(results, BASELINE.name, caption, args.chart)


def without_missing(runners):
    present = {}
    for name, runner in runners.items():
        if reason := why_missing(runner):
            print(f"- Skipped {name}: {reason}", flush=True)
        else:
            present[name] = runner
    return present


def check_same_work(runners, workload: Workload) -> dict[str, float]:
    errors = {name: runner.call(eval_pixel_error, workload) for name, runner in runners.items()}
    for name, error in errors.items():
        if error > ALLOWED_ERROR:
            raise BenchError(f"{name} is {error:.1f} levels from torchvision: not the same work")
    return errors


def lead_table(results: dict[str, dict[str, Result]], errors: dict[str, float]) -> str:
    rows = []
    for name, error in errors.items():
        leads = [
            "1"
            if name == THREADLOADER.name
            else ratio_with_range(ratios(row[THREADLOADER.name].rates, row[name].rates))
            for row in results.values()
        ]
        rows.append([name, *leads, f"{error:.2f}"])
    header = ["loader", *(f"threadloader's lead, {recipe}" for recipe in results), "pixel error"]
    return table(header, rows)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
