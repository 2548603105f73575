import json
import statistics
from functools import cache

import pytest

from sfda_lightning import EBPR, AdaContrast, Classifier, CRCo, Views
from sfda_lightning.experiments import Cell, Run, Stage
from sfda_lightning.methods.checkpoints import plain
from sfda_lightning.recipes import Recipe
from sfda_lightning.recipes.run import datamodule_class, method_class

load = cache(Recipe.load)
TWELVE = [
    *("back_pack", "bike", "bike_helmet", "bookcase", "bottle", "calculator", "desk_chair", "desk_lamp"),
    *("desktop_computer", "file_cabinet", "headphones", "keyboard"),
]


def run_of(recipe, task, row):
    recipe = load(recipe) if isinstance(recipe, str) else recipe
    [run] = recipe.runs([task], [row], precision="bf16-mixed").values()
    return run


def own(tmp_path, text, name="mine.toml"):
    (tmp_path / name).write_text(text)
    return Recipe.load(tmp_path / name)


def test_every_row_of_every_recipe_and_study_builds_its_method_and_data():
    model, stages = Classifier.from_timm("test_resnet", ["a", "b"], 32, pretrained=False), {}
    for recipe in map(load, Recipe.names()):
        recipe = recipe.on_domains({"tree": ["a", "b"]}) if recipe.takes_trees else recipe
        in_studies = {row for name in recipe.studies for row in recipe.study(name).rows}
        assert in_studies | set(recipe.rows) == {*recipe.rows, *recipe.variants}
        prior = "estimate" if recipe.takes_trees else "uniform"
        for cell, run in recipe.runs(list(recipe.tasks)[:1], recipe.rows + recipe.variants).items():
            assert run.target.options.get("prior") == (None if cell.row in ("source", "names-alone") else prior)
            for stage in (run.source, run.target):
                datamodule_class(run.datamodule)("nowhere", **{k: v for k, v in stage.data.items() if k != "tree"})
                stages[json.dumps([stage.method, stage.options], sort_keys=True)] = stage
    for stage in stages.values():
        options = stage.options | {"views": Views(**stage.options.get("views", {}))}
        method_class(stage.method)(model, **options)


@pytest.mark.parametrize("name", Recipe.names())
def test_published_rows_have_every_column_and_their_published_average(name):
    recipe = load(name)
    for row, _, figures, _ in recipe.published:
        parts = {column: value for column, value in figures.items() if column != "average"}
        assert row in recipe.rows + recipe.variants
        assert set(parts) in (set(), set(recipe.classes if recipe.per_class else recipe.tasks))
        assert not parts or statistics.fmean(parts.values()) == pytest.approx(figures["average"], abs=0.1), row
    assert bool(recipe.published) == (
        "small" not in name and name not in ("domainnet", "domainnet-126", "office31-short", "folders")
    )


def test_published_columns_are_matched_by_name():
    figures = {it.row: it.figures for it in load("office31").published}
    assert [figures["crco"][task] for task in load("office31").tasks] == [95.8, 95.1, 76.6, 99.0, 78.3, 100.0]


def test_small_protocol():
    model = {"name": "resnet18.tv_in1k", "image_size": 112}
    source = Stage("SourceModel", {"domain": "amazon", "holdout": 0.1}, epochs=10)
    target = Stage("SHOT", {"domain": "webcam"}, {"label_weight": 0.0, "prior": "uniform"}, epochs=10)
    expected = Run("Office31DataModule", model, source, target, 0, "bf16-mixed")
    assert run_of("office31-small", "A:W", "shot-im").key == expected.key
    assert run_of("office31-small", "W:D", "ebpr").source.epochs == 20


def test_keys_of_existing_records_stay():
    assert run_of("office31-small", "W:D", "source").key == "07c4b4c1d980"
    assert run_of("office31-small", "W:D", "source").source_key == "1ddf1ff078d3"


def test_settings_beyond_the_closed_set():
    partial, open_set = (run_of(f"office31-small-{name}", "A:W", "source") for name in ("partial", "open"))
    assert partial.target == Stage("SourceModel", {"domain": "webcam", "classes": TWELVE}, {"setting": "partial"})
    assert partial.source_key == run_of("office31-small", "A:D", "shot").source_key
    assert open_set.source.data["classes"] == TWELVE and "classes" not in open_set.target.data
    shared = run_of("office-home-open", "Ar:Cl", "shot").source.data["classes"]
    assert (len(shared), shared[0], shared[-1]) == (25, "Alarm_Clock", "Fork")
    pooled = [run.source for run in load("office31-small-multi").runs(rows=["shot"]).values()]
    assert [(stage.data["domain"], stage.epochs) for stage in pooled] == [
        (["dslr", "webcam"], 20),
        (["amazon", "webcam"], 10),
        (["amazon", "dslr"], 10),
    ]
    vit = run_of("office31-small-vit", "A:D", "crco-aad")
    assert (vit.source.epochs, vit.target.epochs) == (1, 3)


