"""Builds the scanner, where there is a C compiler. All else is declared in setup.cfg."""

from setuptools import Extension, setup

scanner = Extension(
    "pipecfg.scanner._native",
    sources=["pipecfg/scanner/module.c"],
    depends=[f"pipecfg/scanner/{name}.h" for name in ("append", "json", "scan", "sheet", "values")],
    extra_compile_args=["-O3"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[scanner], options={"bdist_wheel": {"py_limited_api": "cp311"}})
