"""Drive `git bisect` in a worktree of our own."""

import re
from collections.abc import Callable
from typing import Final

from kernelgauge.model.errors import UsageError
from kernelgauge.tools.bisect.criteria import Criterion, Observation
from kernelgauge.workers.checkout import Checkout
from kernelgauge.workers.git import git, try_git

_MOST_NAMES: Final = 3


class NothingWentBad(UsageError):
    """The bad end passes by this criterion, though it may not by another."""


class Bisection:
    def __init__(self, checkout: Checkout, good: str, bad: str, say: Callable[[str], None]) -> None:
        self._checkout, self._good, self._bad, self._say = checkout, good, bad, say

    def title(self, commit: str) -> str:
        return git(
            self._checkout.folder, "log", "-1", "--no-show-signature", "--format=%h %s", commit
        )

    def _observe(
        self, criterion: Criterion, commit: str, keys: frozenset[str] | None
    ) -> Observation:
        git(self._checkout.folder, "checkout", "--quiet", "--force", "--detach", commit)
        git(self._checkout.folder, "clean", "-fdxq")
        return criterion.observe(self._checkout, keys)

    def _require_run(self, seen: Observation, option: str, commit: str) -> None:
        if not (seen.wrong or seen.right):
            obstacle = seen.obstacle.replace(f"{self._checkout.folder}/", "")
            raise UsageError(f"{option} {self.title(commit)} cannot run: {obstacle}")

    def _tell(self, verdict: str, commit: str, why: str = "") -> None:
        why = why.replace(f"{self._checkout.folder}/", "").partition("\n")[0]
        line = f"{verdict:<5} {self.title(commit)}"
        self._say(f"{line} ({why})" if why else line)

    def run(self, criterion: Criterion, *, good_first: bool = False) -> list[str]:
        """The first bad commit; or, beside commits that were skipped, all that may be it."""
        good = self._observe(criterion, self._good, None) if good_first else None
        if good:
            self._require_run(good, "--good", self._good)
        bad = self._observe(criterion, self._bad, None)
        self._require_run(bad, "--bad", self._bad)
        if not bad.wrong:
            raise NothingWentBad(f"nothing is wrong at --bad {self.title(self._bad)}")
        good = good or self._observe(criterion, self._good, frozenset(bad.wrong))
        self._require_run(good, "--good", self._good)
        if not (keys := good.right & bad.wrong.keys()):
            raise UsageError(
                f"it fails at --good {self.title(self._good)} too: try an older commit"
            )
        self._tell("good", self._good)
        self._tell("bad", self._bad, _listed(bad, keys))
        folder = self._checkout.folder
        said = try_git(folder, "bisect", "start", "--no-checkout", self._bad, self._good, "--")
        while said.returncode == 0 and "is the first bad commit" not in said.stdout:
            commit = git(folder, "rev-parse", "BISECT_HEAD")
            seen = self._observe(criterion, commit, keys)
            # A kernel that does not run there says nothing of wrong values, or of a cost.
            wrong = (keys & seen.wrong.keys()) - (seen.stopped - bad.stopped)
            verdict = "bad" if wrong else "good" if _all_right(seen, keys) else "skip"
            unclear = _listed(seen, keys & seen.stopped) or seen.obstacle
            self._tell(
                verdict, commit, {"bad": _listed(seen, wrong), "skip": unclear}.get(verdict, "")
            )
            said = try_git(folder, "bisect", verdict, commit)
        if said.returncode == 0:
            return [git(folder, "rev-parse", "refs/bisect/bad")]
        if "only 'skip'ped commits" not in said.stdout:
            raise UsageError(f"git bisect stopped: {(said.stderr or said.stdout).strip()}")
        suspects = re.findall(r"^[0-9a-f]{40,}$", said.stdout, re.MULTILINE)
        ordered = git(folder, "rev-list", "--reverse", "--topo-order", f"{self._good}..{self._bad}")
        return [commit for commit in ordered.split() if commit in suspects]


def _all_right(seen: Observation, keys: frozenset[str]) -> bool:
    """Whether all keys that were measured are right. A renamed kernel loses its series."""
    return bool(keys & seen.right) and keys.isdisjoint(seen.wrong)


def _listed(seen: Observation, keys: frozenset[str] | set[str]) -> str:
    told = dict.fromkeys(f"{key.partition(' · ')[0]}: {seen.wrong[key]}" for key in sorted(keys))
    return "; ".join(list(told)[:_MOST_NAMES])
