"""JSON records: the bytes that are written, and the objects that come back."""

import pytest
from goldens import GOLDEN

from kvdelta.format import records
from kvdelta.format.contents import Producer, Shape
from kvdelta.format.frame import Frame


def test_every_golden_header_is_written_again_byte_for_byte():
    blobs = [path.read_bytes() for path in GOLDEN.rglob("*.kvd")]
    assert len(blobs) > 100
    for blob in blobs:
        size = int.from_bytes(blob[12:16], "little")
        assert records.to_json(Frame(blob).header).encode() == blob[24 : 24 + size]


@pytest.mark.parametrize("record", [Shape(1, 2, 3, 4), Producer("caf\udce9/é", "0", "bf16")])
def test_a_record_comes_back_with_its_defaults_and_its_fields_in_order(record):
    """Stores hash `vars` of a shape, and a path that is not UTF-8 puts lone surrogates in a model's name."""
    read = records.from_json(type(record), records.to_json(record))
    assert list(vars(read).items()) == list(vars(record).items())


@pytest.mark.parametrize("text", ["[]", "null", "{", '{"name": 1, "identity": "", "dtype": ""}', "[" * 100_000])
def test_what_is_no_record_is_a_value_error(text):
    with pytest.raises(ValueError):
        records.from_json(Producer, text, skip_unknown=True)


def test_unknown_fields_can_be_skipped():
    text = '{"name": "a", "identity": "b", "dtype": "c", "later": {"times": 0}}'
    assert records.from_json(Producer, text, skip_unknown=True) == Producer("a", "b", "c")
