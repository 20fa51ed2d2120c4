"""From a manifest to clips: the cache, the crop, the TFDS dataset and the `.npz`."""

import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from itertools import islice, repeat

import numpy as np
import pytest

from data_pipeline import npz, prepare
from data_pipeline.cines.base import luma
from data_pipeline.clips import kept
from data_pipeline.clips.crop import crop_cohort, resized
from data_pipeline.clips.dataset import dataset_folder, load_cohort
from data_pipeline.clips.scenes import Scenes, prepare_for_detection
from data_pipeline.clips.tensorflow_setup import tensorflow_datasets
from data_pipeline.errors import InputError
from data_pipeline.geometry import Box
from data_pipeline.manifest.loading import read_manifest, single_cine
from data_pipeline.preparation import cache as cache_module
from data_pipeline.settings import CineFlags, Preprocessing
from tests.data_pipeline.builders import screen, write_dicom, write_folder, write_mask, write_video

SMALL = Preprocessing(size=16, key_frames=4)
ROWS = [f"cines/{i}.mp4,{'ab'[i % 2]},secret-{9 - i // 2},170 80 40 30,0.1" for i in range(6)]


def manifest_of(folder, rows, header="cine,label,patient,box,mm_per_pixel"):
    (folder / "m.csv").write_text("\n".join([header, *rows]))
    return read_manifest(folder / "m.csv")


def whole(cohort):
    (block,) = cohort.clips.blocks([np.arange(len(cohort.cases))])
    return block


@pytest.fixture(scope="module")
def built(tmp_path_factory, cine_bytes):
    folder = tmp_path_factory.mktemp("built")
    (folder / "cines").mkdir()
    for number, data in enumerate(cine_bytes):
        (folder / "cines" / f"{number}.mp4").write_bytes(data)
    manifest = manifest_of(folder, ROWS)
    cohort = load_cohort(manifest, SMALL, folder / "cache")
    npz.save_cohort(cohort, folder / "cohort.npz")
    return folder, manifest, cohort


def test_the_crop_is_the_enlarged_box_and_knows_its_size(tmp_path, jobs):
    frames = screen(count=4)
    folder = write_folder(tmp_path / "frames", frames)

    def crop(box, unit="auto", **flags):
        manifest = single_cine(folder, CineFlags(box=box, **flags))
        return crop_cohort(manifest, replace(SMALL, size=48), tmp_path / "cache", size_unit=unit)

    cohort = crop((180, 90, 40, 40), mm_per_pixel=0.25)
    assert np.array_equal(whole(cohort)[0], [luma(frame)[86:134, 176:224] for frame in frames])
    assert cohort.size_unit == "mm" and np.exp(cohort.sizes[0]) == pytest.approx([12, 12])
    assert np.isnan(cohort.times).all()
    at_the_edge = crop((156, 90, 40, 20), "px", mm_per_pixel=0.25)
    assert np.exp(at_the_edge.sizes[0]) == pytest.approx([24, 48])
    assert not whole(at_the_edge)[..., :4].any() and whole(at_the_edge)[0, 2, :, 4].all()
    assert crop(None).size_unit is None and not crop(None).sizes.any()
    with pytest.raises(InputError, match="mm_per_pixel"):
        crop((180, 90, 40, 40), "mm")
    with pytest.raises(InputError, match="--mask"):
        crop(None, "px")


def test_every_route_gives_the_same_cohort(built):
    folder, manifest, fed = built
    for other in (crop_cohort(manifest, SMALL, folder / "cache"), npz.open_cohort(folder / "cohort.npz")):
        assert np.array_equal(whole(other), whole(fed))
        assert np.array_equal(other.times, fed.times) and np.array_equal(other.sizes, fed.sizes)
        assert (other.fingerprint, other.size_unit, other.preprocessing) == (fed.fingerprint, "mm", SMALL)
        assert (other.cases.names, other.cases.hierarchy) == (fed.cases.names, fed.cases.hierarchy)
        assert other.cases.labels.tolist() == [0, 1] * 3 and other.cases.patient_numbers() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("route", ["tf.data", "npz", "cropped"])
def test_blocks_come_in_any_order(built, route):
    folder, manifest, cohort = built
    clips = whole(crop_cohort(manifest, SMALL, folder / "cache"))
    routes = {"tf.data": cohort, "npz": npz.open_cohort(folder / "cohort.npz"), "cropped": resized(cohort, SMALL.size)}
    store = routes[route].clips
    rng = np.random.default_rng(0)
    rows = [rng.integers(6, size=rng.integers(9)) for _ in range(300)]
    assert len({clip.tobytes() for clip in clips}) == 6
    for block, wanted in zip(store.blocks(iter(rows)), rows, strict=True):
        assert block.dtype == np.uint8 and np.array_equal(block, clips[wanted])
    assert len(list(islice(store.blocks(repeat(np.arange(2))), 3))) == 3
    with pytest.raises(IndexError):
        list(store.blocks([np.array([6])]))


