"""Whether a study's copies are the user's learner, by the courses that they and the user's fit have taken."""

from collections.abc import Sequence

from gencallbacks._course import Course, shared_differences
from gencallbacks._plan import MIN_RUNS
from gencallbacks._store.records import Manifest, Record, Request
from gencallbacks._store.store import Store

LEFT_OUT = "left out"


def differences(manifest: Manifest, request: Request, records: Sequence[Record]) -> dict[str, str]:
    """How all runs differ from the user's fit, by kind, less what has been found harmless."""
    runs = [Course.of(record.course) for record in records if record.course]
    if len(runs) < MIN_RUNS:
        return {}
    found = shared_differences(runs, Course.of(manifest.course))
    if request.left_out:
        found[LEFT_OUT] = f"they train without {request.left_out}, and no replay has shown that this changes nothing"
    return {kind: how for kind, how in found.items() if kind not in request.excused}


def differences_in(store: Store) -> dict[str, str]:
    return differences(store.manifest, store.read_request(), store.read_all()[1])


def another_learner(manifest: Manifest, request: Request, records: Sequence[Record]) -> str:
    """The reason that the runs' figures are withheld, with a remedy. Empty if they are not."""
    found = differences(manifest, request, records)
    if not found:
        return ""
    counts_steps = not manifest.equal_steps and found.keys() & {"rates", "weights", "epochs"}
    remedy = 'If your code counts steps, pass `match="steps"`. ' if counts_steps else ""
    remedy += "errors.log says why a callback failed in a copy. " if "callback" in request.left_out else ""
    return (
        f"The copies are another learner than yours, so their figures are withheld: {'; '.join(found.values())}. "
        f"{remedy}`Study` trains with your own script."
    )
