from parity.test_detect import runs, source  # noqa: F401
