import random
import shutil

import gguf
import numpy as np
import pytest

from evenstream.errors import StartupError
from evenstream_backend.models import gguf_file, model_name, resolve, source
from tests.backend.models.checkpoints import write_split
from tests.support.tiny_models import write_tiny_model


@pytest.fixture
def tiny(tmp_path):
    return write_tiny_model(tmp_path / "tiny-Q8_0.gguf", "attention")


def test_a_file_is_used_where_it_is(tiny, cache):
    model = resolve(str(tiny))
    assert (model.name, model.path) == (model_name(str(tiny)), tiny) == ("tiny-Q8_0", tiny)
    assert not cache.exists()


def test_the_fingerprint_follows_the_content_and_not_the_path(tiny, tmp_path):
    copy = shutil.copy(tiny, tmp_path / "other")
    assert resolve(str(copy)).fingerprint == resolve(str(tiny)).fingerprint


def test_a_fine_tune_of_any_one_tensor_changes_the_fingerprint(tiny):
    fingerprints = [resolve(str(tiny)).fingerprint]
    for tensor in gguf.GGUFReader(tiny, "r+").tensors:
        tensor.data[:] += 0.01
        fingerprints.append(resolve(str(tiny)).fingerprint)
    assert len(set(fingerprints)) == len(fingerprints) > 20


def test_the_fingerprint_reads_little_of_a_huge_file(tmp_path, monkeypatch):
    path, size_bytes = tmp_path / "huge.gguf", 40 << 30
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor_info("t", (size_bytes >> 12, 1024), np.dtype(np.float32), size_bytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(size_bytes + 4096)  # Sparse, so it takes no room.
    reads = []
    monkeypatch.setattr("os.pread", lambda _file, size, _start: reads.append(size) or b"")
    resolve(str(path))
    path.unlink()
    assert 0 < sum(reads) < 100_000


def test_block_sizes_are_those_of_the_gguf_package():
    assert {kind: gguf.GGML_QUANT_SIZES[kind] for kind in gguf_file.BLOCKS} == gguf_file.BLOCKS


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:6], "cut short"),
        (lambda data: b"", "not a GGUF"),
        (lambda data: b"<html>Sign in</html>", "not a GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"GGUF\x01\0\0\0" + data[8:], "version 1"),
    ],
)
def test_a_bad_file_is_named(damage, named, tiny, refusal):
    tiny.write_bytes(damage(tiny.read_bytes()))
    message = refusal(resolve, str(tiny))
    assert named in message
    assert str(tiny) in message


def test_a_damaged_header_is_refused_or_changes_the_fingerprint(tiny):
    data, rng, whole = tiny.read_bytes(), random.Random(0), resolve(str(tiny))
    num_refused = 0
    for at in rng.sample(range(gguf.GGUFReader(tiny).data_offset - 32), 200):
        tiny.write_bytes(data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :])
        try:
            assert resolve(str(tiny)).fingerprint != whole.fingerprint
        except StartupError:
            num_refused += 1
    assert num_refused > 20


@pytest.mark.parametrize("spec", ["/no/such.gguf", "./such", "models/such.gguf", "llama3", "a/b/c", "~/such", "a\nb"])
def test_a_missing_path_is_not_taken_for_a_repo(spec, refusal):
    assert "does not exist" in refusal(resolve, spec)


def test_an_empty_name_is_not_the_current_folder(refusal):
    assert "empty" in refusal(resolve, "")


def test_any_part_of_a_split_model_leads_to_the_first(tmp_path):
    parts = write_split(tmp_path / "big.gguf")
    (model,) = {resolve(str(path)) for path in (*parts, tmp_path)}
    assert (model.name, model.path) == ("big", parts[0])


def test_every_part_is_checked(tmp_path, refusal):
    first, second, third = write_split(tmp_path / "big.gguf")
    third.write_bytes(third.read_bytes()[:-1])
    assert f"{third} is cut short" in refusal(resolve, str(first))
    second.rename(tmp_path / "renamed.gguf")
    assert f"{second} is missing" in refusal(resolve, str(first))
    assert "in 3 part(s)" in refusal(resolve, str(tmp_path / "renamed.gguf"))


def test_a_projector_is_not_a_model(tmp_path, refusal):
    assert "projector" in refusal(resolve, str(write_split(tmp_path / "eyes.gguf", "clip")[0]))


