"""Finds the images in the directory layouts of COCO, VOC, YOLO and MOT data sets."""

from pathlib import Path

from kod_proposals.codecs.image import IMAGE_SUFFIXES
from kod_proposals.io.image_listing import list_images

IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages", "obj_train_data", "img1")


def find_image_directory(path: Path) -> Path:
    """Return the image directory, given a data set's directory, its annotation file or its YOLO label directory."""
    directory = path.parent if path.is_file() else path
    search_paths = [directory / name for name in IMAGE_DIRECTORY_NAMES]
    if directory.name in ("annotations", "labels"):
        split_name = path.stem.rpartition("_")[2]  # As in instances_val2017.json.
        search_paths.append(directory.parent / "images" / split_name)
        if path.is_file():
            search_paths.append(directory.parent / split_name)
        search_paths.append(directory.parent / "images")
    elif directory.parent.name == "labels":  # As in labels/val.
        search_paths.append(directory.parent.parent / "images" / directory.name)
    return next((search_path for search_path in search_paths if search_path.is_dir()), directory)


def list_dataset_images(path: Path) -> list[Path]:
    """Return a data set's image files. Its image directory may have one subdirectory for each split."""
    directory = find_image_directory(path)
    if directory.name in IMAGE_DIRECTORY_NAMES and not any(map(_has_image_suffix, directory.iterdir())):
        split_directories = sorted({file.parent for file in directory.glob("*/*") if _has_image_suffix(file)})
        if split_directories:
            return [file for split_directory in split_directories for file in list_images(split_directory)]
    return list_images(directory)


def index_dataset_images(path: Path) -> dict[str, Path]:
    """Return a data set's image files by their stems, which are the keys of `read_labels`."""
    return {file.stem: file for file in list_dataset_images(path)}


def _has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES
