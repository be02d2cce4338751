import json
import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import plotly.io
import pytest
import wandb
from google.protobuf.json_format import MessageToDict
from lightning.pytorch.loggers import WandbLogger
from wandb.proto.wandb_internal_pb2 import Record

from gencallbacks import GapMonitor, WeightTracker, load_report
from gencallbacks._cli import run as command
from gencallbacks._cli.main import main
from gencallbacks._show.charts import chart
from gencallbacks._show.names import bound_title
from gencallbacks._show.panels import panels
from gencallbacks._show.wandb import log_report, log_tables
from gencallbacks._show.wandb_account import workspace
from gencallbacks._study import publish
from tests.store.test_released_studies import figures
from tests.support.reports import QUICK_TOY, by_hand, released
from tests.support.stores import FORMAT_1
from tests.support.training import ROOT, Net, fit, loader, measure, seeded, small, strict_json

pytestmark = pytest.mark.slow
ENDS = ("value", "low", "high", "null", "status")
BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4


class Chatty(Net):
    def on_train_end(self):
        wandb.log({"ended": 1})


@pytest.fixture(autouse=True)
def _own_wandb(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    yield
    wandb.finish()
    wandb.teardown()


@pytest.fixture
def logger(tmp_path):
    return WandbLogger(save_dir=tmp_path, offline=True, project="test")


def records(kind):
    """Reads the offline run's log (LevelDB's log format), since no command of wandb's reads it in every version."""
    # An older wandb may write the end of the file after `finish()` has returned.
    wandb.teardown()
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    data, at, pieces, found = file.read_bytes(), HEADER, b"", []
    while at < len(data):
        size, place = struct.unpack_from("<4xHB", data, at)
        pieces += data[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if (padding := -at % BLOCK) < HEADER:
            at += padding
        if place in (WHOLE, LAST):
            found.append(MessageToDict(Record.FromString(pieces), preserving_proto_field_name=True))
            pieces = b""
    return [record[kind] for record in found if kind in record]


def history():
    return [
        {item.get("key") or ".".join(item["nested_key"]): json.loads(item["value_json"]) for item in record["item"]}
        for record in records("history")
    ]


def table(key, prefix=""):
    (file,) = Path("wandb").glob(f"offline-run-*/files/media/table/{prefix}generalization/{key}_[0-9]*.json")
    content = json.loads(file.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_the_users_run_keeps_its_metrics_and_its_axis_and_stays_open(logger):
    options = {"logger": logger, "max_epochs": 2, "log_every_n_steps": 10}
    report = measure(seeded(Chatty), loader(160), engine="lightning", checkpoints=4, trainer=options).report
    assert wandb.run is logger.experiment
    assert logger.experiment.summary["generalization/gap"] == report.gap.value
    assert logger.experiment.summary["generalization/bounds/contraction_status"] == report.bounds["contraction"].status
    logger.experiment.log({"afterwards": 1})
    wandb.finish()

    rows = history()
    assert [row["trainer/global_step"] for row in rows if "train_loss" in row] == [9, 19]
    assert {row.get("trainer/global_step") for row in rows} <= {9, 19, None}
    assert sum("ended" in row for row in rows) == sum("afterwards" in row for row in rows) == 1
    axes = {metric.get("name"): metric.get("step_metric") for metric in records("metric")}
    assert axes["generalization/gap"] == "generalization/runs"


class Stepping(Net):
    def on_train_epoch_end(self):
        wandb.log({"ended": self.current_epoch}, step=self.global_step)


@pytest.mark.parametrize("runs", [4, 0])
def test_the_report_leaves_the_step_so_a_later_value_at_that_step_is_kept(logger, runs):
    callback = small(runs=runs, twins=0, checkpoints=2 if runs else 0)
    trainer = fit(
        seeded(Stepping), [callback], val=loader(seed=1), logger=logger, log_every_n_steps=1000, limit_val_batches=0
    )
    assert wandb.run.step == trainer.global_step == 8
    assert "generalization/figures" in wandb.run.summary.keys()  # noqa: SIM118
    wandb.log({"test_accuracy": 0.9}, step=trainer.global_step)
    wandb.finish()
    first, last = history()
    assert (first["_step"], last["_step"], last["ended"], last["test_accuracy"]) == (4, 8, 1, 0.9)
    assert last["generalization/figures._type"] == "table-file"
    assert sum(value == "plotly-file" for value in last.values()) == len(panels(callback.report))


def test_every_panel_holds_the_stored_report(logger, study):
    log_report(report := load_report(study), logger.experiment, share_examples=True)
    stored = {**strict_json(study / "report.json"), "examples": load_report(study).to_dict()["examples"]}
    wandb.finish()
    rows, curve, layers = history(), stored["curve"], stored["layers"]

    def over_epochs(**picks):
        return {(name, point["epoch"]): pick(point) for name, pick in picks.items() for point in curve}

    bounds = {bound_title(key): (lambda m, key=key: m["bounds"][key]) for key in curve[0]["bounds"]}
    whole = [{"name": "whole network", "transport": stored["transport"]}, *layers]
    expected = {
        "bounds": {
            ("gap", "observed gap"): stored["gap"],
            **{("bound", bound_title(k)): b for k, b in stored["bounds"].items()},
        },
        "bounds_by_epoch": over_epochs(**{"observed gap": lambda m: m["gap"]}, **bounds),
        "information_by_epoch": over_epochs(
            **{
                "in the weights": lambda m: m["information"],
                "in the outputs": lambda m: m["information_in_outputs"],
                "in the loss": lambda m: m["information_in_loss"],
            }
        ),
        "transport_by_epoch": over_epochs(
            lower=lambda m: m["transport"]["lower"], upper=lambda m: m["transport"]["upper"]
        ),
        "information_by_layer_and_epoch": {
            (f"after {layer['name']}", m["epoch"]): m["layer_information"][i]
            for i, layer in enumerate(layers)
            for m in curve
        },
        "information_by_layer": {
            ("information", "all weights"): stored["information"],
            ("information", "after </script><b>"): layers[0]["information"],
            ("information", "after =1+1: outputs"): stored["information_in_outputs"],
        },
        "eta_by_layer": {("eta", layer["name"]): layer["eta"] for layer in layers},
        "transport": {(end, each["name"]): each["transport"][end] for each in whole for end in ("lower", "upper")},
        "ladder": {
            ("metric", name.replace("_", " ")): figure
            for name, figure in stored["ladder"].items()
            if figure["value"] is not None
        },
    }
    for key, by_place in expected.items():
        logged = {(row["series"], row["x"]): row for row in table(f"charts/{key}_table")}
        assert logged.keys() == by_place.keys()
        for place, row in logged.items():
            assert [row[end] for end in ENDS] == [by_place[place].get(end) for end in ENDS]
            assert row["status"] in row["label"]
    known = sum(example["memorisation"] is not None for example in stored["examples"])
    assert sum(row["value"] for row in table("charts/memorisation_table")) == known
    only_some = ("picture", "suggested_label", "path")
    assert table("examples") == [{k: v for k, v in each.items() if k not in only_some} for each in stored["examples"]]
    assert [row["information"] for row in table("layers")] == [layer["information"]["value"] for layer in layers]
    points = [(row["epoch"], row["gap"]) for row in table("curve")]
    assert points == [(point["epoch"], point["gap"]["value"]) for point in curve]
    (media,) = Path("wandb").glob("offline-run-*/files")
    assert sum((media / name).exists() for name in rows[-1]["generalization/most_memorised.filenames"]) == 24
    (artifact,) = [each for each in records("artifact") if each["type"] == "generalization-report"]
    files = {file["path"] for file in artifact["manifest"]["contents"]}
    assert files == {"report.json", "examples.safetensors", "report.html", "examples.csv", "suspects.csv"}

    logged = {key.split(".")[0] for row in rows for key in row}
    layout = workspace(report, "entity", "project", share_examples=True)._to_model().model_dump_json()
    named = {part.split('"')[0].rstrip("\\") for part in layout.split("generalization/")[1:]} - {
        "model_gap",
        "model/privacy/weights",
        "model/privacy/outputs",
    }
    assert len(named) > 10
    assert {f"generalization/{name}" for name in named} <= logged
    (curves,) = [each for each in workspace(report, "entity", "project").sections if each.name == "Over epochs"]
    drawn = {column for panel in curves.panels for column in panel.chart_fields.values()}
    assert {"epoch", "gap", "eta", "bounds/contraction"} <= drawn & table("curve")[-1].keys()


@pytest.mark.parametrize("share_examples", [False, True])
def test_wandb_gets_the_audits_rates_and_never_the_flagged_examples(logger, share_examples):
    report = replace(by_hand(), examples=[])
    log_report(report, logger.experiment, share_examples=share_examples)
    assert logger.experiment.summary["generalization/model/privacy/weights"] == 0.31
    wandb.finish()
    (artifact,) = [each for each in records("artifact") if each["type"] == "generalization-report"]
    sent = {file["path"]: Path(file["local_path"]) for file in artifact["manifest"]["contents"]}
    assert sent.keys() == {"report.json", "report.html"}
    privacy = load_report(sent["report.json"]).model.privacy
    assert (privacy.weights.value, privacy.exposed) == (0.31, [])
    assert [row["value"] for row in table("charts/model_exposed_by_level_table")] == [1, 2]
    flagged = re.compile(rb"(?<![\d.])987650\b")
    assert flagged.search(json.dumps(report.to_dict()).encode())
    kept = [file for folder in ("wandb", "home") for file in Path(folder).rglob("*") if file.is_file()]
    assert not [file for file in kept if flagged.search(file.read_bytes())]


def test_figures_of_the_earlier_method_have_keys_and_a_table_of_their_own(logger):
    log_report(report := released(), logger.experiment)
    summary = dict(logger.experiment.summary)
    wandb.finish()
    assert summary["generalization/earlier_method/eta"] == report.contraction.eta.value
    assert not {"generalization/eta", "generalization/eta_status", "generalization/curve/eta"} & summary.keys()
    assert {row["information"] for row in table("layers")} == {None}
    swapped = [row["value"] for row in table("earlier_method") if row["figure"] == "swapped_loss by layer"]
    assert swapped == [layer.swapped_loss.value for layer in report.layers]


def test_each_chart_is_the_pages_own_whatever_the_users_template(logger, study, monkeypatch):
    monkeypatch.setattr(plotly.io.templates, "default", "plotly_dark")
    log_report(report := load_report(study), logger.experiment, share_examples=True)
    files = Path(logger.experiment.dir)
    wandb.finish()
    row = history()[-1]
    assert sum(value == "plotly-file" for value in row.values()) == len(panels(report)) > 10
    for panel in panels(report):
        logged = json.loads((files / row[f"generalization/charts/{panel.key}.path"]).read_text())
        own = json.loads(json.dumps(chart(panel)))
        assert logged["data"] == [{"type": "scatter", **trace} for trace in own["data"]]
        assert all(logged["layout"][axis] == own["layout"][axis] for axis in ("xaxis", "yaxis"))
        assert logged["layout"]["title"]["text"].replace("<br>", " ") == panel.title
        assert "layout" not in logged["layout"].get("template", {})


def test_a_second_report_leaves_nothing_of_the_first_and_all_that_is_not_a_reports(logger, study):
    first, run = load_report(study), logger.experiment
    second = replace(first, information=replace(first.information, status="noise"), curve=[], layers=[], examples=[])
    second = replace(
        second, model=None, checks=[], bounds={key: first.bounds[key] for key in ("contraction", "no_contraction")}
    )
    others = [
        "generalization/monitor/gap",
        "generalization/norm/net",
        "generalization/mine",
        "generalization/mine_status",
    ]
    run.log(dict.fromkeys(others, 1))
    log_report(first, run, prefix="kept-")
    log_report(first, run, share_examples=True)
    log_report(second, run)
    log_report(second, run, prefix="alone-")

    run.log({"closes the row": 1})
    summary = dict(run.summary)
    keys = {key for key, value in summary.items() if value is not None}
    alone = {key.removeprefix("alone-") for key in keys if key.startswith("alone-")}
    assert {key for key in keys if key.startswith("generalization/")} == alone | set(others)
    assert "generalization/information" not in keys
    assert run.summary["kept-generalization/information"] == first.information.value


def test_the_curve_has_no_value_for_a_checkpoint_that_is_noise(logger, study):
    report = load_report(study)
    last = replace(report.curve[-1], gap=replace(report.curve[-1].gap, status="noise"))
    log_report(replace(report, curve=[*report.curve[:-1], last]), logger.experiment)
    wandb.finish()
    assert (table("curve")[-1]["gap"], table("curve")[-1]["gap_high"]) == (None, last.gap.high)


def test_the_shared_report_keeps_every_figure_and_status(logger, study):
    log_report(report := load_report(study), logger.experiment)
    wandb.finish()
    (artifact,) = [each for each in records("artifact") if each["type"] == "generalization-report"]
    sent = {file["path"]: Path(file["local_path"]) for file in artifact["manifest"]["contents"]}
    assert sent.keys() == {"report.json", "report.html"}
    own = replace(report.model, privacy=replace(report.model.privacy, exposed=[]))
    expected = replace(report, examples=[], settings={}, model=own)
    assert figures(load_report(sent["report.json"]).to_dict()) == figures(expected.to_dict())
    assert {row["x"] for row in table("charts/error_by_class_table")} == {"0", "1", "2"}
    known = sum(example.memorisation is not None for example in report.examples)
    assert sum(row["value"] for row in table("charts/memorisation_table")) == known


def test_every_key_has_the_loggers_prefix(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True, prefix="lr0.1")
    others = [GapMonitor(), WeightTracker()]
    report = measure(val=loader(seed=1), others=others, checkpoints=4, trainer={"logger": logger}).report
    assert report.curve
    log_tables(logger, {"points": [{"gap": 1}]}, [])
    summary = list(logger.experiment.summary.keys())
    assert logger.experiment.summary["lr0.1-generalization/gap"] == report.gap.value
    wandb.finish()
    axes = {metric.get("name") or "": metric.get("step_metric") for metric in records("metric")}
    keys = [*summary, *axes, *(key for row in history() for key in row)]
    assert {key.partition("/")[0] for key in keys if "generalization" in key} == {"lr0.1-generalization"}
    folders = {key.split("/")[1] for key in summary if "generalization" in key}
    assert folders >= {"monitor", "norm", "curve", "charts", "sweep", "verdict", "figures"}
    assert axes["lr0.1-generalization/gap"] == "lr0.1-generalization/runs"


@pytest.mark.parametrize("name", ["lr=0.1 seed=[0]", "Zo\xeb", "x" * 64, "x" * 128], ids=range(4))
def test_any_run_id_gets_its_tables_and_its_artifact(tmp_path, name):
    report = load_report(FORMAT_1)
    run = WandbLogger(save_dir=tmp_path, offline=True, id=name).experiment
    log_report(report, run, prefix="a b-", share_examples=True)
    wandb.finish()
    assert len(table("examples", "a b-")) == len(report.examples)
    row, artifacts = history()[-1], records("artifact")
    tables = [key.removesuffix("._type") for key, value in row.items() if value == "table-file"]
    assert all(f"{key}.artifact_path" in row for key in tables)
    assert len({each["name"] for each in artifacts}) == len(tables) + 1 > 4
    assert sum(each["type"] == "generalization-report" for each in artifacts) == 1


class Tuned(Net):
    def __init__(self, lr=0.03):
        super().__init__(lr)
        self.save_hyperparameters()


def test_a_stored_studys_run_has_its_logged_settings_and_no_record_of_the_command(monkeypatch):
    start, given = wandb.init, {}
    # The tests' environment turns that record off for every run, so only the argument can show it.
    monkeypatch.setattr(wandb, "init", lambda **options: given.update(options) or start(**options))
    main(["report", str(measure(Tuned()).out), "--wandb"])
    config = {each["key"]: json.loads(each["value_json"]) for each in records("run")[0]["config"]["update"]}
    assert {key: value for key, value in config.items() if key != "_wandb"} == {"model": {"lr": 0.03}}
    assert (given["settings"].x_disable_meta, given["settings"].disable_git) == (True, True)


def test_a_pool_of_30000_examples_is_not_cut(logger):
    report = load_report(FORMAT_1)
    examples = [replace(report.examples[0], index=index) for index in range(30_000)]
    log_report(replace(report, examples=examples), logger.experiment, share_examples=True)
    wandb.finish()
    assert [row["index"] for part in (1, 2, 3) for row in table(f"examples_{part}_of_3")] == list(range(30_000))


def test_a_failure_of_wandb_costs_no_result(logger, monkeypatch):
    monkeypatch.setattr(publish, "log_report", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="W&B did not take it"):
        callback = measure(trainer={"logger": logger})
    assert callback.report.runs == 4
    assert {"report.html", "examples.csv"} <= {file.name for file in callback.out.iterdir()}


def test_a_stored_study_is_logged_later_but_a_workspace_needs_a_server(capsys):
    shutil.copytree(FORMAT_1, "study")
    with pytest.raises(SystemExit, match="2"):
        main(["report", "study", "--workspace"])
    assert "wandb login" in capsys.readouterr().err
    main(["report", "study", "--wandb"])
    assert [row["generalization/gap"] for row in history() if "generalization/gap" in row] == [
        load_report("study").gap.value
    ]


def test_a_config_that_asks_for_wandb_stays_offline_without_a_login(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    start = wandb.init

    def offline_only(**options):
        assert options["mode"] == "offline"
        return start(**options)

    monkeypatch.setattr(wandb, "init", offline_only)
    tiny = ["--generalization.runs=4", "--generalization.twins=0", *QUICK_TOY, "--generalization.out=study"]
    main(["run", str(ROOT / "configs/toy.yaml"), "--trainer.logger=WandbLogger", *tiny])
    assert "kept offline" in capsys.readouterr().err
    wandb.finish()
    assert [row["generalization/gap"] for row in history() if "generalization/gap" in row] == [
        load_report("study").gap.value
    ]


def test_a_logger_that_is_offline_already_is_left_alone(monkeypatch):
    monkeypatch.setattr(command, "mode_without_prompt", lambda: pytest.fail("It needs no login."))
    logger = ["--trainer.logger=WandbLogger", "--trainer.logger.offline=true"]
    main(["run", str(ROOT / "configs/toy.yaml"), *logger, *QUICK_TOY, "--generalization.max_time=1e-9"])
    assert wandb.run.offline


def test_a_sweep_is_one_run_with_its_tables():
    tiny = ["--generalization.runs=4", "--generalization.twins=0", *QUICK_TOY, "--sweep.grid={data.a: [0.3, 0.6]}"]
    main(["run", str(ROOT / "configs/toy.yaml"), "--trainer.logger=WandbLogger", *tiny])
    wandb.finish()
    assert [row["data.a"] for row in table("sweep/points")] == ["A", "B"]
