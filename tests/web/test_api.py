import io
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import inknet
from inknet.imaging.normalization import preprocess_digit
from inknet.training.recipes import RECIPES
from inknet.web import jobs, state
from inknet.web.routes.endpoint import MAX_BODY_BYTES
from inknet.web.routes.read import MAX_UPLOAD_BYTES
from tests.web.helpers import encode_digit_image, wait_until

BLANK_GLYPH = b64encode(bytes(784)).decode()
SEVEN_IMAGE = encode_digit_image("7")


def decode_tiles(tiles):
    return np.frombuffer(b64decode(tiles["pixels"]), np.uint8).reshape(tiles["shape"])


def wait_for_state(client, run_id, expected_state):
    """Return the run's status once it has `expected_state`. Fail if it ends in another."""

    def get_matching_status():
        status = client.get(f"runs/{run_id}").json()
        assert status["state"] in (expected_state, "starting", "running", "paused"), status["error"]
        return status if status["state"] == expected_state else None

    return wait_until(get_matching_status)


@pytest.fixture
def download_model(client, write_file):
    def load_downloaded_model(model_id):
        content = client.get(f"models/{model_id}").content
        return inknet.load_model(write_file(content, "model.safetensors"))

    return load_downloaded_model


@pytest.fixture
def start_run(client):
    """Yield a function that starts a run and returns its ID. The runs are deleted afterwards."""
    run_ids = []

    def post_run(**run_settings):
        run_ids.append(client.post("runs", json=run_settings).raise_for_status().json()["id"])
        return run_ids[-1]

    yield post_run
    for run_id in run_ids:
        client.delete(f"runs/{run_id}")


def test_status_after_startup_reports_models_and_limits(client):
    status = client.get("status").json()
    assert status["ready"] == {"reader": True, "book": True}
    assert status["recipes"][0] == {"recipe": "book", "hidden": "200", "rate": 0.1, "epochs": 10}
    assert status["limits"] == {
        "layers": 3,
        "nodes": 1000,
        "rate": 100,
        "epochs": 50,
        "upload": 40_000_000,
        "samples": 500,
    }


def test_status_with_added_recipes_offers_only_digit_recipes(client, start_run, monkeypatch):
    for name in "table", "photo":
        monkeypatch.setitem(RECIPES, name, replace(RECIPES["dense"], name=name))
    monkeypatch.setitem(RECIPES, "long", replace(RECIPES["dense"], name="long", epochs=500))
    offered = {recipe["recipe"]: recipe for recipe in client.get("status").json()["recipes"]}
    assert set(RECIPES) - set(offered) == {"table", "photo"}
    assert client.post("runs", json={"recipe": "table"}).status_code == 400
    run_id = start_run(recipe="long", pace="slow")
    assert client.get(f"runs/{run_id}").json()["settings"]["epochs"] == 50


def test_look_with_two_models_matches_library(client, download_model):
    result = client.post("look?model=book&model=reader", content=SEVEN_IMAGE).json()
    glyph, book = preprocess_digit(SEVEN_IMAGE, ruled=False), download_model("book")
    assert b64decode(result["glyph"]) == glyph.tobytes()
    book_view, reader_view = result["models"]
    assert book_view["answer"] == reader_view["answer"] == "7"
    assert book_view["outputs"] == pytest.approx(book.outputs(glyph), abs=1e-4)
    hidden_activations = decode_tiles(book_view["hidden"][0]).ravel() / 255
    assert hidden_activations == pytest.approx(book.activity(glyph)[1][0], abs=0.003)
    reader = inknet.load_model("reader")
    assert reader_view["outputs"] == pytest.approx(reader.probabilities(glyph), abs=1e-4)


def test_look_with_horizontal_stroke_keeps_it(client):
    image, buffer = Image.new("L", (210, 210), 255), io.BytesIO()
    ImageDraw.Draw(image).line([(40, 60), (170, 60)], 0, 9)
    image.save(buffer, "PPM")
    assert any(b64decode(client.post("look", content=buffer.getvalue()).json()["glyph"]))


def test_weights_for_each_reader_layer_match_model(client):
    reader, view = inknet.load_model("reader"), client.post("look").json()["models"][0]
    assert [layer["kind"] for layer in view["hidden"]] == ["filter"] * 3 + ["node"]
    for index in [*(layer["layer"] for layer in view["hidden"]), view["output_layer"]]:
        tiles = client.get(f"models/reader/weights?layer={index}&node=3").json()
        actual = (np.moveaxis(decode_tiles(tiles), 0, -1).ravel() - 128.0) / 127 * tiles["largest"]
        expected = reader.weights[f"{index}.weights"][3].ravel()
        assert actual == pytest.approx(expected, abs=tiles["largest"] / 200)


