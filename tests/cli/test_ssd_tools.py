"""convert_annoset, create_label_map and get_image_size."""

import struct
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from tests.support.annotated import picture, unpack_case
from torchcaffe.formats import schema

cv2, lmdb = pytest.importorskip("cv2"), pytest.importorskip("lmdb")
DETECT = "convert_annoset -anno_type detection -label_map_file map.txt ./ list.txt db"
CORNERS = "<bndbox><xmin>8</xmin><ymin>6</ymin><xmax>16</xmax><ymax>18</ymax></bndbox>"
DOG = f"<annotation>\n<object><name>dog</name>{CORNERS}</object>\n</annotation>\n"
FILES = {
    "xml": DOG,
    "json": '{"annotation":\n[{"category_id": 7, "bbox": [8, 6, 8, 12.0]}]}\n',
    "txt": "1 8 6 16 18\n",
}


@pytest.fixture(autouse=True)
def folder(run):
    cv2.imwrite("a.jpg", picture())
    Path("list.txt").write_text("a.jpg a.note\n")
    Path("map.txt").write_text('item { name: "dog" label: 1 } item { name: "7" label: 1 }')


def stored():
    with lmdb.open("db", readonly=True, lock=False) as env, env.begin() as transaction:
        return dict(transaction.cursor())


def only_record():
    (value,) = stored().values()
    return schema.text().AnnotatedDatum.FromString(value)


def boxes():
    return [
        (group.group_label, box.xmin, box.ymin, box.xmax, box.ymax, box.difficult)
        for group in only_record().annotation_group
        for box in (each.bbox for each in group.annotation)
    ]


@pytest.mark.parametrize("name", ["warp_xml", "pad_json", "crop_raw_txt"])
def test_records_are_the_forks_byte_for_byte(name, run):
    case, records = unpack_case(f"data/{name}")
    run(f"convert_annoset {case['annoset']} ./ list.txt db")
    assert stored() == records


@pytest.mark.parametrize("kind", FILES)
def test_files_as_people_save_them(kind, run):
    Path("a.jpg").rename("a b.jpg")
    texts = {
        "a.note": FILES[kind],
        "list.txt": "a b.jpg\ta.note",
        "map.txt": Path("map.txt").read_text(),
    }
    for name, text in texts.items():
        Path(name).write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert "warning" not in run(f"{DETECT} -label_type {kind}")
    assert boxes() == [(1, 0.25, 0.25, 0.5, 0.75, False)]


def test_a_path_in_another_encoding_does_no_harm(run):
    text = '<?xml version="1.0" encoding="GBK"?>' + DOG.replace("\n", "<path>图片</path>", 1)
    Path("a.note").write_text(text, encoding="gbk")
    run(DETECT)
    assert len(boxes()) == 1


