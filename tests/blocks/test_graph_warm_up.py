"""When `Graphs` decides to capture. CUDA is mocked, so this runs without a GPU."""

from unittest import mock

import pytest
import torch

from liger.core import graphs


@torch.no_grad()
def test_a_warm_up_that_failed_is_repeated_before_the_capture(monkeypatch):
    """The failed call has not loaded all its kernels, and a capture may not load any."""
    monkeypatch.setattr(graphs, "torch", mock.Mock(wraps=torch, cuda=mock.MagicMock()))
    monkeypatch.setattr(graphs, "why_no_graphs", lambda device: None)
    monkeypatch.setattr(graphs.Graphs, "_capture", capture := mock.Mock())
    run, tensors = graphs.Graphs(torch.device("cpu")), [torch.ones(2)]
    function = mock.Mock(side_effect=[torch.OutOfMemoryError, tensors])

    with pytest.raises(torch.OutOfMemoryError):
        run(function, None, tensors)
    assert run(function, None, tensors) is tensors
    assert (function.call_count, capture.call_count) == (2, 0)
    run(function, None, tensors)
    assert (function.call_count, capture.call_count) == (2, 1)