@pytest.mark.parametrize("query", ["layer=1", "layer=0&node=9999", "node=-1", "node=x"])
def test_weights_for_invalid_node_returns_400(client, query):
    assert client.get(f"models/reader/weights?{query}").status_code == 400


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "PDF"])
def test_read_for_each_format_matches_library_and_adds_preview(client, image_format):
    content = encode_digit_image("701", image_format)
    reading = client.post("read", content=content).json()
    assert reading["text"] == "701"
    expected_boxes = [list(digit.box) for digit in inknet.read(content).digits]
    assert [digit["box"] for digit in reading["digits"]] == expected_boxes
    (page,) = reading["pages"]
    preview = Image.open(io.BytesIO(b64decode(page["preview"].partition(",")[2])))
    assert preview.width / preview.height == pytest.approx(page["width"] / page["height"], 0.01)


def test_read_with_body_buffered_on_disk_returns_text(client):
    buffer = io.BytesIO()
    Image.open(io.BytesIO(encode_digit_image("701"))).resize((1620, 960)).save(buffer, "BMP")
    assert buffer.tell() > MAX_BODY_BYTES
    assert client.post("read", content=buffer.getvalue()).json()["text"] == "701"


def test_read_with_too_many_pages_returns_400(client):
    extra_pages = [Image.new("L", (20, 20), 255)] * 10
    content = encode_digit_image("7", "TIFF", save_all=True, append_images=extra_pages)
    response = client.post("read", content=content)
    assert response.status_code == 400
    assert "10 pages" in response.json()["error"]


def test_teach_with_one_sample_changes_only_a_copy(client, download_model):
    glyph = client.post("look", content=SEVEN_IMAGE).json()["glyph"]
    result = client.post("teach", json={"samples": [{"label": 1, "glyph": glyph}]}).json()
    assert result["answers"] == [1]
    response = client.post(f"look?model={result['model']}&model=reader", content=SEVEN_IMAGE)
    assert [view["answer"] for view in response.json()["models"]] == ["1", "7"]
    assert inknet.read(SEVEN_IMAGE, download_model(result["model"])).text == "1"


def test_samples_with_examples_returns_loadable_csv(client, write_file):
    samples = client.get("examples?count=3").json()["samples"]
    data = inknet.load_data(write_file(client.post("samples", json={"samples": samples}).content))
    assert data.labels.tolist() == [sample["label"] for sample in samples]
    assert data.samples.tobytes() == b"".join(b64decode(sample["glyph"]) for sample in samples)


def test_run_when_finished_reports_curves_images_and_score(client, start_run, download_model):
    run_id = start_run(hidden=30, epochs=1)
    status = wait_for_state(client, run_id, "finished")
    first_point, second_point, *_, last_point = status["points"]
    assert first_point["validation"]["accuracy"] < 0.3 < 0.9 < last_point["validation"]["accuracy"]
    assert first_point["validation"]["loss"] > 2 > 1 > last_point["validation"]["loss"]
    assert second_point["digits"] < 1000
    assert last_point["digits"] == 58_000
    assert decode_tiles(status["pictures"]["weights"]).shape == (30, 28, 28)
    assert decode_tiles(status["pictures"]["backquery"]).shape == (10, 28, 28)
    assert download_model(run_id).score("mnist:test") == status["test"]


def test_run_with_pause_and_pace_change_trains_same_model(client, start_run):
    reference_id = start_run(hidden=10, epochs=1)
    paused_id = start_run(hidden=10, epochs=1, pace="slow")
    client.patch(f"runs/{paused_id}", json={"state": "paused"})
    points = wait_for_state(client, paused_id, "paused")["points"]
    wait_for_state(client, reference_id, "finished")
    assert client.get(f"runs/{paused_id}?since={len(points)}").json()["points"] == []
    client.patch(f"runs/{paused_id}", json={"state": "running", "pace": "full"})
    wait_for_state(client, paused_id, "finished")
    assert client.get(f"models/{paused_id}").content == client.get(f"models/{reference_id}").content


def test_run_during_pointer_movement_is_throttled(client, start_run, monkeypatch):
    monkeypatch.setattr(jobs, "THROTTLE_SECONDS", 1000)
    monkeypatch.setattr(jobs, "THROTTLED_DUTY_CYCLE", 1e-9)
    throttled_id = start_run(hidden=10, epochs=1, pace="slow")
    client.post("look?moving=1").raise_for_status()
    client.patch(f"runs/{throttled_id}", json={"pace": "full"})
    longer_id = start_run(hidden=10, epochs=3)
    client.post("look").raise_for_status()
    wait_for_state(client, longer_id, "finished")
    assert client.get(f"runs/{throttled_id}").json()["state"] == "running"
    monkeypatch.undo()
    client.patch(f"runs/{throttled_id}", json={})  # Wakes the training thread.
    wait_for_state(client, throttled_id, "finished")


