"""The SYCL engine, on dpctl."""
