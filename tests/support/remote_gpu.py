"""llama.cpp's RPC backend on loopback, which it takes for a GPU. Needs LLAMA_CPP_LIB_PATH set to a build with it.

`remote_gpu PORT` is the device. `remote_gpu PORT FREE_MB ARGUMENT...` runs `evenstream` with that device.
"""

import runpy
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from evenstream_backend.llama import library
from evenstream_backend.llama.library import ggml


def serve(endpoint):
    cpu = c_void_p(ggml("ggml_backend_dev_by_type", c_void_p, c_int)(0))
    start = ggml("ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    start(endpoint, None, 1, 1, byref(cpu))


def run_with_device(endpoint, free_mb):
    ggml("ggml_backend_register", None, c_void_p)(ggml("ggml_backend_rpc_add_server", c_void_p, c_char_p)(endpoint))
    # The device reports all of the machine's memory.
    gpus = library.gpus
    library.gpus = lambda: [gpu._replace(free_bytes=min(gpu.free_bytes, free_mb * 2**20)) for gpu in gpus()]
    runpy.run_module("evenstream_cli", run_name="__main__")


if __name__ == "__main__":
    library.start()
    address = f"127.0.0.1:{sys.argv.pop(1)}".encode()
    if sys.argv[1:]:
        run_with_device(address, int(sys.argv.pop(1)))
    else:
        serve(address)
