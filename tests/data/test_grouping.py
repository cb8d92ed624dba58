"""Which images the audit keeps in one group."""

from functools import partial

import numpy as np
import pytest
from helpers import load_digit_pairs, save_image
from PIL import Image
from related_images import (
    create_augmented_copies,
    create_shots,
    create_tilted_copies,
    create_video,
    crop_fraction,
    crop_sources,
    repeat_sources,
)

from tailwise.config.reader import ReaderOptions
from tailwise.data import findings as kinds
from tailwise.data.audit import audit_dataset
from tailwise.data.near_duplicates.embeddings import merge_groups_by_embeddings
from tailwise.data.readers.registry import read_source


def audit_source(data, **options):
    return audit_dataset(read_source(data, ReaderOptions(**options)), lambda size: size)


def measure_whole_fraction(groups, sources):
    return np.mean([len(set(groups[sources == source])) == 1 for source in set(sources)])


@pytest.mark.parametrize("create_copies", [create_augmented_copies, create_tilted_copies, create_shots])
def test_the_copies_of_a_source_share_a_group(create_copies):
    images, sources = repeat_sources(crop_sources()[:60], create_copies)
    groups = audit_source((images, sources % 2)).groups
    assert measure_whole_fraction(groups, sources) >= 0.95 and len(set(groups)) >= 48


def test_copies_of_the_rare_class_alone_are_found_in_a_large_set():
    copies, sources = repeat_sources(crop_sources()[:40], create_augmented_copies)
    noise = np.random.default_rng(0).integers(0, 256, (900, 40, 40), np.uint8)
    groups = audit_source(([*copies, *noise], ["rare"] * 160 + ["common"] * 900)).groups
    assert measure_whole_fraction(groups[:160], sources) >= 0.95 and len(set(groups[160:])) > 890


