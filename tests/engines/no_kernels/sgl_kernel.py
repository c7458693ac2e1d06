"""Stands in for SGLang's kernels, which it imports even on a CPU where it runs none of them."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is only a stand-in")

    return kernel