def test_b_mode_is_cropped_once_and_a_large_cohort_leaves_no_file(built, monkeypatch):
    folder, manifest, fed = built
    (expected,) = fed.bmode.blocks([np.arange(6)])
    monkeypatch.setattr(kept, "MEMORY_BYTES", 2 * expected[0].nbytes)
    cohort, files = crop_cohort(manifest, SMALL, folder / "cache"), set(folder.rglob("*"))
    list(cohort.bmode.blocks([np.array([4, 1]), np.array([5, 1, 0, 3, 2])]))
    monkeypatch.setattr(Scenes, "read", lambda *_: pytest.fail("a case was cropped again"))
    (both,) = cohort.both_views([np.arange(6)])
    assert np.array_equal(both, np.stack([whole(fed), expected], axis=-1)) and set(folder.rglob("*")) == files


def test_a_damaged_dataset_is_named(built, tmp_path):
    shutil.copytree(built[0] / "cache", tmp_path / "cache")
    (shard,) = dataset_folder(built[1], SMALL, tmp_path / "cache").glob("*.tfrecord-*")
    shard.write_bytes(shard.read_bytes()[:500] + b"damage" + shard.read_bytes()[506:])
    with pytest.raises(InputError, match="is damaged"):
        whole(load_cohort(built[1], SMALL, tmp_path / "cache"))


def test_tfds_itself_reads_the_dataset(built):
    folder, manifest, cohort = built
    builder = tensorflow_datasets().builder_from_directory(dataset_folder(manifest, SMALL, folder / "cache"))
    examples = list(builder.as_dataset(split="train").as_numpy_iterator())
    assert np.array_equal([example["clip"] for example in examples], whole(cohort))
    assert [example["label"] for example in examples] == [0, 1] * 3


def test_the_fingerprint_follows_labels_patients_and_clips(built):
    folder, _, cohort = built
    edits = [(",a,", ",b,"), ("secret-9", "other"), ("0.1", "0.2")]
    manifests = [manifest_of(folder, [ROWS[0].replace(*edit), *ROWS[1:]]) for edit in edits]
    prints = {crop_cohort(manifest, SMALL, folder / "cache").fingerprint for manifest in manifests}
    prints.add(crop_cohort(built[1], replace(SMALL, gamma=1.0), folder / "cache").fingerprint)
    assert len(prints - {cohort.fingerprint}) == 4


def test_only_what_changed_is_prepared_again(study, jobs):
    def prepared_for(rows, settings=SMALL):
        jobs.clear()
        crop_cohort(manifest_of(study, rows, "cine,label,patient,mask"), settings, study / "cache")
        return jobs

    rows = [f"cines/{i}.mp4,a,p{i},{write_mask(study / f'{i}.png', Box(170, 80, 40, 30)).name}" for i in range(3)]
    assert prepared_for(rows[:2]) == ["0.mp4", "1.mp4"]
    assert prepared_for(rows[::-1]) == ["2.mp4"]
    assert prepared_for(rows, replace(SMALL, size=32, gamma=1.4)) == []
    shutil.copy2(study / "cines/5.mp4", study / "cines/1.mp4")
    write_mask(study / "2.png", Box(171, 80, 40, 30))
    assert prepared_for(rows) == ["1.mp4", "2.mp4"]
    for path in (study / "cache/cases").glob("*.npz"):
        path.write_bytes(path.read_bytes()[:1000])
    assert prepared_for(rows[:1]) == ["0.mp4"]


def test_a_change_between_the_samples_of_a_large_file_is_noticed(tmp_path):
    frames = np.array(screen())
    before = single_cine(write_dicom(tmp_path / "a", frames), CineFlags()).sources[0]
    frames[0, 10, 100] += 1
    after = single_cine(write_dicom(tmp_path / "a", frames), CineFlags()).sources[0]
    assert before.header.content == after.header.content
    assert cache_module.case_key(before, SMALL) != cache_module.case_key(after, SMALL)


def test_naming_a_frame_as_the_peak_is_noticed(tmp_path):
    folder = write_folder(tmp_path / "frames", screen(count=6))
    before = single_cine(folder, CineFlags()).sources[0]
    (folder / "ceus-1.png").rename(folder / "ceus-1 peak.png")
    after = single_cine(folder, CineFlags()).sources[0]
    assert before.case_name == after.case_name
    assert cache_module.case_key(before, SMALL) != cache_module.case_key(after, SMALL)


def test_a_partly_drawn_manifest_is_prepared_for_the_detector(study, jobs, capsys):
    (study / "m.csv").write_text("cine,label,patient,box\ncines/0.mp4,a,1,170 80 40 30\ncines/1.mp4,b,2,\n")
    arguments = [str(study / "m.csv"), "--cache", str(study / "cache"), "--roi", "detect"]
    prepare.main(arguments)
    assert sorted(jobs) == ["0.mp4", "0.mp4", "1.mp4"]
    drawn, unmarked = prepare_for_detection(
        read_manifest(study / "m.csv", detecting=True), Preprocessing(), study / "cache"
    )
    assert len(jobs) == 3 and drawn.mask(0).sum() == 40 * 30 and unmarked.mask(0) is None
    with pytest.raises(SystemExit, match="2"):
        prepare.main([*arguments, "--npz", str(study / "a.npz")])
    assert "--npz saves only crops" in capsys.readouterr().err


