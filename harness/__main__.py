"""The entry point of the `kernelgauge` command."""

import sys

_WITH_WORKERS = {"check", "run", "bench", "mutate", "bisect", "capture"}


def _prepare_workers() -> None:
    from kernelgauge.workers import pool, scratch

    scratch.claim(scratch.socket_folder())
    pool.warm_up()  # its imports are the longest wait, so they start before all else
    scratch.clear_abandoned()


def _run() -> None:
    if _WITH_WORKERS.intersection(sys.argv[1:2]) and {"-h", "--help"}.isdisjoint(sys.argv):
        _prepare_workers()

    from kernelgauge import cli

    cli.main()


def main() -> None:
    try:
        from kernelgauge.workers.interrupts import run_interruptibly

        run_interruptibly(_run)
    except KeyboardInterrupt:  # it came before the handler was in place
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
