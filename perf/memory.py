"""Show that memory is below torch's total and stays flat over ten times as many batches."""

import sys

from perf.arguments import image_run_parser
from threadloader.tools.bench import BenchError
from threadloader.tools.bench.compare import THREADLOADER, TORCH, start_runners
from threadloader.tools.bench.measure import measure_memory
from threadloader.tools.bench.report import describe_setup, megabytes, table
from threadloader.tools.bench.workload import Workload, default_library, folder_or_generated

ALLOWED_GROWTH = 0.02


def main() -> int:
    parser = image_run_parser("perf.memory", __doc__)
    parser.add_argument("--batches", type=int, default=20, help="length of the short run")
    args = parser.parse_args()
    short, long = args.batches, 10 * args.batches

    peaks = {}
    with folder_or_generated(args.folder) as folder:
        workload = Workload(folder, "train", args.workers, args.batch_size, default_library())
        print(describe_setup(workload), end="\n\n", flush=True)
        with start_runners([TORCH, THREADLOADER]) as runners:
            for name, runner in runners.items():
                readings = runner.call(measure_memory, workload, long)
                peaks[name] = max(readings[:short]), max(readings)

    rows = [
        [name, megabytes(early), megabytes(late), f"{late / early - 1:.1%}"]
        for name, (early, late) in peaks.items()
    ]
    print(table(["loader", f"peak in {short} batches", f"peak in {long}", "growth"], rows))

    early, late = peaks[THREADLOADER.name]
    below = late < peaks[TORCH.name][1]
    flat = late <= early * (1 + ALLOWED_GROWTH)
    print(f"\nBelow torch's total: {'yes' if below else 'NO'}.", end=" ")
    print(f"Flat to within {ALLOWED_GROWTH:.0%}: {'yes' if flat else 'NO'}.")
    return 0 if below and flat else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(f"error: {error}")