def test_good_cases_are_kept_when_another_fails(study, jobs):
    rows = [ROWS[0], ROWS[1].replace("170 80", "100 0"), ROWS[2].replace("170 80", "200 0")]
    with pytest.raises(InputError, match=r"(?s)row 3: `box` does not lie.*row 4: `box`"):
        crop_cohort(manifest_of(study, rows), SMALL, study / "cache")
    jobs.clear()
    assert len(crop_cohort(manifest_of(study, rows[:1]), SMALL, study / "cache").cases) == 1 and not jobs


def test_a_mask_that_fits_no_view_is_refused_before_any_case_is_prepared(study, jobs):
    write_mask(study / "0.png", Box(9, 9, 30, 30), (130, 150))
    write_mask(study / "1.png", Box(9, 9, 30, 30), (150, 130))
    manifest = manifest_of(study, ["cines/0.mp4,a,p,0.png", "cines/1.mp4,a,p,1.png"], "cine,label,patient,mask")
    with pytest.raises(InputError, match=r"m.csv: row 3: mask .* is 150×130, which fits neither"):
        crop_cohort(manifest, SMALL, study / "cache")
    assert not jobs


def test_the_same_frames_in_another_container_under_another_patient_are_refused(tmp_path, jobs):
    write_video(tmp_path / "a.mkv", screen(), "ffv1")
    write_folder(tmp_path / "b", screen())
    with pytest.raises(InputError, match="same cine as row 2 under another patient"):
        crop_cohort(manifest_of(tmp_path, ["a.mkv,x,p1,,", "b,y,p2,,"]), SMALL, tmp_path / "cache")


def test_the_npz_holds_no_path_patient_or_pickle(built):
    with np.load(built[0] / "cohort.npz", allow_pickle=False) as arrays:
        text = " ".join(str(arrays[name].tolist()) for name in arrays if name != "clips")
        assert np.array_equal(arrays["clips"], whole(built[2]))
    assert "secret" not in text and "cines" not in text and str(built[0]) not in text


def test_the_light_routes_import_no_heavy_library(built):
    script = f"""
import sys
from data_pipeline.npz import open_cohort
next(open_cohort({str(built[0] / "cohort.npz")!r}).clips.blocks([[0]]))
assert not {{"tensorflow", "av", "pydicom", "cv2", "PIL"}} & set(sys.modules)
from data_pipeline import settings
from data_pipeline.clips import dataset
from data_pipeline.manifest import loading as manifest
cases = manifest.read_manifest({str(built[0] / "light.csv")!r})
dataset.load_cohort(cases, settings.{SMALL!r}, {str(built[0] / "cache")!r})
assert not {{"tensorflow", "jax"}} & set(sys.modules)
"""
    shutil.copy(manifest_of(built[0], ROWS).path, built[0] / "light.csv")
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""


def test_damaged_foreign_and_newer_files_get_a_message(built, tmp_path):
    data, path = (built[0] / "cohort.npz").read_bytes(), tmp_path / "a.npz"
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match="damaged"):
        npz.open_cohort(path)
    path.write_bytes(data[:2000] + bytes([data[2000] ^ 1]) + data[2001:])
    with pytest.raises(InputError, match="clip 1 has changed"):
        whole(npz.open_cohort(path))
    with np.load(built[0] / "cohort.npz") as file:
        arrays = dict(file)
    newer = json.dumps(json.loads(str(arrays["description"])) | {"version": 2})
    for edit, message in [
        ({"description": newer}, "format version 2"),
        ({"labels": np.arange(6)}, "do not agree"),
        ({"names": np.array([{}] * 6)}, "pickle"),
    ]:
        np.savez(path, **arrays | edit)
        with pytest.raises(InputError, match=message):
            npz.open_cohort(path)
    np.savez(path, x=1)
    with pytest.raises(InputError, match="is no cohort"):
        npz.open_cohort(path)


def test_prepare_is_quiet_and_never_overwrites_another_file(study, capsys):
    path = manifest_of(study, ROWS[:2]).path
    arguments = [str(path), "--npz", str(study / "a.npz"), "--cache", str(study / "cache"), "--size", "20"]
    result = subprocess.run([sys.executable, "-m", "data_pipeline.prepare", *arguments], capture_output=True, text=True)
    assert [line for line in result.stderr.splitlines() if not line.startswith(("Cropping:", "Preparing cines:"))] == []
    assert result.stdout.startswith("2 cases from 1 patient,")
    assert whole(npz.open_cohort(study / "a.npz")).shape == (2, 48, 20, 20)
    np.savez(study / "a.npz", results=1)
    with pytest.raises(SystemExit, match="2"):
        prepare.main(arguments)
    assert "is not a cohort" in capsys.readouterr().err
    assert zipfile.ZipFile(study / "a.npz").namelist() == ["results.npy"]
