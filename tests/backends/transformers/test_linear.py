import pytest
import torch

from specrace import _native
from specrace.backends.transformers.kernels import FastLinears


@pytest.mark.skipif(_native.supported_isas() == ["portable"], reason="the portable kernels are slower than torch")
def test_our_products_stand_in_only_during_a_call_and_only_where_they_fit(monkeypatch):
    monkeypatch.setattr("specrace.backends.transformers.kernels.torch_lacks_bf16", lambda: True)
    multiply, sizes = _native.multiply_unpacked, []
    monkeypatch.setattr(_native, "multiply_unpacked", lambda *args: sizes.append(args[2].shape) or multiply(*args))
    torch.manual_seed(0)
    torch.set_num_threads(2)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 50)).bfloat16()
    inputs = torch.randn(1, 64, 5).bfloat16().transpose(1, 2)
    with torch.no_grad():
        with FastLinears(model).in_use():
            ours = model(inputs)
        torch.testing.assert_close(ours, model(inputs), atol=0.005, rtol=0.01)
    assert sizes == [(256, 64)]
