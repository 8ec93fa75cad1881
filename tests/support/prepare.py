"""Fetch the real models and compile the kernels ahead of the tests, where many processes would each do it at once."""

from concurrent.futures import ThreadPoolExecutor

from kvcache.dtype import DType
from tests.support.models import GPT2, GPT_NEO, SMOLLM, download
from tests.support.pooling_models import E5, MINILM, MS_MARCO
from workers.kernels.selection import warm_up

with ThreadPoolExecutor() as pool:
    downloads = pool.map(download, [SMOLLM, GPT_NEO, GPT2, MINILM, E5, MS_MARCO])
    for dtype in (DType.BFLOAT16, DType.FLOAT32):
        warm_up(dtype)
    list(downloads)