def test_a_folder_of_quants_has_a_default(tiny, tmp_path):
    smaller = shutil.copy(tiny, tmp_path / "tiny-Q4_K_M.gguf")
    assert (resolve(str(tmp_path)).path, resolve(f"{tmp_path}:q8_0").path) == (smaller, tiny)


def test_a_folder_of_unrelated_models_has_none(tiny, tmp_path, refusal):
    shutil.copy(tiny, tmp_path / "other-Q4_K_M.gguf")
    assert "holds several models" in refusal(resolve, str(tmp_path))


def test_a_folder_with_no_model_says_so(tmp_path, refusal):
    assert "neither a GGUF file nor" in refusal(resolve, str(tmp_path))


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        ("m-Q8_0.gguf m-Q4_K_M.gguf m-Q2_K.gguf README.md", None, "m-Q4_K_M.gguf"),
        ("m.fp16.gguf m.q8_0.gguf m.q2_k.gguf", None, "m.q8_0.gguf"),
        ("model.gguf mmproj-Q4_K_M.gguf imatrix.gguf ._model.gguf", None, "model.gguf"),
        ("m-Q4_K_M-imatrix.gguf m-Q8_0.gguf", None, "m-Q4_K_M-imatrix.gguf"),
        ("m-BF16.gguf m-F16.gguf mmproj-F16.gguf", "f16", "m-F16.gguf"),
        ("m-Q6_K_L.gguf m-Q6_K.gguf", "Q6_K", "m-Q6_K.gguf"),
        ("m-IQ4_XS.gguf m-UD-Q4_K_XL.gguf", "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-IQ4_XS.gguf m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-Q4_0_4_4.gguf m-Q4_0.gguf", "Q4_0", "m-Q4_0.gguf"),
        ("m-BF16-Q8_0.gguf m-BF16.gguf", "BF16", "m-BF16.gguf"),
        ("a-Q8_0.gguf b-Q8_0.gguf", "b-Q8_0.gguf", "b-Q8_0.gguf"),
        ("Q8_0/m-00001-of-00002.gguf Q4_0/m-00001-of-00002.gguf", "Q8_0", "Q8_0/m-00001-of-00002.gguf"),
    ],
)
def test_the_right_quant_is_chosen(files, wanted, chosen):
    models = source.models_among(files.split())
    assert models[source.choose(models, wanted, place="a/b")] == chosen


@pytest.mark.parametrize(
    ("files", "wanted", "message"),
    [
        (
            "m-Q8_0.gguf m-Q4_K_M.gguf mmproj-F16.gguf",
            "F16",
            "a/b has no F16. Give a/b:NAME, where NAME is one of Q4_K_M, Q8_0.",
        ),
        ("a-Q8_0.gguf b-Q8_0.gguf", None, "one of a-Q8_0, b-Q8_0."),
    ],
)
def test_a_miss_lists_the_choices(files, wanted, message, refusal):
    assert refusal(source.choose, source.models_among(files.split()), wanted, place="a/b").endswith(message)


@pytest.mark.parametrize("helper", ["mtp-m-Q4_K_M", "MTP/mtp-m-Q4_0", "eagle3-m-Q4_K_M", "m-dflash-Q4_K_M"])
def test_a_drafting_head_is_not_a_model(helper):
    assert source.models_among([f"{helper}.gguf", "m-MTP-Q8_0.gguf"]) == {"Q8_0": "m-MTP-Q8_0.gguf"}


@pytest.mark.parametrize(
    ("others", "projector"),
    [
        ("mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf see-3-UD-Q2_K_XL.gguf", "mmproj-F16.gguf"),
        ("mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        ("see-3.mmproj-Q8_0.gguf other-Q8_0.gguf mmproj-other-F16.gguf", "see-3.mmproj-Q8_0.gguf"),
        ("mmproj-See_3-Q8_0.gguf mmproj-F16.gguf", "mmproj-See_3-Q8_0.gguf"),
        ("mmproj-F16.gguf other-Q8_0.gguf", None),
        ("mmproj-other-F16.gguf ._mmproj-F16.gguf", None),
    ],
)
def test_a_projector_goes_only_with_its_own_model(others, projector):
    assert source.projector_for("see-3-Q4_K_M.gguf", ["see-3-Q4_K_M.gguf", *others.split()]) == projector


def test_a_projector_is_found_beside_a_file_and_in_a_folder(tiny, tmp_path):
    (projector := tmp_path / "mmproj-F16.gguf").touch()
    assert resolve(str(tiny)).projector == resolve(str(tmp_path)).projector == projector
