"""`fieldmark.reproduce`."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from fieldmark import progress
from fieldmark.config.overrides import merge_overrides
from fieldmark.errors import FieldmarkError
from fieldmark.experiments.reproduction.inputs import Inputs
from fieldmark.experiments.reproduction.measures import is_shifted
from fieldmark.experiments.reproduction.output import Outcomes, write_report
from fieldmark.experiments.reproduction.plan import Plan, load_plan
from fieldmark.experiments.reproduction.trainings import Trainings
from fieldmark.experiments.study import Study
from fieldmark.runs.files import user_path

_ARITHMETIC = "Training is in bf16 where the hardware has it. Set precision=fp32 to prevent that."


def reproduce(
    table: str,
    data_root: str | PathLike[str],
    out: str | PathLike[str],
    *,
    only: str | Sequence[str] = (),
    scale: float = 1.0,
    seeds: int = 1,
    trials: int = 0,
    ray: str | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Run a table or ablation of the two papers into `out`. Called again, it resumes.

    Returns plan, title, seeds, departures and figures, each with ours beside the published one;
    with `dry_run`, an estimate in place of the figures. `only` keeps the rows and columns of those
    names, `scale` shortens every training, and `settings` override the paper's.
    """
    plan = load_plan(table).narrowed([only] if isinstance(only, str) else only)
    if not plan.trainings:
        raise FieldmarkError(f"--only leaves nothing of {plan.name} that can be run. Widen it.")
    overrides = merge_overrides(None, settings)
    trainings = Trainings(plan=plan, scale=scale, seeds=seeds, trials=trials, overrides=overrides)
    root, folder = user_path(data_root).absolute(), user_path(out).absolute()
    with progress.quiet_logging(quiet):
        inputs = Inputs(plan, root, needs_weights="backbone" not in overrides)
        cells = trainings.cells(inputs)
        study = Study([*cells.values()], folder)
        departures = [*trainings.departures(), *inputs.departures, *study.planner.notes]
        departures += _standing(plan)
        report = {
            "plan": plan.name,
            "title": plan.title,
            "seeds": seeds,
            "departures": departures + [_ARITHMETIC] * ("precision" not in overrides),
        }
        if dry_run:
            return report | {"estimate": study.estimate()}
        # The plans on the shifted photos share their trainings, and one scores the models again.
        results = study.run(ray, keep_models=is_shifted(plan))
        outcomes = Outcomes(cells, results, folder)
        report["figures"] = [outcomes.figure(entry) for entry in plan.entries]
    write_report(report, study.store)
    return report


def _standing(plan: Plan) -> list[str]:
    """The departures that no option of the command removes."""
    data, methods = plan.paper.get("data", {}), plan.paper["methods"]
    of_data = (data.get(name, {}).get("departure") for name in plan.data)
    of_methods = dict.fromkeys(methods.get(training.method) for training in plan.trainings)
    return [*plan.departures, *plan.paper["departures"], *filter(None, (*of_data, *of_methods))]
