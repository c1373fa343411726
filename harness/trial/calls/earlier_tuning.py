"""Make the call that tunes the autotuners before a case, and say which configs the case reused."""

from collections.abc import Iterator
from dataclasses import replace

from kernelgauge import bridge
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, format_params
from kernelgauge.model.options import holds
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import past_known_faults
from kernelgauge.workers import isolation


def after_earlier_tuning(op: Op, sample: Sample, platform: Platform, key: str) -> Platform:
    """The platform on which every run starts with the caches that the `tuned_by` call has left.

    That call is really made, so that the caches hold only what the keys and pruners allow. If it
    raises, the autotuners stay cold. `key` names the case to the pool.
    """
    case = sample.case.earlier_case
    if case is None or sample.earlier is None or not holds(op.where, case.params):
        return platform
    if isolation.loss_at(key):
        return platform
    side = Side(op, op.kernel, Sample(case, [sample.earlier]), platform.device, draws_upstream=True)
    tuning = platform.tuning(case.config, records=True)
    emulation = past_known_faults(op, case.params, platform).emulation
    with (
        isolation.guard(key),
        bridge.session(platform.device, platform.gpu_for(op), tuning, emulation) as session,
    ):
        try:
            side.run()
            platform.synchronize()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            platform.context_lost(error)
            return platform
    return replace(platform, inherited=session.tuner.cache)


def borrowed_configs(trial: Trial) -> Iterator[str]:
    """A sentence for each launch that ran with a config which it could not have chosen."""
    earlier, cold = trial.sample.case.earlier_case, set()
    for decision in trial.kernel.decisions:
        entry = (decision.kernel, decision.key, decision.dtypes)
        if decision.is_cold:
            cold.add(entry)
        if decision.key_lacks is None:
            continue
        chooser = "an earlier launch in this case"
        if earlier is not None and entry not in cold:
            chooser = f"an earlier call with {format_params(earlier.params) or 'other inputs'}"
        missing = ", ".join(decision.key_lacks) or "what tells the two apart"
        yield (
            f"the autotune key of {decision.kernel} leaves out {missing}, so it reuses the config "
            f"that was chosen for {chooser}: {decision.config}"
        )
