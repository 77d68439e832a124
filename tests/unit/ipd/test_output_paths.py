from hypothesis import given
from hypothesis import strategies as st

from ipd.output_paths import choose_output_stems

INPUT_NAMES = [
    "a.jpg",
    "a.png",
    "A.PNG",
    "a_albedo.png",
    "a_jpg.png",
    "a_png_albedo.png",
    "sub/a.jpg",
    "b.tif",
]


@given(st.lists(st.sampled_from(INPUT_NAMES), unique=True, min_size=1))
def test_output_names_collide_with_no_input_or_other_output(tmp_path_factory, names):
    directory = tmp_path_factory.getbasetemp()
    suffixes = ["_albedo.png", "_shading.png"]
    stems = choose_output_stems([directory / name for name in names], directory, suffixes)
    outputs = [(stem + suffix).lower() for stem in stems for suffix in suffixes]
    assert len(set(outputs)) == len(outputs) and not set(outputs) & {name.lower() for name in names}
    assert "b.tif" not in names or stems[names.index("b.tif")] == "b"
