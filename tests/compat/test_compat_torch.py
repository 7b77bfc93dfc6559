import pytest
from recorded import cases

from feedline.compat.torch import BatchSize, StreamSampler


@cases("stream_sampler")
def test_stream_sampler(case):
    sampler, archive = StreamSampler(case["epoch_size"]), {}
    for op in case["ops"]:
        if "error" in op:
            with pytest.raises(RuntimeError, match="call reset"):
                sampler.next(op["batch_size"])
        elif op["op"] == "next":
            size = sampler.next(op["batch_size"])
            assert size == op["result"]
            assert size is None or (type(size) is BatchSize and size.size() == op["result"])
        elif op["op"] == "reset":
            sampler.reset(op["new_size"])
        elif op["op"] == "save":
            sampler.save(archive)
            assert archive == op["state"]
        else:
            if op["fresh_epoch_size"] is not None:
                sampler = StreamSampler(op["fresh_epoch_size"])
            sampler.load(archive)


def test_bad_sizes_and_archives_are_refused():
    with pytest.raises(ValueError, match="epoch_size must be at least 0"):
        StreamSampler(-1)
    with pytest.raises(ValueError, match="no StreamSampler saved it"):
        StreamSampler(1).load({})
