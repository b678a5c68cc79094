"""The misclassification plot, record drawing, and the helpers that plots share."""

import io
from dataclasses import replace

import matplotlib
import numpy as np
from PIL import Image
from rich.console import Console

import inknet
from inknet.views.mistakes import mistakes_picture, rank_misclassifications
from inknet.views.plotting import (
    choose_column_count,
    find_font_file,
    make_mosaic,
    truncate_label,
    truncate_labels,
)
from inknet.views.records import print_records, save_records

PNG_SIGNATURE = b"\x89PNG"


def test_rank_misclassifications_orders_by_descending_confidence():
    probabilities = np.array([[0.6, 0.4], [0.99, 0.01], [0.1, 0.9], [0.3, 0.7]])
    assert rank_misclassifications(probabilities, np.array([1, 0, 0, 0])).tolist() == [2, 3, 0]


def test_mistakes_picture_images_draws_confusion_counts_and_examples(models, mnist_test):
    figure = mistakes_picture.__wrapped__(models["book"], mnist_test)
    counts = np.zeros((10, 10), int)
    for text in figure.axes[0].texts:
        counts[text.get_position()[::-1]] = int(text.get_text())
    assert (counts == models["book"].score(mnist_test).confusion).all()
    assert len(figure.axes) == 1 + 20


def test_mistakes_picture_many_classes_and_no_errors_draws_only_a_submatrix(mnist_test):
    data = replace(mnist_test[:80], labels=np.arange(80))[np.arange(160) % 80]
    model = inknet.train(data, "dense", epochs=40, hidden=64)
    assert model.score(data) == 1
    figure = mistakes_picture.__wrapped__(model, data)
    assert "30 most confused of 80" in figure.axes[0].get_title()
    assert len(figure.axes) == 1


def test_mistakes_picture_with_tex_labels_and_usetex_renders(models, table_data, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        mistakes_picture(models["table"], table_data).save(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG_SIGNATURE)


def test_mistakes_picture_with_cjk_labels_renders_without_warning(models, table_data):
    model = models["table"]
    classes = np.array([f"猫{label}" for label in model.classes])
    data = replace(table_data, labels=classes[model.encode_labels(table_data)])
    assert mistakes_picture(replace(model, classes=classes), data).png.startswith(PNG_SIGNATURE)


def test_truncate_label_character_without_font_is_escaped():
    assert truncate_label("é𓀀\n") == "é\\U00013000\\n"
    assert truncate_label("猫") == ("猫" if find_font_file("猫") else "\\u732b")


def test_truncate_labels_similar_labels_stay_distinct():
    labels = ["Tomato_leaf_blight_early", "Tomato_leaf_blight_late", "ok"]
    assert truncate_labels(labels) == ["Tomato_l…t_early", "Tomato_l…ht_late", "ok"]
    assert truncate_labels(["aaa1aaa", "aaa2aaa"], 5) == ["1: aa…aa", "2: aa…aa"]


def test_make_mosaic_separates_tiles_with_nan():
    tiles = np.arange(12.0).reshape(3, 2, 2)
    mosaic = make_mosaic(tiles, 2)
    assert (mosaic[:2, 3:] == tiles[1]).all()
    assert (mosaic[3:, :2] == tiles[2]).all()
    assert np.isnan(mosaic[3:, 2:]).all()
    color_mosaic = make_mosaic(np.stack([tiles, -tiles, tiles], axis=-1), 2)
    np.testing.assert_array_equal(color_mosaic[..., 1], -mosaic)


def test_choose_column_count_prefers_full_last_row():
    counts = [choose_column_count(np.zeros((count, 5, 5)), 2) for count in (1, 18, 97, 200)]
    assert counts == [1, 6, 14, 20]


def test_save_records_non_ascii_labels_render_differently(table_data, tmp_path):
    path, contents = tmp_path / "records.png", set()
    for label in "猫犬жéक":
        save_records(replace(table_data[:1], labels=np.array([label])), range(1), path)
        contents.add(path.read_bytes())
    assert len(contents) == 5


def make_incomplete_table():
    samples = np.array([[1.5, 0, np.nan], [np.nan, 1, np.nan], [3.5, np.nan, np.nan]])
    categories = None, ("[red]", "blue"), None
    return inknet.Dataset(samples, None, (3,), columns=("x", "hue", "z"), categories=categories)


def test_print_records_shows_category_names_and_blank_missing_cells():
    console = Console(file=io.StringIO())
    print_records(make_incomplete_table(), range(3), console)
    rows = [line.split() for line in console.file.getvalue().splitlines()]
    assert rows == [["row", "x", "hue", "z"], ["0", "1.5", "[red]"], ["1", "blue"], ["2", "3.5"]]


def test_save_records_missing_cells_have_no_bar(tmp_path):
    save_records(make_incomplete_table(), range(2, 3), tmp_path / "bars.png")
    with Image.open(tmp_path / "bars.png") as image:
        chart = np.asarray(image.convert("L"))[26:82, 8:120]
    bar_heights = (chart[:, [10, 50, 90]] < 128).sum(axis=0)
    assert bar_heights.tolist() == [56, 0, 0]
