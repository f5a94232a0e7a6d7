"""The CUDA back end.

`launches.fused_launch` picks the kernel for a plan, as in the table below. A fused kernel does all
the work in one launch, and needs a window of at most 16. "Aligned" means that every tensor's
address is a multiple of 16 bytes.

    The windows run along                    Kernel
    the fastest axis (channels of NHWC)      contiguous_axis.cu if aligned, else sliding.cu
    one slower axis (channels of NCHW)       staged.cu forward on aligned odd planes,
                                             else strided_axis.cu
    the two fastest axes (spatial NCHW)      planes.cu forward if aligned, else sliding.cu
    other axes (spatial NHWC, volumes)       sliding.cu
    any axes, where none of those fits       general.cu, in several passes through scratch memory

Every program starts with common.cu (types and memory) and power.cu (D^-Beta and its range). A fused
one adds window.cu (sums in registers, and the float64 fallback). The Python modules, by purpose:

    Choosing, with no GPU   variants (programs and block shapes), launches, tiling, arguments
    Running a plan          dispatch, then prepared or general; driver
    Compiling               programs, disk_cache (keeps other users out of CuPy's cache)
    The server's arrays     backend, transfers (host memory), sharing (another process's memory)
    A caller's GPU arrays   libraries (CuPy's and PyTorch's memory and streams), for ../interop.py
"""
