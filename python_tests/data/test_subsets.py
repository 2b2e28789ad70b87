import json

import pytest

from fsl_fast.common.errors import InputError
from fsl_fast.data import LAYOUTS, open_images
from fsl_fast.data.subsets import choose_classes, table_a1
from python_tests.conftest import DATA
from python_tests.data.samples import tree


def test_a_list_or_a_file_selects_classes(tmp_path):
    pets = tree(tmp_path / "pets", **{"Sea Lion": 1, "cat, tabby": 2, "dog": 3})
    (pets / "dog" / "broken.jpg").touch()  # classes that are left out are not read
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfcat, tabby \r\n\r\nsea_lion\r\n")
    for choice in ["cat, tabby", "Sea Lion"], tmp_path / "classes.txt", str(tmp_path / "classes.txt"):
        assert open_images(pets, classes=choice).counts == {"Sea Lion": 1, "cat, tabby": 2}


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (["cat", "dogs"], r"lacks 1 of the 2 .*\s+dogs \(did you mean 'dog'"),
        (["c"], "lacks 1 of the 1"),  # it could be either C+ or C-
        ([], "empty"),
        ("table-a2", "'table-a1' or a file"),
        ("table-a1", "Table A1 has no classes for pets"),
    ],
)
def test_wrong_choices(choice, message):
    with pytest.raises(InputError, match=message):
        choose_classes(choice, ["cat", "dog", "C+", "C-"], "pets", None)


def test_the_subsets_have_their_published_sizes(real_data):
    published = json.loads((DATA / "table_a1_classes.json").read_text())
    published["cropdisease"] = published.pop("cropdiseases")
    assert {name: len(set(classes)) for name, classes in table_a1().items()} == {
        name: len(published[name]) for name in LAYOUTS if name != "miniimagenet"
    }


@pytest.mark.parametrize("name", table_a1())
def test_a_plain_folder_is_recognised_by_its_classes(name):
    present = [*table_a1()[name], *map(str, range(10) if name == "flower102" else []), "river", "other"]
    assert set(choose_classes("table-a1", present, "folder", None)) == set(table_a1()[name])


def test_table_a1_on_real_folders(real_data):
    assert open_images(real_data("isic"), classes="table-a1").classes == ("AKIEC", "BCC", "BKL", "DF", "VASC")
    with pytest.raises(InputError, match=r"lacks 5 of the 9 .*\s+Consolidation"):
        open_images(real_data("chestx"), classes="table-a1")
