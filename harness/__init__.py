"""What the tests, the parity suite and the benchmarks share: generated media, the references and an emulated GPU."""
