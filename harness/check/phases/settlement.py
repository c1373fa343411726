"""Hold a search's evidence against the op's obligations, once no phase has found a failure."""

from kernelgauge.check.cases.budget import FEWEST_CASES
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.phases.stale import StaleRules
from kernelgauge.check.summaries import LimitSummary, OpenObligations
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.tree import names_output
from kernelgauge.trial.obligations import Claim, left_open, open_for_either_engine
from kernelgauge.trial.workloads.dry_runs import workload_cases


def settle(runner: CaseRunner, limits: LimitSummary, stale: StaleRules) -> OpenObligations:
    op, dtype, ledger = runner.op, runner.dtype, runner.ledger
    claim = Claim(
        dtype,
        search=True,
        guarantees=op.guarantees,
        workloads=list(workload_cases(op, dtype, dry=False)) if runner.settings.workloads else [],
        dry_runs=list(workload_cases(op, dtype)),
    )
    sentences = [*left_open(claim, ledger), *limits.unchecked]
    by_topic = dict(stale.open_by_topic)
    if ledger.cases and not runner.budget.cut_short:
        by_topic |= open_for_either_engine(claim, ledger)
    under_a_topic = {sentence for of_topic in by_topic.values() for sentence in of_topic}
    gaps = [gap for gap in ledger.gaps if gap not in under_a_topic]
    return OpenObligations(sentences, by_topic, gaps, is_unfinished=runner.budget.cut_short)


def require_tolerances_apply(runner: CaseRunner) -> None:
    """Refuse a tolerance for an output that does not exist. Only a whole search can tell."""
    ledger, outputs = runner.ledger, runner.ledger.evidence.names
    is_whole = ledger.search_is_complete and runner.budget.drawn >= FEWEST_CASES
    if not is_whole or ledger.gaps or not outputs:
        return
    for key in runner.op.tolerance:
        if key and not any(names_output(key, name) for name in outputs):
            names = ", ".join(sorted(outputs))
            raise DeclarationError(f"`tolerance` names {key}, but the results are {names}")
