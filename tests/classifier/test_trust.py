"""Assessments against scikit-learn, novelty and suggestions."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn import metrics
from sklearn.calibration import calibration_curve

import cdfsl_jax as cdfsl
from cdfsl_jax.classifier.neighbours import Neighbours, Space
from cdfsl_jax.classifier.suggestion import cover
from tests.helpers import tiny_classifier, write_classes


@pytest.fixture(scope="module")
def fitted(models, tmp_path_factory):
    write_classes(root := tmp_path_factory.mktemp("examples"), {"red": 6, "green": 5, "deep_blue": 4})
    (root / "red/red_5.png").rename(root / "green/red_5.png")
    return tiny_classifier(models, cdfsl.Fast.recommended(text_weight=0.1)).fit(root)


def test_the_figures_are_scikit_learns(fitted, colours, caplog):
    images = list(cdfsl.find_images(colours))
    labels = [path.parent.name if path.parent.name in fitted.classes_ else "green" for path in images]
    result, probabilities = fitted.evaluate(images, labels), fitted.predict_proba(images)
    guesses, confidence = fitted.classes_[probabilities.argmax(axis=1)], probabilities.max(axis=1)
    assert 50 < result.accuracy == pytest.approx(100 * metrics.accuracy_score(labels, guesses)) and result.mistakes
    assert result.balanced_accuracy == pytest.approx(100 * metrics.balanced_accuracy_score(labels, guesses))
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(labels, guesses))
    np.testing.assert_allclose(list(result.recall.values()), 100 * metrics.recall_score(labels, guesses, average=None))
    bins = [[one[key] / 100 for one in result.calibration] for key in ("accuracy", "confidence")]
    np.testing.assert_allclose(bins, calibration_curve(guesses == labels, confidence, n_bins=10), atol=1e-4)
    for one in result.coverage:
        is_answered = confidence >= one["threshold"] - 1e-7
        assert one["accuracy"] == pytest.approx(100 * np.mean((guesses == labels)[is_answered]))
    worst = result.mistakes[0]
    assert [one.label for one in worst.nearest] == [worst.guess] * 2 + ["green"] * 2
    assert "15 test images are also examples" in caplog.text
    assert fitted.score(colours) == pytest.approx(fitted.evaluate(colours).accuracy / 200)
    assert "24 images are left out, since the classifier lacks the classes grey, pink, yellow" in caplog.text


def test_leaving_out_finds_the_wrong_label_and_draws_a_curve(fitted, tmp_path):
    result = fitted.evaluate()
    assert result.accuracy == pytest.approx(fitted.leave_one_out_.accuracy)
    worst = result.mistakes[0]
    assert worst.picture.name.endswith("green/red_5.png")
    assert worst.picture.name not in [one.name for one in worst.nearest]
    assert [round(shots, 1) for shots, _ in result.curve] == [1, 2, 3.7, 4]
    (tmp_path / "page.html").write_text("my own")
    for _ in range(2):
        result.save_html(tmp_path / "page.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "page.html.1.bak"]


def test_other_colours_are_unknown(fitted, colours):
    own, other = (fitted.predict_details(colours / name) for name in ("deep_blue", "yellow"))
    assert own["novelty"].max() < other["novelty"].min()
    second, first = np.sort(own["probabilities"])[:, -2:].T
    np.testing.assert_allclose([own["confidence"], own["margin"]], [first, first - second], atol=1e-6)
    assert not own["unknown"].any()
    assert fitted.predict_details(colours / "yellow", unknown_share=0.5)["unknown"].all()
    embeddings = fitted.transform(colours)
    assert metrics.silhouette_score(embeddings, np.arange(6).repeat(8)) > 0.2


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_about_the_chosen_share_of_known_images_is_flagged(share):
    random, labels, flagged = np.random.default_rng(0), np.arange(5).repeat(5), []
    for _ in range(100):
        examples, new = random.normal(size=(5, 200))[labels] + random.normal(size=(2, 25, 200))
        neighbours = Neighbours([examples], labels)
        flagged += list(np.greater([neighbours.novelty([one]) for one in new], neighbours.threshold(share)))
    assert share / 3 < np.mean(flagged) < 1.5 * share


def test_a_folded_space_nearly_keeps_distances_and_weighs_its_parts_alike():
    parts = np.random.default_rng(0).normal(size=(2, 10, 5000))
    vectors = [parts[0], 1000 * parts[1] + 5]
    ratios = pdist(Space(vectors)(vectors)) / pdist(np.hstack(parts))
    np.testing.assert_allclose(ratios / ratios.mean(), 1, atol=0.05)


def test_suggestions_reach_small_clusters_and_pass_over_labelled_ones():
    random, clusters = np.random.default_rng(0), np.arange(5).repeat([60, 30, 8, 6, 6])
    centres = random.normal(size=(5, 100))
    pool = centres[clusters] + 0.3 * random.normal(size=(110, 100))
    assert sorted(clusters[cover(pool, None, np.zeros((110, 0)), 5)]) == [0, 1, 2, 3, 4]
    assert sorted(clusters[cover(pool, centres[:2], np.full((110, 2), 0.5), 3)]) == [2, 3, 4]


@pytest.mark.slow
def test_the_page_stands_alone_and_shows_names_as_text(browser, models, colours, tmp_path):
    names = ["<script>document.title='ran'</script>", '"><img src=x onerror=alert(1)>森']
    images = list(cdfsl.find_images(colours / "red", colours / "green"))
    classifier = tiny_classifier(models, cdfsl.Fast(text_weight=0)).fit(images, [names[0]] * 7 + [names[1]] * 9)
    classifier.evaluate().save_html(tmp_path / "page.html")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert (page.title(), page.locator("script").count()) == ("How good is this classifier?", 0)
    assert page.locator(".matrix tbody th").all_inner_texts() == sorted(names)
    widths = page.locator(".mistake").first.locator("img").evaluate_all("all => all.map(one => one.naturalWidth)")
    assert widths == [128] * 5
    assert "red_7.png" in page.locator("table").last.inner_text()