@pytest.mark.parametrize("row", ["crco", "crco-aad"])
@pytest.mark.parametrize(
    ("name", "power"), [("office31", 0), ("office-home", 0), ("visda-c", 0.75), ("domainnet", 0.75)]
)
def test_the_full_recipes_keep_crcos_authors_settings(name, power, row):
    options = run_of(name, next(iter(load(name).tasks)), row).target.options
    assert (
        options.items() >= {"baseline_weight": 0.5, "teacher_momentum": 0.99, "lr": 1e-3, "decay_power": power}.items()
    )


def test_published_settings():
    crco = run_of("visda-c", "S:R", "crco-aad").target
    assert (crco.steps, crco.epochs, crco.options["neighbours"], crco.options["lr"]) == (15_000, None, 5, 1e-3)
    assert crco.options["decay_rate"] / crco.steps == pytest.approx(0.00077)
    on_domainnet = run_of("domainnet-126", "R:C", "crco-aad").target
    assert (on_domainnet.steps, on_domainnet.epochs, on_domainnet.data["num_classes"]) == (None, 17, 126)
    assert run_of("office-home-vit", "Ar:Cl", "im-caco").target.data["batch_size"] == 56
    for row, method in {"crco-paper": CRCo, "ebpr-paper": EBPR}.items():
        assert run_of("office31", "A:W", row).target.options.items() >= plain(method.PAPER).items()
    assert run_of("visda-c", "S:R", "adacontrast").target.options.items() >= AdaContrast.PAPER.items()


def test_a_row_overrides_the_paper_row_that_it_is_like(tmp_path):
    recipe = own(tmp_path, 'extends = "office31"\nrows.mine = { like = "ebpr-paper", rounds = 3 }')
    assert run_of(recipe, "A:W", "mine").target.options["rounds"] == 3
    assert "ebpr-paper" not in recipe.ours(["ebpr-paper"])  # it has the paper's Adam, not our SGD


def test_our_choices_are_marked():
    ours = load("office-home").ours(["shot", "crco", "crco-aad"])
    assert ours == {"the source model": {"holdout": 0.1}, "crco": {"steps": 15_000, "lr": 1e-3, "decay_power": 0.0}}
    assert load("office-home-partial").ours(["crco-aad"])["crco-aad"]["steps"] == 15_000


def test_a_study_shares_the_main_table_s_runs():
    study = load("office31-small").study("crco-table5")
    assert run_of(study, "A:W", "crco") == run_of("office31-small", "A:W", "crco")
    options = {"prior": "uniform", "baseline": None, "caco_weight": 0.0}
    assert study.runs(["A:W"])[Cell("A→W", "idco", 0)].target.options == options


@pytest.mark.parametrize(
    ("recipe", "name", "tasks"),
    [
        ("office31", "amazon:webcam", ["A→W"]),
        ("office31", "a→w", ["A→W"]),
        ("office31", "dslr", ["A→D", "W→D"]),
        ("office-home", "Real_World:clipart", ["Rw→Cl"]),
        ("office31-small-multi", "dslr+amazon:webcam", ["→W"]),
    ],
)
def test_task_names(recipe, name, tasks):
    assert [cell.task for cell in load(recipe).runs([name], ["shot"])] == tasks


@pytest.mark.parametrize("name", ["amazon:amazon", "amazn:webcam", "A+D:W", "photo"])
def test_unknown_task(name):
    with pytest.raises(ValueError, match="It has A:D, A:W"):
        load("office31").runs([name])


def test_changes_reach_every_row_and_cost_it_the_published_figures():
    short = load("office-home").changed(epochs=2)
    lengths = {row: run_of(short, "Ar:Cl", row).target for row in ("source", "crco-aad", "aad-caco")}
    assert [(stage.epochs, stage.steps) for stage in lengths.values()] == [(None, None), (2, None), (2, None)]
    assert {it.row for it in short.published} == {"source"}
    assert load("office31").changed(backbone="resnet18.tv_in1k").published == ()
    assert run_of(load("office31-small").changed(source_epochs=1), "A:W", "shot").source.epochs == 1


