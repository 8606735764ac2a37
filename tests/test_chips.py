import pytest

from pipeline.chips import UNSUPPORTED_SOCS, parse_chips
from pipeline.errors import BadInput
from tests.cli import npupack


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("V75", "v75"),
        ("sm8850", "v81"),
        (" v81 , Sm8650,v75,", "v75 v81"),
        ("ALL", "v73 v75 v79 v81"),
        ("v79,all", "v73 v75 v79 v81"),
    ],
)
def test_chips_come_once_each_in_the_tables_order_however_they_are_typed(typed, names):
    assert [chip.name for chip in parse_chips(typed)] == names.split()


@pytest.mark.parametrize(("soc", "reason"), UNSUPPORTED_SOCS.items())
def test_a_soc_that_only_looks_like_a_target_is_refused_with_the_reason(soc, reason):
    with pytest.raises(BadInput) as error:
        parse_chips(soc.lower())
    assert reason in str(error.value)


@pytest.mark.parametrize(
    ("typed", "said"), [("SM8651", "Did you mean SM8650?"), ("all,pixel", "Choose from"), (",", "No chip")]
)
def test_an_unknown_chip_is_refused_before_anything_is_written(tmp_path, typed, said):
    assert said in npupack("build", "qwen3-0.6b", "--chip", typed, "--out", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()