@pytest.mark.parametrize(
    ("kind", "text", "complaint"),
    [
        ("xml", DOG[:-9], "not XML"),
        ("xml", DOG.replace("dog", "dogs"), "not in the label map (did you mean 'dog'?)"),
        ("xml", DOG.replace("<name>dog</name>", ""), "no name"),
        ("xml", DOG.replace("\n", "<size><height>0</height><width>0</width></size>", 1), "0 x 0"),
        ("xml", '<!DOCTYPE a [<!ENTITY e "dog">]>' + DOG.replace("dog", "&e;"), "entity 'e'"),
        (
            "xml",
            '<!DOCTYPE a [<!ENTITY e SYSTEM "map.txt">]>' + DOG.replace("dog", "&e;"),
            "entity",
        ),
        ("xml", '<!DOCTYPE a SYSTEM "map.txt">' + DOG.replace("dog", "dog&e;"), "entity"),
        ("json", DOG, "not JSON"),
        ("json", "[" * 100_000, "not JSON"),
        ("json", '{"annotations": []}', "one for each image"),
        ("json", FILES["json"].replace("8, 6", "8"), "bbox of four"),
        ("json", FILES["json"].replace("12.0", "NaN"), "four numbers"),
        ("txt", "1 8 6 16 18\ndog 8 6 16 18", "a.note:2: a box needs an integer label"),
        ("txt", "1 8 6 16 x", "four numbers"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_annotation_is_named_and_leaves_no_database(kind, text, complaint, run):
    Path("a.note").write_text(text)
    output = run(f"{DETECT} -label_type {kind}", expect=1)
    assert "error: ./a.note" in output
    assert complaint in output
    assert not Path("db").exists()


@pytest.mark.parametrize(
    ("text", "doubt", "expected"),
    [
        (None, "no such file", []),
        (DOG.replace(">8<", ">8.5<"), "read as 0", [(1, 0, 0.25, 0.5, 0.75, False)]),
        (DOG.replace(">16<", ">48<"), "beyond its image", [(1, 0.25, 0.25, 1.5, 0.75, False)]),
        (
            DOG.replace("</object>", "<difficult>1</difficult></object>"),
            "only before bndbox",
            [(1, 0.25, 0.25, 0.5, 0.75, False)],
        ),
    ],
    ids=["missing", "fraction", "outside", "late difficult"],
)
def test_what_the_fork_passes_over_gets_a_warning(text, doubt, expected, run):
    if text:
        Path("a.note").write_text(text)
    assert any("a.note" in line and doubt in line for line in run(DETECT).split("\n"))
    assert boxes() == expected


@pytest.mark.parametrize(("orientation", "warns"), [(1, False), (6, True)])
def test_a_turned_photograph_gets_a_warning(orientation, warns, run):
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, orientation, 0)
    marker, content = b"\xff\xe1" + struct.pack(">H", len(exif) + 2), Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(content[:2] + marker + exif + content[2:])
    assert ("EXIF" in run(f"{DETECT} -encode_type jpg")) == warns


@pytest.mark.parametrize(
    ("flags", "shape", "is_copied"),
    [
        ("--encode_type=jpg --encoded=True --min_dim=0 --gray", (1, 24, 32), True),
        ("-encoded", (3, 24, 32), False),
        ("-encode_type jpg -min_dim 36 -resize_height 5", (3, 36, 48), False),
        ("-min_dim 36 -max_dim 40", (3, 30, 40), False),
        ("-min_dim 10 -max_dim 99 -gray", (1, 24, 32), False),
        ("-resize_height 5 -resize_width 7", (3, 5, 7), False),
    ],
)
def test_sizes_and_encodings(flags, shape, is_copied, run):
    Path("a.note").write_text(DOG)
    run(f"{DETECT} {flags}")
    datum = only_record().datum
    assert (datum.channels, datum.height, datum.width) == shape
    assert (datum.data == Path("a.jpg").read_bytes()) == is_copied
    assert datum.encoded or len(datum.data) == np.prod(shape)
    assert boxes() == [(1, 0.25, 0.25, 0.5, 0.75, False)]


def test_classification_stores_a_label_and_no_type(run):
    assert "-anno_type detection" in run("convert_annoset ./ list.txt db", expect=1)
    Path("list.txt").write_text("a.jpg 4")
    run("convert_annoset ./ list.txt db")
    assert (only_record().datum.label, only_record().HasField("type")) == (4, False)


def test_a_label_maps_repeats(run):
    Path("a.note").write_text(DOG)
    Path("map.txt").write_text('item { name: "dog" label: 1 } item { name: "dog" label: 2 }')
    assert "map.txt: the name 'dog' is there twice" in run(f"{DETECT} -check_label", expect=1)
    run(DETECT)
    assert boxes()[0][0] == 2


@pytest.mark.parametrize(
    ("flags", "text", "expected"),
    [
        ("", "\ufeffcat\r\ndög\r\n\r\n", [("cat", 0, "cat"), ("dög", 1, "dög")]),
        ("", "cat 5", [("cat", 5, "cat")]),
        ("-delimiter ,", 'n1,3,a "cat"', [("n1", 3, 'a "cat"')]),
        ("-include_background", "cat", [("none_of_the_above", 0, "background"), ("cat", 1, "cat")]),
    ],
)
def test_create_label_map(flags, text, expected, run):
    Path("names.txt").write_bytes(text.encode())
    run(f"create_label_map {flags} names.txt out.txt")
    items = text_format.Parse(Path("out.txt").read_bytes(), schema.text().LabelMap()).item
    assert [(item.name, item.label, item.display_name) for item in items] == expected


@pytest.mark.parametrize("text", ["cat\ndog 1", "cat 1\nhot dog"])
def test_a_bad_list_of_names_is_refused(text, run):
    Path("names.txt").write_text(text)
    assert "names.txt:2:" in run("create_label_map names.txt out.txt", expect=1)
    assert "also an input" in run("create_label_map names.txt names.txt", expect=1)


def test_get_image_size(run):
    cv2.imwrite("b.1.png", picture(5, 3))
    Path("list.txt").write_text("a.jpg a.xml\n./b.1.png b.xml\n")
    Path("ids.txt").write_text("b.1 9\na 007\n")
    run("get_image_size . list.txt sizes.txt")
    assert Path("sizes.txt").read_text() == "a 24 32\nb.1 5 3\n"
    run("get_image_size --name_id_file=ids.txt . list.txt sizes.txt")
    assert Path("sizes.txt").read_text() == "7 24 32\n9 5 3\n"
    Path("b.1.png").unlink()
    assert "b.1.png" in run("get_image_size . list.txt sizes.txt", expect=1)
    assert Path("sizes.txt").read_text() == "7 24 32\n9 5 3\n"


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "1/1" in run("get_image_size . list.txt sizes.txt")