@pytest.mark.parametrize("shuffle", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_long_video_is_one_group(shuffle):
    images, sources = repeat_sources(
        crop_sources(80)[:10], partial(create_video, frame_count=200 if shuffle else 80), shuffle
    )
    groups = audit_source(([image.resize((32, 32)) for image in images], sources % 2)).groups
    assert measure_whole_fraction(groups, sources) == 1 and len(set(groups)) == 10


def test_a_pan_across_a_scene_is_one_group_even_as_a_whole_class():
    frames = [crop_fraction(crop_sources(200)[0], offset, offset, 0.3) for offset in np.linspace(0, 0.7, 120)]
    audited = audit_source(([*frames, *crop_sources()[:30]], ["pan"] * 120 + ["b"] * 30))
    assert len(set(audited.groups[:120])) == 1 and audited.findings[kinds.UNVALIDATED_CLASSES] == ["pan"]


def test_distinct_images_and_uniform_classes_stay_apart():
    images, labels = load_digit_pairs(120, 120, 120)
    assert len(set(audit_source((images, labels)).groups)) > 340
    noisy = np.random.default_rng(0).normal(images[[0, 120]].repeat(40, 0), 4).clip(0, 255).astype(np.uint8)
    assert np.bincount(audit_source((noisy, np.arange(80) // 40)).groups).max() <= 12


def test_few_shot_classes_are_not_taken_for_repeated_sources():
    assert kinds.UNVALIDATED_CLASSES not in audit_source(load_digit_pairs(*[6] * 9)).findings


def write_tiles(root, choose_tile):
    lines = ["image,label,part_id"]
    for index in range(240):
        lines.append(f"{save_image(root / f'{index}.png', choose_tile(index)).name},{'ab'[index % 2]},p{index // 6}")
    (root / "labels.csv").write_text("\n".join(lines))
    return audit_source(root / "labels.csv", group="part_id")


def test_a_recurring_blank_tile_links_no_groups(tmp_path):
    blank = Image.new("RGB", (32, 32), "grey")
    audited = write_tiles(tmp_path, lambda index: crop_sources(32)[index] if index % 8 else blank)
    assert np.bincount(audited.groups).max() <= 12 and not audited.is_leaked[::8].any()
    assert len(audited.findings[kinds.RECURRING_IMAGES]) == 1


def test_tiles_shared_by_neighbouring_groups_form_no_chain(tmp_path):
    audited = write_tiles(tmp_path, lambda index: crop_sources(32)[index + (index % 6 == 5)])
    assert np.bincount(audited.groups).max() == 12
    first = np.arange(5, 234, 6)
    is_separated = audited.groups[first] != audited.groups[first + 1]
    assert is_separated.any() and audited.is_leaked[first[is_separated]].all()


def test_copies_do_not_join_a_few_large_groups(tmp_path):
    rows = ["image,labels,board"]
    for index in range(120):
        path = save_image(tmp_path / f"{index}.png", crop_sources(32)[index if index % 20 else 0])
        rows.append(f"{path.name},{'a;b' if index < 40 else 'a;c' if index in (41, 61) else 'a'},{index // 20}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    audited = audit_source(tmp_path / "labels.csv", group="board")
    assert len(set(audited.groups)) == 6 and audited.is_leaked[::20].all()
    assert audited.findings[kinds.UNVALIDATED_CLASSES] == ["c"]


def test_similar_boxes_are_a_leak_only_if_their_images_match(tmp_path):
    scenes = [np.array(scene) for scene in crop_sources(80)[:14]]
    for index, scene in enumerate(scenes):
        scene[4:24, 4:24] = crop_sources(20)[index if index != 13 else 0]
    images = [*scenes, (0.8 * scenes[1]).astype(np.uint8)]
    rows = [
        f"{save_image(tmp_path / f'{index}.png', image).name},{'ab'[index % 2]},4,4,24,24,"
        + ("test" if index > 12 else "train")
        for index, image in enumerate(images)
    ]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,label,xmin,ymin,xmax,ymax,split", *rows]))
    assert np.flatnonzero(audit_source(tmp_path / "boxes.csv").is_leaked).tolist() == [14]


def test_a_group_that_unbalances_the_folds_is_reported():
    images = [*crop_sources()[:60], *[crop_sources()[60]] * 40]
    assert "(40 images)" in audit_source((images, np.arange(100) % 2)).findings[kinds.UNBALANCED_GROUPS][0]


def test_embeddings_join_views_of_one_object_and_nothing_else():
    generator, sources = np.random.default_rng(0), np.arange(300) // 5
    labels, noise = sources % 3, generator.normal(size=(300, 128))
    class_centers = 2 * generator.normal(size=(3, 128))[labels]
    views = class_centers + generator.normal(size=(60, 128))[sources] + 0.6 * noise
    groups = merge_groups_by_embeddings(views, labels, np.arange(300))
    assert measure_whole_fraction(groups, sources) == 1 and len(set(groups)) > 55
    assert len(set(merge_groups_by_embeddings(class_centers + noise, labels, np.arange(300)))) == 300


def test_embeddings_of_many_well_separated_classes_are_not_taken_for_repeated_shots():
    generator, labels = np.random.default_rng(0), np.arange(6000) % 200
    embeddings = generator.normal(size=(200, 96))[labels] + 0.7 * generator.normal(size=(6000, 96))
    assert len(set(merge_groups_by_embeddings(embeddings, labels, np.arange(6000)))) > 5950


def test_embeddings_join_the_views_in_a_small_class_if_other_classes_have_repeated_shots():
    generator, sources = np.random.default_rng(0), np.arange(306) // 3
    labels = np.where(sources < 100, sources % 2, 2)
    views = generator.normal(size=(102, 128))[sources] + 0.6 * generator.normal(size=(306, 128))
    groups = merge_groups_by_embeddings(views, labels, np.arange(306))
    assert measure_whole_fraction(groups, sources) == 1 and len(set(groups[-6:])) == 2


def test_embeddings_join_the_views_of_an_object_that_is_over_half_of_its_class():
    generator, sources = np.random.default_rng(0), np.r_[[0] * 11, 1:10, 10 + np.arange(300) // 3]
    labels = (sources >= 10).astype(int)
    views = generator.normal(size=(110, 256))[sources] + 0.6 * generator.normal(size=(320, 256))
    assert len(set(merge_groups_by_embeddings(views, labels, np.arange(320))[:11])) == 1
