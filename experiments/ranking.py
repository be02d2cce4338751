"""Does `gencallbacks compare` order settings as MNIST's official test set does, and find no winner among equal ones?

Each seed draws other training images, initial weights and coins. The truth is the error, on all 10,000 test images, of
the model that each setting trains on all of those images. The ranking of the three settings sees none of that.
"""

from pathlib import Path
from statistics import fmean

from experiments.tables import Row, markdown, run_config, where
from gencallbacks import compare, load_report

CELLS = [{"seed": seed} for seed in range(100, 120)]
SETTINGS = {
    "fast": ["--model.widths=[128]", "--model.lr=3e-3"],
    "medium": ["--model.widths=[32]", "--model.lr=1e-3"],
    "slow": ["--model.widths=[32]", "--model.lr=3e-4"],
}
# As good as the setting of that name, for all that can be measured, but with another shape and other initial weights.
_ONE_MORE_UNIT = {
    "medium": ["--model.widths=[33]", "--model.lr=1e-3"],
    "slow": ["--model.widths=[33]", "--model.lr=3e-4"],
}
_SMALL = ["--data.size=2000", "--trainer.max_epochs=10", "--generalization.runs=8", "--generalization.engine=stacked"]
# A ranking needs none of these.
_SMALL += [f"--generalization.{each}" for each in ("twins=0", "repeats=0", "checkpoints=0", "probe_pairs=2")]
_OTHER_SEED = 1000


def measure(seed: int, data: Path, folder: Path) -> list[Row]:
    def study(name: str, setting: list[str], own_seed: int = seed) -> str:
        seeds = [f"--data.seed={seed}", f"--seed_everything={own_seed}", f"--generalization.seed={own_seed}"]
        if not (folder / name / "report.json").exists() or not load_report(folder / name).finished:
            run_config("mnist", data, *_SMALL, *setting, *seeds, f"--generalization.out={folder / name}")
        return str(folder / name)

    paths = {name: study(name, setting) for name, setting in SETTINGS.items()}
    again = study("medium-again", SETTINGS["medium"], seed + _OTHER_SEED)
    groups = {"three settings": list(paths.values()), "other seed": [paths["medium"], again]}
    for name, setting in _ONE_MORE_UNIT.items():
        groups[f"other shape, {name}"] = [paths[name], study(f"{name}-wider", setting)]
    return [
        {
            "seed": seed,
            "compared": compared,
            "rank": rank,
            "setting": entry.name,
            "heldout_loss": entry.heldout_loss,
            **{key: getattr(entry.behind, key) for key in ("value", "low", "high", "status")},
            "test_error": entry.report.model.gap.heldout_loss,
        }
        for compared, studies in groups.items()
        for rank, entry in enumerate(compare(studies).ranking, 1)
    ]


def summarise(rows: list[Row]) -> None:
    three, seeds = where(rows, compared="three settings"), sorted({row["seed"] for row in rows})
    means = {
        name: [fmean(row[key] for row in where(three, setting=name)) for key in ("test_error", "heldout_loss")]
        for name in SETTINGS
    }
    markdown(["setting", "test error", "held-out error of the runs"], ([name, *each] for name, each in means.items()))
    truth, orders = sorted(means, key=means.__getitem__), [where(three, seed=seed) for seed in seeds]
    right = sum([row["setting"] for row in order] == truth for order in orders)
    own = sum(order == sorted(order, key=lambda row: row["test_error"]) for order in orders)
    print(f"Of {len(seeds)} seeds, {right} have the order of the mean test errors, and {own} that of their own.\n")
    counts = []
    for compared in dict.fromkeys(row["compared"] for row in rows):
        statuses = [{row["status"] for row in where(rows, compared=compared, seed=seed)} for seed in seeds]
        counts.append([compared, sum(each == {"ok"} for each in statuses), sum("noise" not in x for x in statuses)])
    # Two seeds of one setting get no winner whatever their losses, so only the last column tests their intervals.
    markdown(["compared", f"winners in {len(seeds)} seeds", "every interval clear of 0"], counts)
