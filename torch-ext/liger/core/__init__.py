"""The machinery that all ops share. Nothing here knows a particular op or model.

| To | See |
|---|---|
| write an op | `registry`, `dispatch`, `checks`, `autograd`, `tensors`, `gemm`, `sharding`, `kernels/` |
| cut CPU overhead | `bound` and its `replay/`; `graphs` for CUDA graphs |
| replace a module's `forward` | `modules`, `dictionaries`, `activity` |
| use a private name of PyTorch | `torch_private/` |
"""