def test_run_that_diverges_reports_error(client, start_run):
    status = wait_for_state(client, start_run(recipe="dense", hidden="50x50", rate=100), "failed")
    assert "rate" in status["error"]
    assert "100" in status["error"]


def test_start_run_at_limit_evicts_only_idle_runs(client, start_run, monkeypatch):
    run_ids = [start_run(hidden=5, pace="slow") for _ in range(state.MAX_ACTIVE_JOBS)]
    assert client.post("runs", json={}).status_code == 429
    monkeypatch.setattr(state, "JOB_IDLE_TIMEOUT_SECONDS", 0)
    start_run(hidden=5, pace="slow")
    assert [client.get(f"runs/{run_id}").status_code for run_id in run_ids[:2]] == [404, 200]


def test_api_with_concurrent_requests_returns_each_result(client, start_run):
    start_run(hidden=50, epochs=50, pace="rising")

    def request_text(text):
        if len(text) > 1:
            return client.post("read", content=encode_digit_image(text)).json()["text"]
        return client.post("look", content=encode_digit_image(text)).json()["models"][0]["answer"]

    texts = ["0", "70", "1", "107", "7"] * 8
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(request_text, texts)) == texts


def test_teach_with_thirty_concurrent_users_returns_own_readers(client):
    def teach_and_read(user_index):
        image = encode_digit_image("701"[user_index // 10])
        glyph = client.post("read", content=image).json()["digits"][0]["glyph"]
        samples = [{"glyph": glyph, "label": user_index % 10}]
        model_id = client.post("teach", json={"samples": samples}).json()["model"]
        return client.post(f"read?model={model_id}", content=image).json()["text"]

    with ThreadPoolExecutor(30) as pool:
        assert "".join(pool.map(teach_and_read, range(30))) == "0123456789" * 3


@pytest.mark.parametrize(
    ("path", "body", "expected_text"),
    [
        ("runs", {"hidden": 1001}, "1 to 1,000"),
        ("runs", {"hidden": "9x9x9x9"}, "hidden layers"),
        ("runs", {"hidden": "many"}, "200x100"),
        ("runs", {"epochs": 51}, "1 to 50"),
        ("runs", {"rate": 0}, "above 0"),
        ("runs", {"rate": 10**400}, "at most 100"),
        ("runs", {"recipe": "mine.toml"}, "one of book"),
        ("runs", {"data": "mine.csv"}, "'data'"),
        ("runs", {"pace": "brisk"}, "'brisk'"),
        ("runs", [], "JSON object"),
        ("teach", {"samples": []}, "1 to 500"),
        ("teach", {"samples": [{"label": 1, "glyph": BLANK_GLYPH}] * 501}, "1 to 500"),
        ("teach", {"samples": [{"label": 10, "glyph": BLANK_GLYPH}]}, "0 to 9"),
        ("samples", {"samples": [{"label": "=1+1", "glyph": BLANK_GLYPH}]}, "0 to 9"),
        ("teach", {"samples": [{"label": 1, "glyph": "AAAA"}]}, "784 bytes"),
        ("read", "photo.png", "PNG"),
    ],
)
def test_api_with_invalid_body_returns_400_and_cause(client, path, body, expected_text):
    response = client.post(path, json=body)
    assert response.status_code == 400
    assert expected_text in response.json()["error"]


JSON_KEYS = st.sampled_from(
    ["samples", "label", "glyph", "recipe", "hidden", "rate", "epochs", "pace"]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.just(BLANK_GLYPH),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(JSON_KEYS, values, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["samples", "runs"]),
    st.dictionaries(JSON_KEYS, JSON_VALUES, min_size=1, max_size=2),
)
def test_api_with_arbitrary_json_never_returns_500(client, path, body):
    response = client.post(path, json=body)
    assert response.status_code in (200, 400)
    if path == "runs" and response.is_success:
        client.delete(f"runs/{response.json()['id']}")


@pytest.mark.parametrize("path", ["look", "read"])
def test_api_with_file_path_as_model_returns_404(client, tmp_path, path):
    inknet.load_model("reader").save(model_path := tmp_path / "mine.safetensors")
    response = client.post(path, params={"model": str(model_path)}, content=SEVEN_IMAGE)
    assert response.status_code == 404


@pytest.mark.parametrize(("path", "limit"), [("look", MAX_BODY_BYTES), ("read", MAX_UPLOAD_BYTES)])
def test_api_with_oversized_chunked_body_returns_413(client, path, limit):
    response = client.post(path, content=iter([bytes(limit), b"0"]))
    assert response.status_code == 413
    assert f"{limit // 10**6} MB" in response.json()["error"]
