"""The entry point of the `kernelgauge` command."""

import sys


def main() -> None:
    has_workers = not {"check", "run", "bench", "mutate", "bisect", "capture"}.isdisjoint(
        sys.argv[1:2]
    )
    if has_workers and {"-h", "--help"}.isdisjoint(sys.argv):
        from kernelgauge.runner.process import pool

        pool.warm_up()  # its imports are the longest wait, so they start before all else

    from kernelgauge import cli

    cli.main()


if __name__ == "__main__":
    main()
