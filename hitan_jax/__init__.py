"""Arrays in, arrays out: the HiTAN network, its kernels, its trainer and its ports."""
