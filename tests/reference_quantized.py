"""Quantised rows by their formulas, in NumPy."""

import numpy as np
import torch

FORMATS = ("int8", "int4", "float16", "bfloat16")


def _codes(rows, bits):
    values, largest = rows.detach().float().cpu().numpy(), np.float32(2**bits - 1)
    least = values.min(1, keepdims=True) if values.shape[1] else np.zeros((len(values), 1), "f")
    most = values.max(1, keepdims=True) if values.shape[1] else least
    bias = (least + np.float32(0)).astype(np.float16)
    scale = ((most - bias.astype("f")) / largest).astype(np.float16)
    scale[scale == 0] = 1
    codes = np.rint((values - bias.astype("f")) * (1 / scale.astype("f"))).clip(0, largest)
    return codes.astype(np.uint8), scale, bias


def as_bytes(rows, row_format):
    if not row_format.startswith("int"):
        halves = rows.detach().float().to(getattr(torch, row_format))
        return halves.flatten().clone().view(torch.uint8).view(len(rows), 2 * rows.shape[1])
    codes, scale, bias = _codes(rows, int(row_format[3:]))
    if row_format == "int4":
        codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    parts = [scale.view(np.uint8), bias.view(np.uint8), codes]
    return torch.tensor(np.concatenate(parts, 1)).to(rows.device)


def as_read(rows, row_format):
    """Returns `rows` in float32, as they read back after being stored in `row_format`."""
    if not row_format.startswith("int"):
        return rows.detach().float().to(getattr(torch, row_format)).float()
    codes, scale, bias = _codes(rows, int(row_format[3:]))
    return torch.tensor(codes * scale.astype("f") + bias.astype("f")).to(rows.device)