def test_own_recipe(tmp_path):
    own(tmp_path, 'extends = "office31"\n[rows]\nshot.label_weight = 0.5', "base.toml")
    recipe = own(tmp_path, '\ufeffextends = "base.toml"\r\n[rows.often]\r\nlike = "shot"\r\nrefresh_every = 5')
    assert (recipe.title, recipe.rows[-1]) == ("mine", "often")
    options = {"prior": "uniform", "label_weight": 0.5, "refresh_every": 5}
    assert run_of(recipe, "A:W", "often").target == Stage("SHOT", {"domain": "webcam"}, options, epochs=15)
    assert {it.row for it in load("office31").published} - {it.row for it in recipe.published} == {"shot"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[rows", "mine.toml is not a recipe"),
        ("epochs = 3", "top-level key.*not 'epochs'"),
        ('tasks = "A:W"', "tasks must be a list"),
        ("tasks = []", "at least one task"),
        ("rows.shot = 3", "must be tables of settings"),
        ("rows.shot.label_wieght = 1", "argument of SHOT.*not 'label_wieght'"),
        ('rows.x.method = "Tnet"', "row 'x'.*'SHOT'.*not 'Tnet'. Did you mean 'Tent'"),
        ('rows.x.like = "shoot"', "Did you mean 'shot'"),
        ("rows.x.lr = 1", "needs `method` or `like`"),
        ("rows.shot.epoch = 1", "Did you mean 'epochs'"),
        ('rows.shot.lr = "1e-3"', "lr must be a number or \"none\", not '1e-3'"),
        ("rows.aad.neighbours = 2.5", "row 'aad'.*a whole number"),
        ('rows.ebpr.aet = "false"', "true or false"),
        ('rows.crco.labels_from = "teachr"', "Did you mean 'teacher'"),
        ("rows.shot.views.filp = true", "Did you mean 'flip'"),
        ("source.label_smothing = 0", r"\[source\].*Did you mean 'label_smoothing'"),
        ("sources.dslr.lrr = 1", r"\[sources.dslr\].*Did you mean 'lr'"),
        ("model.imagesize = 32", "Did you mean 'image_size'"),
        ("data.holdot = 0.1", "Did you mean 'holdout'"),
        ('metric = ["accuracy"]', "Did you mean 'metrics'"),
        ('datamodule = "Office31"', "datamodule must be one of"),
        ('datamodule = "sfda_lightning.data:Office31Module"', "Did you mean 'Office31DataModule'"),
        ('datamodule = "sfda_lightning:SHOT"', "not a subclass of LightningDataModule"),
        ('domains = { A = "amazon", W = "webcma" }', "Did you mean 'webcam'"),
        ('tasks = ["amazn:webcam"]', "Did you mean 'amazon:webcam'"),
        ('studies.mine.rows = ["ebrp"]', "Did you mean 'ebpr'"),
        ('studies.mine.row = ["ebpr"]', "Did you mean 'rows'"),
        ("notes = [3]", "a note is text"),
        ("published.mine.shott = [1]", "Did you mean 'shot'"),
        ('published.mine = { columns = ["A:X"], shot = [1] }', "A published column"),
        ('rows.x.method = "nowhere:NRC"', "Cannot import 'nowhere:NRC'.*PYTHONPATH"),
        ('rows.x.method = "examples.own_method:Absent"', "Cannot import.*no attribute 'Absent'"),
        ('rows.x.method = "sfda_lightning:SourceModel"', "not a subclass of sfda_lightning.Method"),
        ('rows.x.method = "examples.own_method:SelfTrainig"', "Did you mean 'SelfTraining'"),
        ('rows.x = { method = "examples.own_method:SelfTraining", confidnece = 0.5 }', "Did you mean 'confidence'"),
        ('rows.x.like = "x"', "like itself"),
        ('rows.x = { like = "shot", preset = "PAPER" }', 'like = "crco-paper".*in place of `preset`'),
        ('borrows = "office31"', 'ours.extends = "office31"'),
        ("ours.epochs = 1", "holds only `extends`"),
        ("rows.x.like = 'shot'\nvariants.x.lr = 1", "under both"),
        ("rows.shot = { epochs = 1, steps = 1 }", "not both"),
        ("rows.shot.epochs = 0", "1 or more"),
        ("rows.source.epochs = 1", "neither if it does not"),
        ('setting = "open"', "needs `shared_classes`"),
        ('metrics = ["f1"]', "not 'f1'"),
        ("sources.A.epochs = 1", "'amazon'.*not 'A'"),
        ('domains = { A = "amazon", P = "photo" }', "no domain 'photo'"),
        ("published.mine.shot = [1, 2]", "a figure for each"),
    ],
)
def test_mistakes_are_named_on_loading(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        own(tmp_path, f'extends = "office31-small"\n{text}')


def test_a_length_and_a_backbone_may_come_from_the_command(tmp_path):
    text = 'datamodule = "Office31DataModule"\ndomains = { A = "amazon", W = "webcam" }\nrows.mine.method = "SHOT"'
    recipe = own(tmp_path, text)
    for lacking, change in [("source", {"source_epochs": 3}), ("'mine'", {"epochs": 2}), ("model", {"backbone": "b"})]:
        with pytest.raises(ValueError, match=f"{lacking}.* needs"):
            recipe.runs()
        recipe = recipe.changed(**change)
    run = run_of(recipe, "A:W", "mine")
    assert (run.source.epochs, run.target.epochs, run.model) == (3, 2, {"name": "b"})
    assert run_of(own(tmp_path, 'extends = "office31"\nrows.mine.method = "SHOT"'), "A:W", "shot").target.epochs == 15


def test_flip_reaches_every_fit_and_keeps_a_row_s_other_views():
    run = run_of(load("office31").changed(flip=False), "A:W", "crco")
    assert run.source.options["views"] == {"flip": False}
    assert run.target.options["views"] == {"flip": False, "min_area": 0.08, "cutout": 16}
    assert load("office31").changed(flip=False).published == ()


def test_unknown_and_circular_recipes(tmp_path):
    with pytest.raises(ValueError, match=r"no recipe 'office'.*office-home"):
        Recipe.load("office")
    with pytest.raises(ValueError, match="extends itself"):
        own(tmp_path, 'extends = "mine.toml"')
