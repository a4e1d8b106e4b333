import csv
import os
import shutil
import sys

import numpy as np
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.cli import dispatch
from cdfsl_jax.cli.predict import write_predictions
from tests.helpers import command, write_classes


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def model_flags(models):
    return [f"--config.model.name={models['clip']}", "--config.partner.name=", "--config.method.text_weight=0.1"]


def test_fit_then_predict_in_a_new_process_past_an_unreadable_image(models, colours, tmp_path, capsys):
    examples, photos = tmp_path / "examples", shutil.copytree(colours / "red", tmp_path / "photos")
    write_classes(examples, {"red": 5, "green": 5})
    shutil.copy(colours / "red" / "red_7.png", examples / "green")
    (tmp_path / "names.csv").write_text("My classes\n\nClass;Name\nRED;a ripe tomato\n")
    flags = [f"--out={tmp_path / 'saved'}", f"--descriptions={tmp_path / 'names.csv'}", *model_flags(models)]
    dispatch(["fit", str(examples), *flags])
    output = capsys.readouterr().out
    assert "Leave-one-out accuracy" in output
    assert f"{examples / 'green' / 'red_7.png'}: labelled green, but looks like red" in output
    assert "has no name for green" in output

    (photos / "red_3.png").write_bytes(b"no image")
    sources = photos, colours / "green" / "green_6.png"
    result = command([sys.executable, "-m", "cdfsl_jax.cli", "predict", "saved", *sources, "--out=out.csv"], tmp_path)
    assert result.returncode == 1
    assert "red_3.png: it is damaged" in result.stderr
    assert "9 images 100%" in result.stderr
    assert "Traceback" not in result.stderr
    header, *rows = rows_of(tmp_path / "out.csv")
    assert header == ["path", "label", "green", "red"]
    assert [row[0] for row in rows] == [str(path) for path in cdfsl.find_images(*sources) if path.name != "red_3.png"]
    loaded = cdfsl.Classifier.load(tmp_path / "saved")
    assert loaded.descriptions == {"green": "green", "red": "a ripe tomato"}
    np.testing.assert_allclose(
        np.array(rows)[:, 2:].astype(float), loaded.predict_proba(np.array(rows)[:, 0]), atol=1e-5
    )
    assert [row[1] for row in rows[:3] + rows[-1:]] == ["red", "red", "red", "green"]


def test_unlabelled_images_select_the_transductive_recipe(models, colours, tmp_path):
    dispatch(["fit", str(colours), f"--out={tmp_path}", f"--unlabelled={colours / 'red'}", *model_flags(models)])
    assert '"transductive": true' in (tmp_path / "classifier.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit {colours}", "Give a folder and --out"),
        ("fit absent --out=new", "absent is not a folder"),
        ("fit {colours} --out={colours}", "holds other files"),
        ("fit {colours}/red --out=new", "has no subfolders"),
        ("fit {colours} --out=new --config.episodes.shot=1", "no flag --config.episodes.shot"),
        ("fit {colours} --out=new --config=configs/pretrain.py", "describes no method"),
        ("fit {colours} --out=new --descriptions=absent.csv", "absent.csv"),
        ("predict saved --out=a.csv", "Give a classifier, images and --out"),
        ("predict saved {colours} --out=a.png", "Name a .csv file"),
        ("predict saved absent --out=a.csv", "absent does not exist"),
        ("predict saved . --out=a.csv", "no images in"),
        ("predict saved {colours} --out=a.csv", "holds no classifier.json"),
    ],
)
def test_bad_arguments_are_refused(colours, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cdfsl.InputError, match=message):
        dispatch(arguments.format(colours=colours).split())
    assert not list(tmp_path.iterdir())


def test_names_stay_text(tmp_path):
    classes = ["=1+1", 'a, "b"\nc', "007", "label", "東京"]
    images = ["=x.png", "@y.png", "z.png", os.fsdecode(b"\xff.png"), "ü.png"]
    write_predictions(tmp_path / "out.csv", classes, zip(images, np.eye(5), strict=True))
    header, *rows = rows_of(tmp_path / "out.csv")
    assert header == ["path", "label", "'=1+1", 'a, "b"\nc', "007", "label (class)", "東京"]
    assert [row[0] for row in rows] == ["./=x.png", "./@y.png", "z.png", "\\udcff.png", "ü.png"]
    assert [row[1] for row in rows] == ["'=1+1", *classes[1:]]
    assert '"z.png","007",0.0,0.0,1.0' in (tmp_path / "out.csv").read_text()
